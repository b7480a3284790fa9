// The order in which kernels walk the tokens, and other ways to see the same tokens and heads.
#pragma once

#include "custom_ops/kernels/plan/divider.h"
#include "custom_ops/kernels/work.h"

namespace fused_rope::plan {

// Batches take turns with stretches of the sequence:
//
//   index = (turn * batches + batch) * stretch + within,    seq = turn * stretch + within
//
// A stretch of the whole sequence is the order of [batch, seq], and one of 1 that of [seq, batch].
// One in between lets batches that share tables find them in L2. The last may overhang the end.
struct TokenOrder {
  Divider stretch;
  Divider batches;
  uint32_t seq;
  uint32_t count;  // Of the indices, with the overhang.

  // As memory has them. But if batches share tables, in turns of about `turn_bytes` of data.
  static TokenOrder Of(const Work& work, int64_t turn_bytes);
  static TokenOrder InStretches(const Work& work, int64_t stretch);

  FUSED_ROPE_INLINE Token At(uint32_t index) const {
    const uint32_t outer = stretch.Quotient(index);
    return {batches.Remainder(outer),
            batches.Quotient(outer) * stretch.divisor() + stretch.Remainder(index)};
  }

  // Returns whether there is such a token.
  FUSED_ROPE_INLINE bool Locate(uint32_t index, Token& token) const {
    token = At(index);
    return index < count && token.seq < seq;
  }
};

// Of x, in one token and in all.
int64_t TokenBytes(const Work& work);
inline int64_t DataBytes(const Work& work) { return work.batch * work.seq * TokenBytes(work); }

bool BatchesShareTables(const Work& work);

// Whether in all the data, each token lies as far from the one before it in memory.
bool AreEvenlySpaced(const Work& work);

// So many positions that each of their stretches has at most about `turn_bytes` in a batch.
int64_t StretchOf(const Work& work, int64_t turn_bytes);

// A few heads have few others to share the cost of their angles with. So where each part has at
// most `few_heads`, up to `most_batches` that have the same angles become more heads of one token.
Work WithBatchesAsHeads(Work work, int few_heads, int most_batches);

}  // namespace fused_rope::plan
