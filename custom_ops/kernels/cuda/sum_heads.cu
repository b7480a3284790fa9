// Blocks are [slots, lanes, tokens]. A slot's lanes split the heads, and meet in shared memory.
#include "custom_ops/kernels/sum_heads.h"

#include <stdexcept>

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/rotate.cuh"

namespace fused_rope::cuda {
namespace {

constexpr int kMaxBlockSlots = 32;
constexpr int kHeadsPerThread = 8;  // At least, where there are that many.

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads)
    SumHeadsKernel(const __grid_constant__ RotateParams params, const TokenOrder tokens,
                   const SlotMap slots) {
  constexpr int kCount = 2 * Layout::kWidth;
  using Data = Slot<T, Layout::kWidth>;
  const Operand& operand = params.operands[0];
  const uint32_t slot = blockIdx.y * blockDim.x + threadIdx.x;
  const uint32_t token_index = blockIdx.x * blockDim.z + threadIdx.z;
  const Token token = tokens.Locate(token_index);
  const bool in_range = token_index < tokens.count && slot < slots.count;
  const uint2 elements = slots.Elements<Layout>(slot);

  AwaitEarlierKernels();
  float row[1][kCount] = {};
  auto& sums = row[0];
#pragma unroll 4
  for (int head = threadIdx.y; head < (in_range ? operand.heads : 0); head += blockDim.y) {
    const T* in = static_cast<const T*>(operand.in) + operand.in_strides.Offset(token, head);
    const Data gradient = Data::Read(in, elements, operand.in_strides.element);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += gradient[i];
  }

  __shared__ float shared[kCount][kBlockThreads];
  const uint32_t thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kCount; ++i) shared[i][thread] = sums[i];
  __syncthreads();
  if (!in_range || threadIdx.y > 0) return;
  Coefficients coefficients;
  coefficients.Fetch(params.angles, token, slot, slots.pairs);
  for (uint32_t y = 1; y < blockDim.y; ++y) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += shared[i][thread + y * blockDim.x];
  }
  coefficients.Finish(params.angles, true);
  const bool reorders = kMayReorder<Layout, Coefficients> && params.from_adjacent;
  RotateValues<Layout, true>(row, coefficients, reorders);
  T* out = static_cast<T*>(operand.out) + operand.out_strides.Offset(token, 0);
  Data::Rounded(sums).Write(out, reorders ? slots.AdjacentElements<Layout>(slot) : elements,
                            operand.out_strides.element);
}

template <typename T>
void Launch(const RotateParams& params, cudaStream_t stream) {
  WithOperandSlots<T, 8>(params, [&](auto layout, auto coefficients) {
    using Layout = decltype(layout);
    using Coefficients = typename decltype(coefficients)::Type;
    if constexpr (Coefficients::kReadsTables) {
      const TokenOrder tokens = TokenOrder::Of(params, params.seq);
      const SlotMap slots = SlotMap::Of(0, params.rotary_dim, 0, Layout::kWidth);
      const int x = std::min<int>(slots.count, kMaxBlockSlots);
      const int y = std::clamp(params.operands[0].heads / kHeadsPerThread, 1, kBlockThreads / x);
      const int z = std::min(kBlockThreads / (x * y), kMaxBlockTokens);
      const dim3 grid(CeilDiv<int64_t>(tokens.count, z), CeilDiv<int>(slots.count, x));
      LaunchKernel(SumHeadsKernel<T, Layout, Coefficients>, {grid, dim3(x, y, z), 0}, stream,
                   params, tokens, slots);
    } else {
      throw std::logic_error("the sum over heads needs tables of cos and sin");
    }
  });
}

}  // namespace

void SumHeads(const SumHeadsParams& params, cudaStream_t stream) {
  DispatchUpToFloat32<__half, __nv_bfloat16>(params.rotation.dtype, [&](auto tag) {
    Launch<typename decltype(tag)::Type>(params.rotation, stream);
  });
}

}  // namespace fused_rope::cuda
