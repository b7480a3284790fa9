// How the normalising rotation is shared out.
//
// A row is a few consecutive heads of one part, and a lane is a thread that holds the same slot of
// each. A team's lanes hold what is normalised together: a row or, across heads, all of a part's
// rows of one token. A block takes as many teams as fit, whatever token they belong to.
//
// A stripe is the blocks that cover a run of tokens, which is called a stop.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "custom_ops/kernels/cuda/reduce.cuh"
#include "custom_ops/kernels/cuda/tiling.cuh"
#include "custom_ops/kernels/norm_rotate.h"

namespace fused_rope::cuda {

// The parts that share blocks: one, or all of them if the kernel asks and their teams are alike.
struct Section {
  uint32_t first_row[kMaxParts + 1];  // Parts outside the section have no rows.
  SlotMap slots;
  Divider row_lanes;
  uint32_t team_lanes;
  Divider team_threads;
  uint32_t passes;  // A team with fewer threads than lanes takes several, and reads them twice.
  Divider token_teams;
  uint32_t block_teams;
  Divider token_threads;  // That compute the angles of each of a block's tokens.
  float inverse_size;     // Of what is normalised together.
  bool spans_heads;
  bool normalises, rotates;  // Any of its parts.

  FUSED_ROPE_INLINE uint32_t Rows() const { return first_row[kMaxParts]; }
  FUSED_ROPE_INLINE bool Has(int part) const { return first_row[part + 1] > first_row[part]; }
};

struct NormTiling {
  Section sections[kMaxParts];
  Divider group_rows[kMaxParts];        // A row does not leave its group of heads.
  uint32_t first_block[kMaxParts + 1];  // Of each section, in a stripe.
  Divider stripe_blocks;
  TokenOrder tokens;
  Divider segments;  // Stops take turns with so many equal segments of the tokens.
  uint32_t segment_tokens;
  uint32_t stop_tokens;
  uint32_t stops;
  uint32_t stripe_stops;
  uint32_t stops_ahead;  // Of the prefetch, if there is one.
  uint32_t cell_bytes;   // Shared memory starts with the computed coefficients.
};

// What a thread of an instance holds, and what it needs.
struct LaneNeeds {
  uint32_t width;
  uint32_t heads;
  uint32_t max_threads;  // That share a multiprocessor's registers.
  uint32_t max_of_block;
  uint32_t cell_bytes;
  uint32_t own_bytes;  // Of shared memory.
  bool is_one_pass;
  bool mixes_parts;
  bool is_widest;  // Of the vectors.
};

class NormPlan {
 public:
  NormPlan(const NormRotateParams& params, const LaneNeeds& needs)
      : needs_(needs),
        group_heads_(params.parts[0].heads_per_group),
        batches_take_turns_(BatchesShareTables(params)),
        reads_tables_(params.angles.ReadsTables()),
        has_own_tables_(reads_tables_ && params.HasLoneHead()) {
    tiling_.tokens = TokenOrder::Of(params, params.seq);
    const bool shares =
        needs.mixes_parts &&
        std::all_of(std::begin(params.parts), std::end(params.parts), [&](auto& x) {
          return x.heads == 0 || (x.norm != Norm::kAcrossHeads && x.width == params.head_dim);
        });
    for (int i = 0; i < kMaxParts; ++i) Add(params, i, tiling_.sections[shares ? 0 : i]);
    uint32_t least = kBlockThreads;
    for (Section& section : tiling_.sections) {
      FormTeams(section);
      least = std::max(least, section.team_threads.divisor());
    }

    // Large blocks fill better, but all of their threads wait for one another.
    const auto worth = [](uint32_t threads) { return 1 - 0.3f * threads / 1024; };
    float best = 0;
    for (uint32_t threads = CeilDiv<uint32_t>(least, kWarpThreads) * kWarpThreads;
         threads <= needs.max_of_block && best < worth(threads); threads += kWarpThreads) {
      const float score = Fill(threads) * worth(threads);
      if (score <= best) continue;
      best = score;
      threads_ = threads;
    }
    if (Fits()) Fill(threads_);
  }

  bool Fits() const { return threads_ > 0; }
  const NormTiling& tiling() const { return tiling_; }
  uint32_t threads() const { return threads_; }
  size_t SharedBytes() const { return tiling_.cell_bytes + threads_ * needs_.own_bytes; }

  LaunchShape StripeForEachStop() {
    SetStops(std::ceil(std::max(kStripeThreads / threads_, kStripeBlocks) / BlocksPerToken()));
    tiling_.stripe_stops = 1;
    const uint32_t stop_threads = threads_ * tiling_.stripe_blocks.divisor();
    const bool prefetches = IsAlone() || (!has_own_tables_ && IsWorthPrefetching());
    const uint32_t ahead = reads_tables_ ? kThreadsAhead : kThreadsAhead * 3 / 2;
    tiling_.stops_ahead = prefetches ? CeilDiv(ahead, stop_threads) : 0;
    return Shape();
  }

  // Of at most `blocks`, unless one token needs more.
  LaunchShape OneStripe(int blocks) {
    const auto has_rows = [](const Section& x) { return x.Rows() > 0; };
    blocks -= std::count_if(tiling_.sections, std::end(tiling_.sections), has_rows) - 1;
    SetStops(blocks / BlocksPerToken());
    tiling_.stripe_stops = tiling_.stops;
    const bool hold_little = needs_.heads == 1 && !needs_.is_widest;
    const bool are_few = hold_little || needs_.max_threads / threads_ * threads_ <= kFewThreads;
    tiling_.stops_ahead = are_few && (IsAlone() || !has_own_tables_);
    return Shape();
  }

 private:
  // Enough that it matters little if each section's last block is mostly idle.
  static constexpr uint32_t kStripeBlocks = 16, kStripeThreads = 8192;
  static constexpr uint32_t kLeastSegmentStops = 4;
  static constexpr uint32_t kFewThreads = 640;  // More on a multiprocessor keep the memory busy.

  // A block with a multiprocessor to itself leaves the memory idle while it computes.
  bool IsAlone() const { return 2 * threads_ > needs_.max_threads; }

  // Not where a warp's requests scatter over many short heads. Narrow vectors have the instructions
  // to spare only in long rows, on a card that waits for its memory.
  bool IsWorthPrefetching() const {
    constexpr uint32_t kLeastSlots = 4, kManyHeads = 16, kLeastNarrowSlots = 11, kLongRow = 4;
    const uint32_t slots = tiling_.sections[0].slots.count;
    if (needs_.is_widest) return slots >= kLeastSlots || group_heads_ < kManyHeads;
    return slots >= kLeastNarrowSlots && needs_.heads >= kLongRow && !MemoryOutrunsInstructions();
  }

  void Add(const NormRotateParams& params, int which, Section& section) {
    const Part& part = params.parts[which];
    if (part.heads == 0 || part.width == 0) return;
    const uint32_t group_rows = CeilDiv<uint32_t>(part.heads_per_group, needs_.heads);
    tiling_.group_rows[which] = Divider(group_rows);
    for (int i = which + 1; i <= kMaxParts; ++i) {
      section.first_row[i] += part.heads / part.heads_per_group * group_rows;
    }
    const int window = part.width == params.head_dim ? params.rotary_dim : 0;
    section.slots = SlotMap::Of(params.rotary_start, window, part.width - window, needs_.width);
    section.inverse_size = 1.0f / part.WeightSize();
    section.spans_heads = part.norm == Norm::kAcrossHeads;
    section.normalises |= part.norm != Norm::kNone;
    section.rotates |= part.rotates;
  }

  void FormTeams(Section& section) const {
    if (section.Rows() == 0) return;
    section.row_lanes = Divider(section.slots.count);
    section.team_lanes = section.slots.count * (section.spans_heads ? section.Rows() : 1);
    section.token_teams = Divider(section.spans_heads ? 1 : section.Rows());
    // With several passes, each thread has a cell of its own.
    const uint32_t cells = max_shared_bytes_ / std::max(needs_.cell_bytes, 1u);
    const uint32_t most = std::min(needs_.max_threads, cells / kWarpThreads * kWarpThreads);
    section.passes = needs_.is_one_pass ? 1 : CeilDiv(section.team_lanes, most);
    const uint32_t threads = CeilDiv(section.team_lanes, section.passes);
    section.team_threads = Divider(section.normalises ? TeamSizeFor(threads) : threads);
  }

  // Fills blocks of `threads` with teams. Returns how well, from 0 to 1. Idle lanes count for more
  // than absent ones, as they take instructions.
  float Fill(uint32_t threads) {
    float token_lanes = 0;
    uint32_t cells = 0;
    for (Section& section : tiling_.sections) {
      const uint32_t size = section.team_threads.divisor(), teams = section.token_teams.divisor();
      section.block_teams = threads / size;
      if (section.Rows() == 0) continue;
      if (FitOf(size) == Fit::kAnywhere && section.block_teams >= kMaxTeams) return 0;
      token_lanes += 1.0f * teams * section.team_lanes / section.passes;
      if (!section.rotates) continue;
      const uint32_t latest_start = teams - std::gcd(teams, section.block_teams);
      const uint32_t tokens = CeilDiv(latest_start + section.block_teams, teams);
      section.token_threads = Divider(threads / tokens);
      cells = std::max(cells, needs_.is_one_pass ? tokens * section.slots.rotated : threads);
    }
    tiling_.cell_bytes = cells * needs_.cell_bytes;
    const uint32_t bytes = std::max(tiling_.cell_bytes + threads * needs_.own_bytes, 1u);
    const uint32_t resident = std::min(needs_.max_threads / threads, max_shared_bytes_ / bytes);
    return token_lanes / BlocksPerToken() / threads *
           std::sqrt(1.0f * resident * threads / needs_.max_threads);
  }

  double BlocksPerToken() const {
    double blocks = 0;
    for (const Section& x : tiling_.sections) {
      if (x.Rows() > 0) blocks += 1.0 * x.token_teams.divisor() / x.block_teams;
    }
    return blocks;
  }

  void SetStops(int64_t most_tokens) {
    const uint32_t all = tiling_.tokens.count, seq = tiling_.tokens.inner.divisor();
    const uint32_t most = std::clamp<int64_t>(most_tokens, 1, all);
    tiling_.segment_tokens = batches_take_turns_ && seq / kLeastSegmentStops >= most ? seq : all;
    tiling_.segments = Divider(all / tiling_.segment_tokens);
    const uint32_t segment_stops = CeilDiv(tiling_.segment_tokens, most);
    tiling_.stop_tokens = CeilDiv(tiling_.segment_tokens, segment_stops);
    tiling_.stops = segment_stops * tiling_.segments.divisor();
    for (int i = 0; i < kMaxParts; ++i) {
      const Section& section = tiling_.sections[i];
      const uint32_t teams =
          section.Rows() ? tiling_.stop_tokens * section.token_teams.divisor() : 0;
      tiling_.first_block[i + 1] = tiling_.first_block[i] + CeilDiv(teams, section.block_teams);
    }
    tiling_.stripe_blocks = Divider(tiling_.first_block[kMaxParts]);
  }

  LaunchShape Shape() const {
    const int64_t stripes = tiling_.stops / tiling_.stripe_stops;
    const int64_t blocks = stripes * tiling_.stripe_blocks.divisor();
    if (blocks > INT32_MAX) throw std::length_error("the tensors are too large for one launch");
    return {dim3(blocks), dim3(threads_), SharedBytes()};
  }

  const LaneNeeds needs_;
  const uint32_t group_heads_;
  const bool batches_take_turns_;
  const bool reads_tables_;
  const bool has_own_tables_;  // No other head shares them, so their loads keep the memory busy.
  const uint32_t max_shared_bytes_ = MaxSharedBytes();
  NormTiling tiling_{};
  uint32_t threads_ = 0;
};

}  // namespace fused_rope::cuda
