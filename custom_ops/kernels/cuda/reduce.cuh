// Sums and maxima over any number of consecutive threads, so that no thread is there to pad.
#pragma once

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/types.h"

namespace fused_rope::cuda {

constexpr int kMaxBlockRows = 160;  // A row is blockDim.x threads.

// How the teams of a block lie in its warps, from the cheapest to reduce to the dearest.
enum class Fit : uint8_t { kWithinWarp, kWholeWarps, kAnywhere };

FUSED_ROPE_INLINE Fit FitOf(uint32_t team_threads) {
  if (team_threads <= kWarpThreads && (team_threads & (team_threads - 1)) == 0) {
    return Fit::kWithinWarp;
  }
  return team_threads % kWarpThreads == 0 ? Fit::kWholeWarps : Fit::kAnywhere;
}

// The consecutive rows of a block that reduce together.
struct Team {
  uint32_t first_row;
  uint32_t rows;
  Fit fit;  // The same in the whole block.

  __device__ static uint32_t OwnRow() { return threadIdx.z * blockDim.y + threadIdx.y; }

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
    if (fit == Fit::kWithinWarp) return butterfly(blockDim.x);

    // Warps cut a team into pieces. The first thread of each gathers it and shares the result.
    // From one piece to the next, the team's first row or the warp goes up. So their sum is unique.
    __shared__ __align__(16) float all_pieces[2][kMaxBlockRows + kWarpThreads][kCount];
    float (*const pieces)[kCount] = all_pieces[turn % 2] + first_row;
    const uint32_t thread = OwnRow() * blockDim.x + threadIdx.x, lane = thread % kWarpThreads;
    const uint32_t first = first_row * blockDim.x, last = first + rows * blockDim.x - 1;
    const uint32_t first_warp = first / kWarpThreads, last_warp = last / kWarpThreads;
    const auto share = [&] {
      if (thread == first || lane == 0) {
        for (int i = 0; i < kCount; ++i) pieces[thread / kWarpThreads][i] = values[i];
      }
      __syncthreads();
    };

    if (fit == Fit::kWholeWarps) {
      butterfly(kWarpThreads);
      share();
      const uint32_t lanes = 1 << (32 - __clz(last_warp - first_warp));
      const uint32_t warp = first_warp + (lane & (lanes - 1));
      for (int i = 0; i < kCount; ++i) values[i] = warp <= last_warp ? pieces[warp][i] : identity;
      return butterfly(lanes);
    }

    const uint32_t followers = min(last - thread, kWarpThreads - 1 - lane);
#pragma unroll
    for (uint32_t step = 1; step < kWarpThreads; step *= 2) {
      for (float& x : values) {
        const float other = __shfl_down_sync(kWholeWarp, x, step);
        if (step <= followers) x = combine(x, other);
      }
    }
    share();
    for (int i = 0; i < kCount; ++i) values[i] = pieces[first_warp][i];
#pragma unroll 1
    for (uint32_t warp = first_warp + 1; warp <= last_warp; ++warp) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], pieces[warp][i]);
    }
  }

  template <int kCount>
  __device__ void Sum(float (&values)[kCount], uint32_t turn = 0) const {
    Reduce(values, 0, [](float a, float b) { return a + b; }, turn);
  }
};

constexpr float kFullEnough = 0.9;

// The share of a block's lanes that hold a thread.
inline float Fullness(int threads) {
  return static_cast<float>(threads) / (CeilDiv(threads, kWarpThreads) * kWarpThreads);
}

}  // namespace fused_rope::cuda
