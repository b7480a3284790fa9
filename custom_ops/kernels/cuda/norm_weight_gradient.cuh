// One wave of blocks walks all the tokens, and each thread keeps its own sums for the weight. Each
// block leaves a partial sum and a second kernel adds those up, so there are no atomics and the
// order is fixed.
#pragma once

#include <algorithm>

#include "custom_ops/kernels/cuda/norm_lane.cuh"

namespace fused_rope::cuda {

// What a thread keeps from token to token. Registers are faster, and shared memory makes room for
// more threads.
template <typename Lane>
struct alignas(16) Kept {
  // Heads that are normalised alone share a weight.
  static constexpr int kHeads = Lane::kMaySpanHeads ? Lane::kHeads : 1;
  using Values = float[kHeads][Lane::kCount];
  Values weights;
  Values weight_gradient;
  float4 padding;  // An odd number of vectors has no bank conflicts.

  __device__ auto& WeightsOf(int h) { return weights[h % kHeads]; }
  __device__ auto& GradientOf(int h) { return weight_gradient[h % kHeads]; }

  __device__ static Kept& Of(uint32_t thread, const NormTiling& tiling) {
    extern __shared__ uint4 shared_memory[];
    return reinterpret_cast<Kept*>(shared_memory + tiling.cell_bytes / sizeof(uint4))[thread];
  }
};

// Rows of WeightSize() floats, which add up to a weight's gradient: one from each block or, with
// several passes, from each team.
struct Partials {
  float* rows[kWeightedParts];
  uint32_t count[kWeightedParts];

  template <typename Lane>
  __device__ float* Of(const Lane& lane, int part, int h) const {
    const uint32_t row =
        Lane::kOnePass ? lane.block : lane.block * lane.section.block_teams + lane.team.number;
    return rows[part] + int64_t{row} * lane.params.parts[part].WeightSize() + lane.WeightStart(h);
  }
};

// Adds up the block's sums for one part's weight: over its teams, and over heads that share it.
template <typename Lane>
__device__ void StorePartials(const typename Kept<Lane>::Values& own, const Lane& lane, int part,
                              const Partials& partials) {
  const Team& team = lane.team;
  Kept<Lane>& kept = Kept<Lane>::Of(threadIdx.x, lane.tiling);
  auto& sums = kept.weights;  // Those have served.
  __syncthreads();
#pragma unroll
  for (int h = 0; h < Kept<Lane>::kHeads; ++h) {
    for (int i = 0; i < Lane::kCount; ++i) sums[h][i] = lane.which == part ? own[h][i] : 0;
  }
#pragma unroll 1
  for (uint32_t teams = lane.section.block_teams; teams > 1; teams = CeilDiv(teams, 2u)) {
    __syncthreads();
    if (team.number >= teams / 2) continue;
    const Kept<Lane> other = (&kept)[CeilDiv(teams, 2u) * team.size];
#pragma unroll
    for (int h = 0; h < Kept<Lane>::kHeads; ++h) {
      for (int i = 0; i < Lane::kCount; ++i) sums[h][i] += other.weights[h][i];
    }
  }
  if (team.number > 0) return;
#pragma unroll
  for (int h = Kept<Lane>::kHeads - 1; h >= 0; --h) {
    if (h > 0 && !lane.SpansHeads()) {
      for (int i = 0; i < Lane::kCount; ++i) sums[0][i] += sums[h][i];
    } else if (lane.Holds(h)) {
      Slot<float, Lane::kWidth>::Rounded(sums[h]).Write(partials.Of(lane, part, h), lane.InX(), 1);
    }
  }
}

constexpr int kSumThreads = 512;
constexpr int kRowsPerThread = 8;

// Blocks are [elements, rows of partials], and the grid is [groups of elements, kWeightedParts].
template <typename T>
__global__ void SumPartialsKernel(const __grid_constant__ NormRotateParams params,
                                  const __grid_constant__ Partials partials) {
  __shared__ float sums[kSumThreads];
  const int which = blockIdx.y, element = blockIdx.x * blockDim.x + threadIdx.x;
  const Part& part = params.parts[which];
  const bool exists = part.weight && element < part.WeightSize();
  const int64_t size = part.WeightSize();
  AwaitEarlierKernels();
  float sum = 0;
#pragma unroll kRowsPerThread
  for (uint32_t row = threadIdx.y; row < (exists ? partials.count[which] : 0); row += blockDim.y) {
    sum += partials.rows[which][row * size + element];
  }
  float* const own = sums + threadIdx.y * blockDim.x + threadIdx.x;
  for (uint32_t half = blockDim.y / 2; half > 0; half /= 2) {
    *own = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += own[half * blockDim.x];
    __syncthreads();
  }
  if (threadIdx.y > 0 || !exists) return;
  if (part.weight_is_wide) {
    static_cast<float*>(part.weight_gradient)[element] = sum;
  } else {
    static_cast<T*>(part.weight_gradient)[element] = static_cast<T>(sum);
  }
}

template <typename T>
void SumPartials(const NormRotateParams& params, const Partials& partials, cudaStream_t stream) {
  const uint32_t rows = std::max(partials.count[0], partials.count[1]);
  dim3 block(kSumThreads);
  while (block.y * kRowsPerThread < rows && block.x > 4) block = dim3(block.x / 2, block.y * 2);
  const uint32_t widest = std::max(params.PartialsOf(0), params.PartialsOf(1));
  LaunchKernel(SumPartialsKernel<T>, {dim3(CeilDiv(widest, block.x), kWeightedParts), block, 0},
               stream, params, partials);
}

// Only one pass starts its sums from nothing.
inline Partials MakePartials(const NormRotateParams& params, const NormTiling& tiling,
                             bool is_one_pass, const Scratch& scratch, cudaStream_t stream) {
  Partials partials{};
  int64_t starts[kWeightedParts + 1] = {};
  for (int i = 0; i < kWeightedParts; ++i) {
    const Part& part = params.parts[i];
    for (int j = 0; part.weight && j < kMaxParts; ++j) {
      const Section& section = tiling.sections[j];
      const uint32_t blocks = tiling.first_block[j + 1] - tiling.first_block[j];
      if (section.Has(i)) partials.count[i] = is_one_pass ? blocks : blocks * section.block_teams;
    }
    starts[i + 1] = starts[i] + int64_t{partials.count[i]} * part.WeightSize();
  }
  const int64_t size = std::max<int64_t>(starts[kWeightedParts], 1);
  float* const all = scratch(size);
  if (!is_one_pass) Check(cudaMemsetAsync(all, 0, size * sizeof(float), stream), "write zeros");
  for (int i = 0; i < kWeightedParts; ++i) partials.rows[i] = all + starts[i];
  return partials;
}

}  // namespace fused_rope::cuda
