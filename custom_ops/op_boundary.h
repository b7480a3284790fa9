// Where Paddle calls a registered op. Its typed wrappers need one function per arity and hide empty
// inputs, so the ops take its untyped arguments instead.
#pragma once

#include <vector>

#include "custom_ops/errors.h"
#include "custom_ops/tensors.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/core/enforce.h"

namespace fused_rope {

using Context = paddle::CustomOpKernelContext;
using Dims = std::vector<int64_t>;
using DTypes = std::vector<phi::DataType>;
using Names = std::vector<std::string>;

inline Names Joined(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Names GradientsOf(Names names) {
  for (std::string& name : names) name = paddle::Grad(name);
  return names;
}

// In a static program, any exception but Paddle's own aborts the process.
template <typename Body>
auto WithPaddleErrors(Body&& body) {
  try {
    return body();
  } catch (const TypeError& error) {
#if FUSED_ROPE_PADDLE_MAJOR >= 3
    PADDLE_THROW(phi::errors::InvalidType("%s", error.what()));
#else
    PADDLE_THROW(phi::errors::InvalidArgument("%s", error.what()));
#endif
  } catch (const std::logic_error& error) {
    PADDLE_THROW(phi::errors::InvalidArgument("%s", error.what()));
  } catch (const std::runtime_error& error) {
    PADDLE_THROW(phi::errors::External("%s", error.what()));
  }
}

// `order` is 0 for an op and more for its gradients, for which Paddle 2.6 refuses this function.
inline void SetInferDTypes(paddle::OpMetaInfoBuilder& op, int order, paddle::InferDtypeFunc infer) {
  if (order == 0 || FUSED_ROPE_PADDLE_MAJOR >= 3) op.SetInferDtypeFn(infer);
}

inline void RaiseForSecondDerivative(Context*) {
  PADDLE_THROW(
      phi::errors::Unimplemented("the fused norm and softmax ops have no second derivative"));
}

// Left unregistered, it would count as zero. `variable` names the op's first input.
inline void RefuseSecondDerivative(const std::string& op, const std::string& variable) {
  paddle::OpMetaInfoBuilder(std::string(op), 2)
      .Inputs({variable})
      .Outputs({paddle::New(paddle::Grad(variable))})
      .SetKernelFn(RaiseForSecondDerivative);
}

inline std::vector<Tensor> InputsOf(Context* context) {
  return Undisguised(*context->AllMutableInput());
}

// The inputs of a gradient op that takes `gradients` after what forward saved.
inline std::vector<Tensor> SavedInputsOf(Context* context, size_t gradients) {
  std::vector<Tensor> inputs = InputsOf(context);
  Require(inputs.size() > gradients, "what this backward needs was freed by an earlier one. ",
          "Pass that one retain_graph=True");
  return inputs;
}

inline void SetOutputs(Context* context, const std::vector<paddle::Tensor>& outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    paddle::AssignTensorImpl(outputs[i], context->AllMutablePlainOutput()->at(i));
  }
}

}  // namespace fused_rope
