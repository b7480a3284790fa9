// What forward and backward of the normalising rotation share.
//
// Blocks are [lanes of a head, heads, tokens], and a lane holds one slot. A head with more slots
// than a block has lanes takes several passes, and all but the first are read twice, from cache.
// Kernels have an instance for one pass, since those loops cost it a third of its registers.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/tiling.cuh"
#include "custom_ops/kernels/norm_rotate.h"

namespace fused_rope::cuda {

constexpr int kMaxLanes = 512;
constexpr int kMaxSharedBytes = 32 << 10;

struct NormTiling {
  TokenOrder tokens;
  SlotMap slots;
  uint32_t passes;
  uint32_t first_head[kMaxParts];
  Divider head_groups;
  uint32_t token_groups;

  // Of the heads of all parts, counted together.
  __device__ uint32_t HeadOf(uint32_t y) const {
    return head_groups.Remainder(blockIdx.x) * blockDim.y + y;
  }
  __device__ int PartOf(uint32_t head) const {
    return (head >= first_head[1]) + (head >= first_head[2]);
  }
};

struct NormLaunch {
  NormTiling tiling;
  dim3 block;
  int head_groups;
  size_t shared_bytes;

  template <typename Layout, typename Coefficients>
  static NormLaunch Of(const NormRotateParams& params) {
    NormTiling tiling;
    tiling.tokens = TokenOrder::Of(params, params.seq);
    tiling.slots = SlotMap::Of(params.rotary_start, params.rotary_dim,
                               params.head_dim - params.rotary_dim, Layout::kWidth);
    int heads = 0;
    for (int i = 0; i < kMaxParts; ++i) {
      tiling.first_head[i] = heads;
      heads += params.parts[i].heads;
    }
    constexpr int kSlotBytes = Coefficients::kSharedBytesPerSlot;
    const int slots = tiling.slots.count;
    tiling.passes = CeilDiv(slots, std::min(kMaxLanes, kMaxSharedBytes / std::max(kSlotBytes, 1)));
    // Shuffles add up a head, so it has a power of two of lanes or else whole warps.
    int x = CeilDiv(CeilDiv<int>(slots, tiling.passes), kWarpThreads) * kWarpThreads;
    while (x <= kWarpThreads && x / 2 >= slots) x /= 2;
    const int head_groups = CeilDiv(heads, std::max(kBlockThreads / x, 1));
    const int y = CeilDiv(heads, head_groups);
    int z = std::clamp(kBlockThreads / (x * y), 1, kMaxBlockTokens);
    if (x * y * z % kWarpThreads == kWarpThreads / 2 && 2 * z <= kMaxBlockTokens)
      z *= 2;  // Fills the last warp.
    tiling.head_groups = Divider(head_groups);
    tiling.token_groups = CeilDiv<int64_t>(tiling.tokens.count, z);
    if (int64_t{tiling.token_groups} * head_groups > INT32_MAX) {
      throw std::length_error("the tensors are too large for one launch");
    }
    return {tiling, dim3(x, y, z), head_groups, static_cast<size_t>(x * z * kSlotBytes)};
  }
};

// The head that a thread works on, in every token.
struct HeadPlace {
  const Part& part;
  bool exists;
  int64_t in_x, in_y;

  __device__ static HeadPlace Of(const NormRotateParams& params, const NormTiling& tiling) {
    const int which = tiling.PartOf(tiling.HeadOf(threadIdx.y));
    const Part& part = params.parts[which];
    const uint32_t head = tiling.HeadOf(threadIdx.y) - tiling.first_head[which];
    return {part, head < part.heads,
            part.x_start + part.x_strides.OfHead(head, part.heads_per_group),
            part.y_strides.OfHead(head, part.heads_per_group)};
  }
};

// SlotMap::Elements, which with one pass is worked out once.
template <typename Layout, bool kOnePass>
struct ElementsOfSlots {
  const SlotMap& slots;
  const uint2 first;

  __device__ explicit ElementsOfSlots(const SlotMap& map)
      : slots(map), first(map.Elements<Layout>(threadIdx.x)) {}
  __device__ uint2 operator()(uint32_t slot) const {
    return kOnePass ? first : slots.Elements<Layout>(slot);
  }
};

// The sums over the lanes of each head. Every thread of the block must call it.
template <int kCount>
__device__ void SumOverHead(float (&sums)[kCount]) {
#pragma unroll
  for (int step = 1; step < kWarpThreads; step *= 2) {
    if (step >= blockDim.x) return;
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  }
  if (blockDim.x == kWarpThreads) return;
  __shared__ float of_warps[kCount][kMaxLanes / kWarpThreads];
  const uint32_t warps = blockDim.x / kWarpThreads;
  const uint32_t first = (threadIdx.z * blockDim.y + threadIdx.y) * warps;
  if (threadIdx.x % kWarpThreads == 0) {
    for (int i = 0; i < kCount; ++i) of_warps[i][first + threadIdx.x / kWarpThreads] = sums[i];
  }
  __syncthreads();
  for (int i = 0; i < kCount; ++i) {
    sums[i] = 0;
    for (uint32_t warp = 0; warp < warps; ++warp) sums[i] += of_warps[i][first + warp];
  }
}

// The sum of term(i) over the slot's elements, counting once a vector that it holds twice.
template <int kWidth, typename Term>
__device__ float SumOverSlot(uint2 elements, Term&& term) {
  float first = 0, second = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    first += term(i);
    second += term(kWidth + i);
  }
  return elements.x == elements.y ? first : first + second;
}

template <typename T, int kWidth>
__device__ void MultiplyByWeight(float (&values)[2 * kWidth], const Part& part, uint2 elements) {
  const auto multiply = [&](const auto& weights) {
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) values[i] *= weights[i];
  };
  if (part.weight == nullptr) return;
  if (part.weight_is_wide) {
    multiply(Slot<float, kWidth>::Read(static_cast<const float*>(part.weight), elements, 1));
  } else {
    multiply(Slot<T, kWidth>::Read(static_cast<const T*>(part.weight), elements, 1));
  }
}

template <typename Layout, bool kTransposed, typename Coefficients>
__device__ void RotateValues(float (&values)[2 * Layout::kWidth],
                             const Coefficients& coefficients) {
#pragma unroll
  for (int i = 0; i < Layout::kWidth; ++i) {
    float &a = values[Layout::A(i)], &b = values[Layout::B(i)];
    coefficients[i].template Rotate<kTransposed>(a, b, a, b);
  }
}

// Calls `body` with the TypeTag of the data, a SlotLayout, and the TypeTag of its coefficients.
template <typename Body>
void WithNormKernel(const NormRotateParams& params, Body&& body) {
  DispatchUpToFloat32<__half, __nv_bfloat16>(params.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    // Every stride is a multiple of head_dim, so only the addresses are in doubt.
    const auto fits = [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      constexpr Strides kDense{0, 0, 0, 1};
      bool aligned = IsAligned<T, kWidth>(params.x, kDense);
      for (const Part& part : params.parts) {
        aligned = aligned && IsAligned<T, kWidth>(part.y, kDense) &&
                  IsAligned<float, kWidth>(part.weight, kDense);
      }
      return aligned;
    };
    WithWidestSlots<T>(params, fits,
                       [&](auto layout, auto coefficients) { body(tag, layout, coefficients); });
  });
}

}  // namespace fused_rope::cuda
