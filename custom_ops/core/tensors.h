// What the ops need of Paddle's tensors.
#pragma once

#include <algorithm>
#include <vector>

#include "custom_ops/compat/memory.h"
#include "custom_ops/core/shape.h"
#include "custom_ops/kernels/types.h"
#include "paddle/phi/api/include/tensor.h"

namespace fused_rope {

using paddle::Tensor;
using Tensors = std::vector<Tensor>;

// How a kernel takes an input. What it overwrites is a view that must not be copied.
enum class Access { kView, kContiguous, kOverwrite };

// Null for an optional input that was left out.
inline const Tensor* IfGiven(const Tensor& tensor) { return tensor.defined() ? &tensor : nullptr; }

// False for the gradient of an unused output, and for an empty one that was given no memory.
inline bool HoldsData(const Tensor& tensor) { return tensor.defined() && tensor.initialized(); }

inline bool HasElements(const Tensors& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const Tensor& x) { return x.numel() > 0; });
}

// These raise TypeError.
void RequireFloating(const Input& input);
void RequireUpToFloat32(const Input& input);
void RequireInteger(const Input& input);

// The kernels' name for a floating-point tensor's dtype.
DType DTypeOf(const Tensor& tensor);

// Null for an empty tensor.
inline void* DataOf(const Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.data());
}

// The address so many elements after the first.
inline void* ElementOf(const Tensor& tensor, int64_t index) {
  if (tensor.numel() == 0) return nullptr;
  return static_cast<char*>(DataOf(tensor)) +
         index * static_cast<int64_t>(phi::SizeOf(tensor.dtype()));
}

// Zero for a dimension of one element, which makes it broadcast and never spoils alignment.
inline int64_t StrideOf(const Tensor& tensor, int dim) {
  return tensor.dims()[dim] <= 1 ? 0 : tensor.strides()[dim];
}

Tensor Zeros(const common::DDim& dims, DataType dtype, const phi::Place& place);

// Gives a tensor that was just allocated the order in memory of these strides, without their gaps.
// Its last dimension stays innermost.
void ArrangeLike(const common::DDim& strides, Tensor& fresh);

// Its memory is freed when it dies. Paddle reuses that only after the work queued on the stream.
Scratch ScratchOn(const phi::Place& place);

}  // namespace fused_rope
