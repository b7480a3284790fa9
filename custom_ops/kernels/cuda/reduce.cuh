// Sums and maxima over a team of consecutive threads. plan/teams.h chooses its size.
#pragma once

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/plan/teams.h"

namespace fused_rope::cuda {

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

    // Warps cut a team into shares. The first thread of each adds it up and publishes the result.
    // From one share to the next, the team's number or the warp goes up. So their sum is unique.
    __shared__ __align__(16) float all_shares[2][kMaxTeams + kWarpThreads][kCount];
    uint32_t first = number * size;
    asm volatile("" : "+r"(first));  // Else a caller's loop keeps all that follows in registers.
    const uint32_t thread = first + rank, lane = thread % kWarpThreads;
    float (*const shares)[kCount] = all_shares[turn % 2] + number;
    float (*const own)[kCount] = shares + first / kWarpThreads;
    const auto publish = [&] {
      if (rank == 0 || lane == 0) {
        for (int i = 0; i < kCount; ++i) shares[thread / kWarpThreads][i] = values[i];
      }
      __syncthreads();
    };

    if (fit == Fit::kWholeWarps) {
      butterfly(kWarpThreads);
      publish();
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
    publish();
    const uint32_t more = (first % kWarpThreads + size - 1) / kWarpThreads;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = own[0][i];
#pragma unroll
    for (uint32_t share = 1; share < kMaxWarpsOfUnfitTeam; ++share) {
      if (share > more) break;
      for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], own[share][i]);
    }
  }

  template <int kCount>
  __device__ void Sum(float (&values)[kCount], uint32_t turn = 0) const {
    Reduce(values, 0, [](float a, float b) { return a + b; }, turn);
  }
};

}  // namespace fused_rope::cuda
