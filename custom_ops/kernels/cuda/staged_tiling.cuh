// How the staged rotation cuts its operands into tiles of tokens and heads.
#pragma once

#include <algorithm>
#include <optional>

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/tiling.cuh"
#include "custom_ops/kernels/rotate.h"

namespace fused_rope::cuda {

using StagedElement = uint16_t;
constexpr int kPerWord = sizeof(uint32_t) / sizeof(StagedElement);
constexpr int kPerVector = sizeof(uint4) / sizeof(StagedElement);
constexpr int kSectorBytes = 32;

// An operand's share of a tile is contiguous runs: one for each head, or else for each token.
struct Runs {
  bool are_heads;
  int64_t in_stride;
  int64_t out_stride;

  // None unless the input and the output have the same, aligned alike and to whole words.
  static std::optional<Runs> Of(const RotateParams& params, const Operand& x) {
    const Strides &in = x.in_strides, &out = x.out_strides;
    const auto token = params.SeqIsOutermost() ? &Strides::batch : &Strides::seq;
    const auto is_packed = [&](auto along) {
      return in.*along == params.head_dim && out.*along == params.head_dim;
    };
    const bool are_heads = x.heads > 1 && !is_packed(&Strides::head);
    const auto between_runs = are_heads ? &Strides::head : token;
    const auto distance = reinterpret_cast<uintptr_t>(x.in) - reinterpret_cast<uintptr_t>(x.out);
    const int64_t differences = (in.batch - out.batch) | (in.seq - out.seq) | (in.head - out.head);
    const bool are_alike = distance % sizeof(uint4) == 0 && differences % kPerVector == 0;
    if ((are_heads && !is_packed(token)) || !are_alike || out.element != 1 ||
        params.head_dim % kPerWord != 0 || !IsAligned<StagedElement, kPerWord>(x.in, in)) {
      return std::nullopt;
    }
    return Runs{are_heads, in.*between_runs, out.*between_runs};
  }
};

struct StagedTile {
  uint32_t first_head;  // Counted through the operands.
  uint32_t first_token;
  uint32_t tokens;
};

// A tile stays within a segment of the tokens, in which they are evenly spaced. Blocks go through
// the groups of heads, then through the segments if those share tables, and then along them.
struct StagedTiling {
  static constexpr int kTileElements = 4 << 10;  // Larger tiles take longer to start and to drain.

  Runs runs[kMaxOperands];
  uint32_t first_head[kMaxOperands + 1];
  TokenOrder tokens;
  uint32_t segment_tokens;
  uint32_t tile_tokens, tile_heads;
  Divider head_groups, inner_segments, segment_tiles;
  uint32_t blocks;

  // A block's threads are [pairs, heads, tokens], and each steps through all three.
  Divider pair_threads, head_threads;
  uint32_t token_threads;

  // Of a token's angles: each sector of a table's row, or else its id on each axis.
  Divider touches;
  uint32_t last_column;

  __device__ StagedTile TileOf(uint32_t block) const {
    const uint32_t outer = head_groups.Quotient(block), tile = inner_segments.Quotient(outer);
    const uint32_t segment = inner_segments.Remainder(outer) + segment_tiles.Quotient(tile);
    const uint32_t within = segment_tiles.Remainder(tile) * tile_tokens;
    return {head_groups.Remainder(block) * tile_heads, segment * segment_tokens + within,
            min(tile_tokens, segment_tokens - within)};
  }

  static std::optional<StagedTiling> Of(const RotateParams& params) {
    if (params.head_dim > kTileElements) return std::nullopt;
    StagedTiling tiling{};
    for (int i = 0; i < kMaxOperands; ++i) {
      const Operand& x = params.operands[i];
      tiling.first_head[i + 1] = tiling.first_head[i] + x.heads;
      const auto runs = x.heads > 0 ? Runs::Of(params, x) : Runs{};
      if (!runs) return std::nullopt;
      tiling.runs[i] = *runs;
    }
    if (!tiling.CutTiles(params)) return std::nullopt;
    tiling.ShareOut(params.rotary_dim / 2);
    tiling.CountTouches(params.angles, params.rotary_dim);
    return tiling;
  }

 private:
  static constexpr int kRunElements = 512;  // Of a head's run. Longer ones share angles less.
  static constexpr int kEnoughTiles = 512;
  static constexpr int kLeastSegmentTokens = 256;
  static constexpr int kLeastThreadsOfToken = 8;  // Fewer would meet in the banks of shared memory.

  static bool AreEvenlySpaced(const RotateParams& params) {
    const auto is_even = [&](const Strides& x) {
      return params.SeqIsOutermost() ? x.seq == params.batch * x.batch
                                     : x.batch == params.seq * x.seq;
    };
    return std::all_of(std::begin(params.operands), std::end(params.operands),
                       [&](const Operand& x) {
                         return x.heads == 0 || (is_even(x.in_strides) && is_even(x.out_strides));
                       });
  }

  // Returns false if there are too many.
  bool CutTiles(const RotateParams& params) {
    tokens = TokenOrder::Of(params, params.seq);
    const bool take_turns = BatchesShareTables(params) && params.seq >= kLeastSegmentTokens;
    segment_tokens = AreEvenlySpaced(params) && !take_turns ? tokens.count : tokens.inner.divisor();
    const uint32_t segments = tokens.count / segment_tokens, heads = first_head[kMaxOperands];

    const auto nearest = [](uint32_t n, uint32_t d) { return std::max((n + d / 2) / d, 1u); };
    const uint32_t rows = std::clamp<int64_t>(int64_t{tokens.count} * heads / kEnoughTiles, 1,
                                              kTileElements / params.head_dim);
    const bool runs_are_heads =
        std::any_of(runs, std::end(runs), [](Runs x) { return x.are_heads; });
    const uint32_t least = runs_are_heads ? CeilDiv(kRunElements, params.head_dim) : 1;
    tile_tokens = std::min(std::max(nearest(rows, heads), std::min(least, rows)), segment_tokens);
    tile_heads = CeilDiv(heads, nearest(heads, rows / tile_tokens));
    head_groups = Divider(CeilDiv(heads, tile_heads));
    inner_segments = Divider(take_turns ? segments : 1);
    segment_tiles = Divider(CeilDiv(segment_tokens, tile_tokens));
    const int64_t all = int64_t{head_groups.divisor()} * segments * segment_tiles.divisor();
    blocks = all;
    return all <= INT32_MAX;
  }

  // A thread takes two pairs at a time.
  void ShareOut(uint32_t pairs) {
    const uint32_t of_token = std::max<uint32_t>(kBlockThreads / tile_tokens, kLeastThreadsOfToken);
    const uint32_t x = CeilDiv(pairs, 2 * CeilDiv(pairs, 2 * of_token));
    const uint32_t y = std::min(of_token / x, tile_heads);
    pair_threads = Divider(x);
    head_threads = Divider(y);
    token_threads = kBlockThreads / (x * y);
  }

  void CountTouches(const Angles& angles, uint32_t rotary_dim) {
    last_column = (rotary_dim >> angles.per_pair) - 1;
    const uint32_t entry_bytes = angles.tables_are_wide ? sizeof(float) : sizeof(StagedElement);
    const uint32_t sectors = CeilDiv<uint32_t>(last_column * entry_bytes, kSectorBytes) + 1;
    touches = Divider(angles.source == AngleSource::kCosSin ? sectors : angles.positions.axes);
  }
};

}  // namespace fused_rope::cuda
