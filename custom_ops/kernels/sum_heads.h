// The gradient of a head that was rotated and then copied to many: the transposed rotation of the
// sum of their gradients.
#pragma once

#include "custom_ops/kernels/rotate.h"

namespace fused_rope {

// The rotation is transposed, and has tables and a window that is the whole head. It has one
// operand, whose `in` has the many heads and whose `out` has one. Not for float64.
struct SumHeadsParams {
  RotateParams rotation;
};

// Both need at least one token. The sums are float32, in an order that is the same from run to run.
namespace cpu {
void SumHeads(const SumHeadsParams& params);
}  // namespace cpu

namespace cuda {
void SumHeads(const SumHeadsParams& params, CUstream_st* stream);
}  // namespace cuda

}  // namespace fused_rope
