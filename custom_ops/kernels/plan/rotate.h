// How a plain rotation is shared out: a thread takes one slot of each of a *row* of heads.
#pragma once

#include "custom_ops/kernels/plan/slots.h"
#include "custom_ops/kernels/plan/staged.h"
#include "custom_ops/kernels/plan/tokens.h"
#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::plan {

constexpr int HeadsPerRow(int slot_bytes) {
  return std::min(tuning::rotate::kRowBytes / slot_bytes, tuning::rotate::kMostRowHeads);
}

// A part's heads are dealt out to its rows in turn, so neighbouring rows touch neighbouring memory.
struct alignas(16) Rows {
  uint32_t first;  // Counted through the parts.
  uint32_t count;
  uint32_t heads;   // Of the shortest.
  uint32_t longer;  // The first so many have one more.
};

// Blocks are [slots, rows, tokens]. The grid's x has the groups of tokens, and within them those of
// slots. Groups of rows go where memory has the heads: in x, within each group of tokens, or else
// in y. z has the turns of the tokens, so that all who share tables find them in L2.
struct RotateTiling {
  TokenOrder tokens;
  SlotMap slots;
  Divider slot_groups;
  Divider row_groups;
  uint32_t tokens_per_z;
  uint32_t tokens_ahead;  // Of the prefetch, if there is one.
  Rows rows[kMaxParts];

  // What a thread takes: heads first_head + h * rows[part].count, for h below `heads`.
  struct Share {
    uint32_t slot;
    uint32_t in_turn;  // The token's number.
    Token token;
    bool in_range;  // The slot and the token exist. The row may not, but then has no heads.
    int part;
    uint32_t first_head;
    int heads;
  };

  FUSED_ROPE_INLINE bool Locate(uint32_t turn, uint32_t in_turn, Token& token) const {
    return tokens.Locate(turn * tokens_per_z + in_turn, token) && in_turn < tokens_per_z;
  }

  FUSED_ROPE_INLINE Share ShareOf(const Thread& t) const {
    Share x;
    const uint32_t block = slot_groups.Quotient(t.block_index.x);
    const uint32_t row = (row_groups.Remainder(block) + t.block_index.y) * t.block.y + t.index.y;
    x.slot = slot_groups.Remainder(t.block_index.x) * t.block.x + t.index.x;
    x.in_turn = row_groups.Quotient(block) * t.block.z + t.index.z;
    x.in_range = Locate(t.block_index.z, x.in_turn, x.token) && x.slot < slots.count;
    x.part = (row >= rows[1].first) + (row >= rows[2].first);
    const Rows& own = rows[x.part];
    x.first_head = row - own.first;
    x.heads = x.in_range && x.first_head < own.count ? own.heads + (x.first_head < own.longer) : 0;
    return x;
  }
};

// The instance says which of the tilings is set.
struct RotatePlan {
  Work work;  // The same, perhaps with its heads seen otherwise.
  Launch launch;
  RotateTiling tiling;
  StagedTiling staged;
};

RotatePlan PlanRotate(const Work& work, const Card& card);

std::ostream& operator<<(std::ostream& out, const RotatePlan& plan);

}  // namespace fused_rope::plan
