// This rank's part of a distributed tensor. A plain tensor is its own.
#pragma once

#include <functional>

#include "custom_ops/core/tensors.h"

namespace fused_rope {

// False where there is no memory, and so no device: as for a tensor of another pipeline stage.
bool HasPlace(const Tensor& tensor);

// Makes zeros like the tensor later, without keeping it alive.
std::function<Tensor()> ZerosMaker(const Tensor& tensor);

}  // namespace fused_rope
