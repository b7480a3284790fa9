// How the staged rotation cuts 16-bit heads into tiles of tokens and heads, which the copy engine
// brings into shared memory. It serves heads and windows that do not split into wide vectors.
#pragma once

#include "custom_ops/kernels/plan/launch.h"
#include "custom_ops/kernels/plan/tokens.h"

namespace fused_rope::plan {

using StagedElement = uint16_t;
constexpr int kPerWord = sizeof(uint32_t) / sizeof(StagedElement);
constexpr int kPerVector = kVectorBytes / sizeof(StagedElement);

// The most elements of shared memory that so many heads of so many parts take, with the gaps that
// align each element there as it is in global memory.
FUSED_ROPE_INLINE uint32_t StagedRoom(uint32_t tokens, uint32_t head_dim, uint32_t heads,
                                      uint32_t parts) {
  return heads * (tokens * head_dim + kPerVector) + parts * (tokens + 1) * kPerVector;
}

// A part's share of a tile is contiguous runs: one for each head, or else for each token.
struct Runs {
  bool are_heads;
  int64_t x_stride;
  int64_t y_stride;
};

struct StagedTile {
  uint32_t first_head;  // Counted through the parts.
  uint32_t first_token;
  uint32_t tokens;  // None where the last stretch overhangs the sequence.
};

// A tile stays within a segment of the tokens, in which they are evenly spaced in memory. Blocks go
// through the groups of heads, then along a segment, and then through the segments.
struct StagedTiling {
  Runs runs[kMaxParts];
  uint32_t first_head[kMaxParts + 1];
  TokenOrder tokens;
  uint32_t segment_tokens;
  uint32_t last_turn;  // The segments from this one on have only `last_tokens`.
  uint32_t last_tokens;
  uint32_t tile_tokens, tile_heads;
  Divider head_groups, segment_tiles;

  // A block's threads are [pairs, heads, tokens], and each steps through all three.
  Divider pair_threads, head_threads;
  uint32_t token_threads;

  // The reads that bring a token's angles into L1: each sector of a table's row, or each axis's id.
  Divider touches;
  uint32_t last_column;

  FUSED_ROPE_INLINE StagedTile TileOf(uint32_t block) const {
    const uint32_t tile = head_groups.Quotient(block), segment = segment_tiles.Quotient(tile);
    const uint32_t within = segment_tiles.Remainder(tile) * tile_tokens;
    const uint32_t length = segment < last_turn ? segment_tokens : last_tokens;
    return {head_groups.Remainder(block) * tile_heads, segment * segment_tokens + within,
            within < length ? Min(tile_tokens, length - within) : 0};
  }
};

// Returns false, and leaves `launch` as it is, unless the data is 16-bit and lies in such runs.
bool TryPlanStaged(const Work& work, Launch& launch, StagedTiling& tiling);

}  // namespace fused_rope::plan
