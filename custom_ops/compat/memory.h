// Makes tensors without Paddle's public functions.
#pragma once

#include "custom_ops/core/shape.h"
#include "paddle/phi/api/include/tensor.h"

namespace fused_rope {

// Contiguous and uninitialised. Unlike paddle::empty it never compacts memory, which would move
// tensors whose addresses a launch already holds.
paddle::Tensor Allocate(const common::DDim& dims, DataType dtype, const phi::Place& place);

void SetStrides(paddle::Tensor& fresh, const common::DDim& strides);

// The same memory, outside the graph of gradients.
inline paddle::Tensor WithoutHistory(const paddle::Tensor& tensor) {
  return paddle::Tensor(tensor.impl());
}

inline void AdoptHistory(paddle::Tensor& target, const paddle::Tensor& source) {
  target.set_autograd_meta(source.mutable_autograd_meta());
}

}  // namespace fused_rope
