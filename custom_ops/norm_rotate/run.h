// Checks the tensors of a NormOp, allocates the outputs and launches the kernel.
#pragma once

#include "custom_ops/norm_rotate/signature.h"

namespace fused_rope {

// UNDEFINED for an out_dtype that this Paddle lacks.
phi::DataType OutputDType(phi::DataType x, const Attributes& attributes);

std::vector<Tensor> NormForward(const NormOp& op, const std::vector<Tensor>& inputs,
                                const Attributes& attributes);

// The gradients of x and of the weights. That of an unused output may be undefined.
std::vector<Tensor> NormBackward(const NormOp& op, const std::vector<Tensor>& inputs,
                                 const std::vector<Tensor>& gradients,
                                 const Attributes& attributes);

}  // namespace fused_rope
