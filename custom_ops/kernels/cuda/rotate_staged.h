#pragma once

#include "custom_ops/kernels/plan/rotate.h"

namespace fused_rope::cuda {

void RotateStaged(const plan::RotatePlan& plan, CUstream_st* stream);

}  // namespace fused_rope::cuda
