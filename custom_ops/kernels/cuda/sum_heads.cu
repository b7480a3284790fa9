// With x as [tokens, heads, width] and y as [tokens, 1, width]:
//
//   s[t, :] = the sum over h of x[t, h, :]
//   y[t, 0, :] = s[t, :] * cos[t, :] - turn(s[t, :] * sin[t, :])
#include "custom_ops/kernels/cuda/rotate.cuh"
#include "custom_ops/kernels/plan/sums.h"
#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::cuda {
namespace {

using tuning::rotate::kBlockThreads;

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads)
    SumHeadsKernel(const __grid_constant__ Work work, const TokenOrder tokens,
                   const SlotMap slots) {
  constexpr int kCount = 2 * Layout::kWidth;
  using Data = Slot<T, Layout::kWidth>;
  const Part& part = work.parts[0];
  const uint32_t slot = blockIdx.y * blockDim.x + threadIdx.x;
  Token token;
  const bool in_range =
      tokens.Locate(blockIdx.x * blockDim.z + threadIdx.z, token) && slot < slots.count;
  const Starts elements = slots.Elements<Layout>(slot);

  // Each of a slot's threads adds up some of the heads.
  AwaitEarlierKernels();
  float row[1][kCount] = {};
  auto& sums = row[0];
#pragma unroll 4
  for (int head = threadIdx.y; head < (in_range ? part.heads : 0); head += blockDim.y) {
    const T* in = static_cast<const T*>(part.x.data) + part.x.strides.Offset(token, head);
    const Data gradient = Data::Read(in, elements, part.x.strides.element);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += gradient[i];
  }

  // The first of them adds up what all have found.
  __shared__ float shared[kCount][kBlockThreads];
  const uint32_t thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kCount; ++i) shared[i][thread] = sums[i];
  __syncthreads();
  if (!in_range || threadIdx.y > 0) return;
  Coefficients coefficients;
  coefficients.Fetch(work.angles, token, slot, slots.pairs);
  for (uint32_t y = 1; y < blockDim.y; ++y) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += shared[i][thread + y * blockDim.x];
  }

  // Rotate and store.
  coefficients.Finish(work.angles, true);
  const bool reorders = kMayReorder<Layout, Coefficients> && work.from_adjacent;
  RotateValues<Layout, true>(row, coefficients, reorders);
  T* out = static_cast<T*>(part.y.data) + part.y.strides.Offset(token, 0);
  Data::Rounded(sums).Write(out, reorders ? slots.AdjacentElements<Layout>(slot) : elements,
                            part.y.strides.element);
}

}  // namespace

void SumHeads(const Work& work, cudaStream_t stream) {
  const SumHeadsPlan plan = PlanSumHeads(work);
  const auto kernel = KernelFor<Kernel::kSumHeads>(Printed(plan).launch, [](auto listed) {
    using Listed = decltype(listed);
    return SumHeadsKernel<typename Listed::T, typename Listed::Layout, CoefficientsOf<Listed>>;
  });
  LaunchKernel(kernel, plan.launch, stream, work, plan.tokens, plan.slots);
}

}  // namespace fused_rope::cuda
