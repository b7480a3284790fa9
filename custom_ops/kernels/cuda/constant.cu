// out[i] = values[i], which arrive in the kernel's arguments. A thread takes one.
#include "custom_ops/kernels/constant.h"

#include "custom_ops/kernels/cuda/launch.cuh"

namespace fused_rope::cuda {
namespace {

__global__ void ConstantKernel(const ConstantParams params) {
  AwaitEarlierKernels();
  params.out[threadIdx.x] = params.values[threadIdx.x];
}

}  // namespace

void Constant(const ConstantParams& params, cudaStream_t stream) {
  LaunchKernel(ConstantKernel, {{}, {}, {static_cast<uint32_t>(params.count)}}, stream, params);
}

}  // namespace fused_rope::cuda
