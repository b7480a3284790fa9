// How the softmax kernels share out rows. Blocks are [threads of a row, rows], and a thread holds a
// *tile* of a few vectors. The tiles of a row's threads make a *span*. A row that is too long for
// one span is read twice.
#pragma once

#include "custom_ops/kernels/plan/sums.h"
#include "custom_ops/kernels/plan/teams.h"
#include "custom_ops/kernels/softmax.h"

namespace fused_rope::plan {

// Turns the number of a row into its indices.
struct RowOrder {
  uint32_t count;
  Divider heads, queries;

  static RowOrder Of(RowIndex extents) {
    return {extents.Product(), Divider(extents.head), Divider(extents.query)};
  }

  FUSED_ROPE_INLINE RowIndex Locate(uint32_t number) const {
    const uint32_t outer = queries.Quotient(number);
    return {heads.Quotient(outer), heads.Remainder(outer), queries.Remainder(number)};
  }
};

struct RowTiling {
  RowOrder rows;
  uint32_t spans;
  uint32_t rows_ahead;  // Of the prefetch, if there is one.
};

struct SoftmaxPlan {
  Launch launch;
  RowTiling tiling;
};

// `kernel` is kSoftmax or kSoftmaxBackward.
SoftmaxPlan PlanSoftmax(Kernel kernel, const SoftmaxParams& params);

// The grid's x has the mask's rows, and within them their spans. If those are few, the rows of the
// scores that share one are cut into runs, which the grid's y numbers.
struct MaskTiling {
  RowOrder rows;
  RowOrder sharers;
  Divider spans;
  uint32_t run_length;
};

struct MaskGradientPlan {
  Launch launch;
  MaskTiling tiling;
  SumRowsPlan sum;  // Without rows, unless there are several runs.
};

MaskGradientPlan PlanMaskGradient(const SoftmaxParams& params);

std::ostream& operator<<(std::ostream& out, const SoftmaxPlan& plan);
std::ostream& operator<<(std::ostream& out, const MaskGradientPlan& plan);

}  // namespace fused_rope::plan
