// Checks the tensors, allocates the outputs, fills the kernel's parameters and launches it.
#pragma once

#include <vector>

#include "custom_ops/rotate/signature.h"
#include "custom_ops/tensors.h"

namespace fused_rope {

// `inputs` holds one to three operands and then the angle inputs, all with any strides. The outputs
// are contiguous.
std::vector<Tensor> Rotate(const std::vector<Tensor>& inputs, const Rotation& rotation);

// Overwrites the operands. If it raises, nothing has been written.
void RotateInPlace(const std::vector<Tensor>& inputs, const Rotation& rotation);

// Like Rotate, but an undefined operand, as the gradient of an unused output is, gives zeros.
std::vector<Tensor> RotateGradients(const std::vector<Tensor>& inputs, const Rotation& rotation,
                                    const std::vector<int>& heads);

}  // namespace fused_rope
