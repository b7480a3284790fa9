// Adds up rows of partial sums, in an order that is the same from run to run.
#pragma once

#include "custom_ops/kernels/plan/sums.h"

namespace fused_rope::cuda {

// Scratch for the plan's rows. Null if it has none.
inline float* RowsFor(const plan::SumRowsPlan& plan, const Scratch& scratch) {
  return plan.Floats() > 0 ? scratch(plan.Floats()) : nullptr;
}

// Does nothing without rows.
void SumRows(const plan::SumRowsPlan& plan, const void* rows, CUstream_st* stream);

}  // namespace fused_rope::cuda
