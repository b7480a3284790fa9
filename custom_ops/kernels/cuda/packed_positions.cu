// positions[t] = t - the start of the sequence that holds token t. A thread takes one token.
#include "custom_ops/kernels/packed_positions.h"

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::cuda {
namespace {

constexpr int64_t kBlockThreads = tuning::rotate::kBlockThreads;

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
