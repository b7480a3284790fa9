// A *team* is consecutive threads that add up sums together. It may have any size, so that few
// threads are padding. A block's teams are all of one size.
#pragma once

#include "custom_ops/kernels/plan/launch.h"
#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::plan {

// How the teams of a block lie in its warps, from the cheapest to reduce to the dearest.
enum class Fit : uint8_t { kWithinWarp, kWholeWarps, kAnywhere };

FUSED_ROPE_INLINE Fit FitOf(uint32_t team_threads) {
  if (team_threads <= kWarpThreads && (team_threads & (team_threads - 1)) == 0) {
    return Fit::kWithinWarp;
  }
  return team_threads % kWarpThreads == 0 ? Fit::kWholeWarps : Fit::kAnywhere;
}

// Unless teams fit within warps, they meet in shared memory. It has room for kMaxTeams in a block.
// A team of Fit::kAnywhere may touch kMaxWarpsOfUnfitTeam warps.
constexpr uint32_t kMaxTeams = 176, kMaxWarpsOfUnfitTeam = 5;

// Padded to a size that fits the warps, if at least so many of its threads are then busy.
inline uint32_t TeamSizeFor(uint32_t threads, uint32_t least_busy_percent) {
  uint32_t padded = threads;
  while (FitOf(padded) == Fit::kAnywhere) ++padded;
  const bool must = threads > (kMaxWarpsOfUnfitTeam - 1) * kWarpThreads;
  return must || 100 * threads >= least_busy_percent * padded ? padded : threads;
}

}  // namespace fused_rope::plan
