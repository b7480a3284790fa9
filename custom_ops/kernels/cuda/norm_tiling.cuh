// How the normalising rotation is shared out.
//
// Blocks are [slots, rows, tokens]. A row is a few consecutive heads of one part, and a thread
// holds the same slot of each. What is normalised together always lies in one block: a head or,
// across heads, all of a part's heads of one token. If that needs more threads than a block has, it
// takes several passes, and all but the first are read twice, from cache.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "custom_ops/kernels/cuda/reduce.cuh"
#include "custom_ops/kernels/cuda/tiling.cuh"
#include "custom_ops/kernels/norm_rotate.h"

namespace fused_rope::cuda {

// Counted through the groups of rows, the parts follow one another.
struct NormTiling {
  TokenOrder tokens;
  SlotMap slots[kMaxParts];
  SlotMap window;                     // Of the parts that rotate.
  Divider rows_per_group[kMaxParts];  // Of heads, which a row does not leave.
  uint32_t rows[kMaxParts];
  uint32_t passes[kMaxParts];
  uint32_t first_row[kMaxParts + 1];
  float inverse_size[kMaxParts];  // Of what is normalised together.
  bool any_normalises;
  Fit fit;
  Divider row_groups;
  uint32_t token_groups;

  __device__ uint32_t RowOf(uint32_t y) const {
    return row_groups.Remainder(blockIdx.x) * blockDim.y + y;
  }
  __device__ int PartOf(uint32_t row) const {
    return (row >= first_row[1]) + (row >= first_row[2]);
  }
};

struct NormPlan {
  NormTiling tiling;
  dim3 block;
  int row_groups;
  size_t shared_bytes;
  bool is_one_pass;

  template <typename Lane>
  static NormPlan Of(const NormRotateParams& params) {
    return Of(params, Lane::kWidth, Lane::kHeads, Lane::kMaxThreads, Lane::kSharedBytesPerSlot);
  }

 private:
  static constexpr int kMaxSharedBytes = 32 << 10;

  static NormPlan Of(const NormRotateParams& params, int width, int row_heads, int max_threads,
                     int bytes_per_slot) {
    NormTiling tiling{TokenOrder::Of(params, params.seq)};
    tiling.window = SlotMap::Of(params.rotary_start, params.rotary_dim,
                                params.head_dim - params.rotary_dim, width);
    int slots = 1, rows[kMaxParts], spanned_rows = 0;
    for (int i = 0; i < kMaxParts; ++i) {
      const Part& part = params.parts[i];
      tiling.slots[i] =
          part.width == params.head_dim ? tiling.window : SlotMap::Of(0, 0, part.width, width);
      tiling.inverse_size[i] = 1.0f / std::max(part.WeightSize(), 1);
      tiling.any_normalises |= part.norm != Norm::kNone;
      slots = std::max<int>(slots, tiling.slots[i].count);
      const int group = std::max(part.heads_per_group, 1), group_rows = CeilDiv(group, row_heads);
      tiling.rows_per_group[i] = Divider(group_rows);
      tiling.rows[i] = rows[i] = part.heads / group * group_rows;
      if (part.norm == Norm::kAcrossHeads) spanned_rows = std::max(spanned_rows, rows[i]);
    }

    const int slot_passes =
        CeilDiv(slots, std::min(max_threads, kMaxSharedBytes / std::max(bytes_per_slot, 1)));
    // A norm across heads passes over rows alone, so a block has all of their slots.
    const int least_x = spanned_rows > 0 ? tiling.window.count : 1;
    const int x = std::max(CeilDiv(slots, slot_passes), least_x);
    const int all_rows = rows[0] + rows[1] + rows[2];
    const dim3 block =
        spanned_rows > 0 ? SpanningBlock(x, rows, spanned_rows, max_threads) : Block(x, all_rows);

    // Beside a norm across heads, a block holds one part, or all if each takes one pass.
    const bool pads = spanned_rows > 0 && (static_cast<int>(block.y) < all_rows || slot_passes > 1);
    bool is_one_pass = true;
    tiling.fit = spanned_rows > 0 ? Fit::kWholeWarps : FitOf(x);
    for (int i = 0; i < kMaxParts; ++i) {
      const int groups = CeilDiv<int>(rows[i], block.y);
      const bool spans = params.parts[i].norm == Norm::kAcrossHeads;
      tiling.passes[i] = spans ? std::max(groups, 1) : slot_passes;
      is_one_pass &= tiling.passes[i] == 1;
      tiling.first_row[i + 1] =
          tiling.first_row[i] + (pads ? (spans ? 1 : groups) * block.y : rows[i]);
      const int team_rows = spans ? tiling.first_row[i + 1] - tiling.first_row[i] : 1;
      const bool cuts_warps = rows[i] > 0 && team_rows * x % kWarpThreads != 0;
      if (spanned_rows > 0 && cuts_warps) tiling.fit = Fit::kAnywhere;
    }
    const int row_groups = CeilDiv(tiling.first_row[kMaxParts], block.y);
    tiling.row_groups = Divider(row_groups);
    tiling.token_groups = CeilDiv<int64_t>(tiling.tokens.count, block.z);
    if (int64_t{tiling.token_groups} * row_groups > INT32_MAX) {
      throw std::length_error("the tensors are too large for one launch");
    }
    return {tiling, block, row_groups, size_t{block.x} * block.z * bytes_per_slot, is_one_pass};
  }

  // The most rows, as those share their angles, that leave few lanes idle.
  static dim3 Block(int x, int rows) {
    dim3 best;
    float best_use = 0;
    for (int y = std::clamp(kMaxBlockRows / x, 1, rows); y > 0 && best_use < kFullEnough; --y) {
      for (const int threads : {kBlockThreads, kMaxBlockRows}) {
        const int z = std::clamp(threads / (x * y), 1, kMaxBlockTokens);
        const float use = Fullness(x * y * z) * rows / (CeilDiv(rows, y) * y);
        if (use <= best_use) continue;
        best = dim3(x, y, z);
        best_use = use;
      }
    }
    return best;
  }

  // The rows of the largest part, or of all where the others would leave their blocks idle.
  static dim3 SpanningBlock(int x, const int (&rows)[kMaxParts], int spanned_rows,
                            int max_threads) {
    const int most = std::min(max_threads / x, kMaxBlockRows);
    const int y = CeilDiv(spanned_rows, CeilDiv(spanned_rows, most));
    int all = 0, padded = 0;
    for (const int each : rows) {
      all += each;
      padded += CeilDiv(each, y) * y;
    }
    const bool shares = all <= most && Fullness(x * y) * all / padded < kFullEnough;
    const int held = shares ? all : y;
    return dim3(x, held, std::clamp(kBlockThreads / (x * held), 1, kMaxBlockTokens));
  }
};

}  // namespace fused_rope::cuda
