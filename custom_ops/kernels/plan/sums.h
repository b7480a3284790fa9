// How the kernels that add up gradients are shared out. None uses atomics: each block leaves a row
// of partial sums, and one more kernel adds up the rows in a fixed order.
#pragma once

#include "custom_ops/kernels/plan/slots.h"
#include "custom_ops/kernels/plan/tokens.h"

namespace fused_rope::plan {

// out[i] = the sum over r of rows[r][i], for up to two such sums in one launch. The rows of the
// second follow those of the first in scratch.
struct RowSum {
  uint32_t rows;
  int64_t size;
  void* out;
  DType out_dtype;
};

// Blocks are [elements, rows]. The grid is [groups of elements, sums].
struct SumRowsPlan {
  Launch launch;  // The instance has the dtype of the rows.
  RowSum sums[2];

  FUSED_ROPE_INLINE int64_t StartOf(int sum) const { return sum * sums[0].rows * sums[0].size; }
  int64_t Floats() const {
    return (StartOf(1) + sums[1].rows * sums[1].size) * RealBytesOf(launch.instance.dtype) / 4;
  }
};

SumRowsPlan PlanSumRows(DType data, const RowSum& first, const RowSum& second = {});

// Blocks are [slots, threads that split the heads, tokens]. The grid is [tokens, slots].
struct SumHeadsPlan {
  Launch launch;
  TokenOrder tokens;
  SlotMap slots;
};

SumHeadsPlan PlanSumHeads(const Work& work);

// A *sharer* of a row of the tables is a head, of either part, of a token that reads the row.
// Blocks are [slots, threads that split the sharers, rows]. The grid is [groups of rows, groups of
// slots, blocks that split the sharers further].
struct TableGradientTiling {
  SlotMap slots;
  uint32_t rows;
  Divider rows_per_batch;
  uint32_t sharers;
  Divider heads_per_token;
  Divider sharing_tokens_per_batch;
};

struct TableGradientPlan {
  Launch launch;
  TableGradientTiling tiling;
  SumRowsPlan sum;  // Without rows, unless blocks split the sharers.
};

TableGradientPlan PlanTableGradients(const Work& work);

std::ostream& operator<<(std::ostream& out, const SumRowsPlan& plan);
std::ostream& operator<<(std::ostream& out, const SumHeadsPlan& plan);
std::ostream& operator<<(std::ostream& out, const TableGradientPlan& plan);

}  // namespace fused_rope::plan
