// How the kernels see a tensor: which of its dimensions they take for batch, sequence and heads.
#pragma once

#include "custom_ops/core/tensors.h"
#include "custom_ops/kernels/work.h"

namespace fused_rope {

constexpr int kNoDim = -1;  // It counts as a dimension of one element.

inline int64_t ExtentOf(const Shape& shape, int dim) { return dim == kNoDim ? 1 : shape[dim]; }

struct Walk {
  int batch;
  int seq;
  int heads;
  int group = kNoDim;  // Of heads.

  // A further dimension, of which one launch sees only `index`.
  int sliced = kNoDim;
  int64_t index = 0;

  View ViewOf(const Tensor& x) const {
    const common::DDim &dims = x.dims(), &strides = x.strides();
    // Zero for a dimension of one element, as StrideOf gives.
    const auto stride = [&](int dim) { return dim == kNoDim || dims[dim] <= 1 ? 0 : strides[dim]; };
    return {index == 0 ? DataOf(x) : ElementOf(x, index * stride(sliced)),
            {stride(batch), stride(seq), stride(heads), stride(dims.size() - 1), stride(group)}};
  }
};

}  // namespace fused_rope
