// From the angle inputs to what the kernels read.
#pragma once

#include "custom_ops/rotate/signature.h"
#include "custom_ops/tensors.h"

namespace fused_rope {

// `inputs` points at the kAngleInputs tensors, whose shapes have been checked. This checks their
// dtypes and devices against `lead`, the data to rotate.
Angles CheckedAngles(const Tensor& lead, const char* lead_name, const Tensor* inputs,
                     const Rotation& rotation, int width);

}  // namespace fused_rope
