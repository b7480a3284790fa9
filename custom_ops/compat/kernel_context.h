// What PD_KERNEL does with a kernel's context, for ops whose number of inputs is not a constant.
#pragma once

#include "custom_ops/core/tensors.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace fused_rope {

using Context = paddle::CustomOpKernelContext;
using StoredAttributes = std::vector<paddle::any>;

inline const Tensors& InputsOf(Context* context) { return *context->AllMutableInput(); }
inline const StoredAttributes& AttributesOf(Context* context) { return context->Attrs(); }

inline void SetOutputs(Context* context, const Tensors& outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    paddle::AssignTensorImpl(outputs[i], context->AllMutablePlainOutput()->at(i));
  }
}

}  // namespace fused_rope
