#include "custom_ops/kernels/packed_positions.h"

#include "custom_ops/kernels/cuda/launch.cuh"

namespace fused_rope::cuda {
namespace {

constexpr int64_t kBlockThreads = 256;

__global__ void PackedPositionsKernel(const PackedPositionsParams params) {
  const int64_t token = blockIdx.x * kBlockThreads + threadIdx.x;
  AwaitEarlierKernels();
  if (token < params.tokens) params.positions[token] = params.PositionOf(token);
}

}  // namespace

void PackedPositions(const PackedPositionsParams& params, cudaStream_t stream) {
  const Dim3 grid{CheckedCount(CeilDiv(params.tokens, kBlockThreads))};
  LaunchKernel(PackedPositionsKernel, {{}, grid, {kBlockThreads}}, stream, params);
}

}  // namespace fused_rope::cuda
