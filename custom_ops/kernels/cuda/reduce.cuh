// Sums and maxima over any number of consecutive threads, so that no thread is there to pad.
#pragma once

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/types.h"

namespace fused_rope::cuda {

constexpr int kMaxTeams = 176;  // In a block, unless they fit within its warps.

// How the teams of a block lie in its warps, from the cheapest to reduce to the dearest.
enum class Fit : uint8_t { kWithinWarp, kWholeWarps, kAnywhere };

FUSED_ROPE_INLINE Fit FitOf(uint32_t team_threads) {
  if (team_threads <= kWarpThreads && (team_threads & (team_threads - 1)) == 0) {
    return Fit::kWithinWarp;
  }
  return team_threads % kWarpThreads == 0 ? Fit::kWholeWarps : Fit::kAnywhere;
}

// Teams that fit the warps reduce so much faster that a fifth of their threads may idle.
inline uint32_t TeamSizeFor(uint32_t threads) {
  uint32_t padded = threads;
  while (FitOf(padded) == Fit::kAnywhere) ++padded;
  return 5 * threads >= 4 * padded ? padded : threads;
}

// So a team that does not fit has at most 102 threads, which lie in at most so many warps.
constexpr uint32_t kMaxPieces = 5;

// Consecutive threads that reduce together, as one of them sees it. A block's are all of one size.
struct Team {
  uint32_t size;
  uint32_t number;  // In the block.
  uint32_t rank;    // Of the thread in the team.

  // Leaves the team's results in each of its threads, the same from run to run. Every thread of
  // the block must call it. There is no barrier after the last read, so a call that is repeated
  // must count its turns.
  template <int kCount, typename Combine>
  __device__ void Reduce(float (&values)[kCount], float identity, const Combine& combine,
                         uint32_t turn = 0) const {
    const auto butterfly = [&](uint32_t lanes) {
#pragma unroll
      for (uint32_t step = 1; step < kWarpThreads; step *= 2) {
        if (step >= lanes) break;
        for (float& x : values) x = combine(x, __shfl_xor_sync(kWholeWarp, x, step));
      }
    };
    const Fit fit = FitOf(size);
    if (fit == Fit::kWithinWarp) return butterfly(size);

    // Warps cut a team into pieces. The first thread of each gathers it and shares the result.
    // From one piece to the next, the team's number or the warp goes up. So their sum is unique.
    __shared__ __align__(16) float all_pieces[2][kMaxTeams + kWarpThreads][kCount];
    uint32_t first = number * size;
    asm volatile("" : "+r"(first));  // Else a caller's loop keeps all that follows in registers.
    const uint32_t thread = first + rank, lane = thread % kWarpThreads;
    float (*const pieces)[kCount] = all_pieces[turn % 2] + number;
    float (*const own)[kCount] = pieces + first / kWarpThreads;
    const auto share = [&] {
      if (rank == 0 || lane == 0) {
        for (int i = 0; i < kCount; ++i) pieces[thread / kWarpThreads][i] = values[i];
      }
      __syncthreads();
    };

    if (fit == Fit::kWholeWarps) {
      butterfly(kWarpThreads);
      share();
      const uint32_t warps = size / kWarpThreads, lanes = 1 << (32 - __clz(warps - 1));
      const uint32_t warp = lane & (lanes - 1);
      for (int i = 0; i < kCount; ++i) values[i] = warp < warps ? own[warp][i] : identity;
      return butterfly(lanes);
    }

    const uint32_t followers = min(size - 1 - rank, kWarpThreads - 1 - lane);
#pragma unroll
    for (uint32_t step = 1; step < kWarpThreads; step *= 2) {
      for (float& x : values) {
        const float other = __shfl_down_sync(kWholeWarp, x, step);
        if (step <= followers) x = combine(x, other);
      }
    }
    share();
    const uint32_t more = (first % kWarpThreads + size - 1) / kWarpThreads;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = own[0][i];
#pragma unroll
    for (uint32_t piece = 1; piece < kMaxPieces; ++piece) {
      if (piece > more) break;
      for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], own[piece][i]);
    }
  }

  template <int kCount>
  __device__ void Sum(float (&values)[kCount], uint32_t turn = 0) const {
    Reduce(values, 0, [](float a, float b) { return a + b; }, turn);
  }
};

}  // namespace fused_rope::cuda
