// out[i] = the sum over r of rows[r][i]. It ends a backward pass and is mostly latency, so it has
// few rounds of loads and one barrier.
#include "custom_ops/kernels/cuda/sum_rows.h"

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::cuda {
namespace {

using tuning::sums::kRowsBlockThreads;
using tuning::sums::kRowsPerThread;

template <typename Real>
__device__ void StoreAs(DType dtype, void* out, int64_t i, Real value) {
  if (dtype == DType::kFloat16) {
    static_cast<__half*>(out)[i] = static_cast<float>(value);
  } else if (dtype == DType::kBFloat16) {
    static_cast<__nv_bfloat16*>(out)[i] = static_cast<float>(value);
  } else {
    static_cast<Real*>(out)[i] = value;
  }
}

template <typename Real>
__global__ void __launch_bounds__(kRowsBlockThreads)
    SumRowsKernel(const __grid_constant__ SumRowsPlan plan, const void* all_rows) {
  const RowSum& job = plan.sums[blockIdx.y];
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const Real* const column = static_cast<const Real*>(all_rows) + plan.StartOf(blockIdx.y) + i;
  const uint32_t rows = i < job.size ? job.rows : 0;
  AwaitEarlierKernels();

  // Each thread adds up every blockDim.y-th row.
  Real sum = 0;
#pragma unroll 1
  for (uint32_t first = threadIdx.y; first < rows; first += kRowsPerThread * blockDim.y) {
    Real values[kRowsPerThread];
#pragma unroll
    for (uint32_t n = 0, row = first; n < kRowsPerThread; ++n, row += blockDim.y) {
      values[n] = row < rows ? column[row * job.size] : 0;
    }
    for (const Real value : values) sum += value;
  }

  // Then the threads of an element meet: within their warp, and then in shared memory.
  for (uint32_t distance = blockDim.x; distance < kWarpThreads; distance *= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  __shared__ Real sums[kRowsBlockThreads];
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || rows == 0) return;
  const uint32_t apart = max(blockDim.x, kWarpThreads);
#pragma unroll
  for (uint32_t n = 1; n < kRowsBlockThreads / kWarpThreads; ++n) {
    if (n * apart < kRowsBlockThreads) sum += sums[n * apart + threadIdx.x];
  }
  StoreAs(job.out_dtype, job.out, i, sum);
}

}  // namespace

void SumRows(const SumRowsPlan& plan, const void* rows, cudaStream_t stream) {
  if (!rows) return;
  const auto kernel = KernelFor<Kernel::kSumRows>(
      plan.launch, [](auto listed) { return SumRowsKernel<typename decltype(listed)::T>; });
  LaunchKernel(kernel, plan.launch, stream, plan, rows);
}

}  // namespace fused_rope::cuda
