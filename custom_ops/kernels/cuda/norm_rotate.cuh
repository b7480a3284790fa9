// What forward and backward of the normalising rotation share.
//
// Blocks are [lanes of a head, heads, tokens], and a lane holds one slot. What is normalised
// together always lies in one block: a head or, across heads, all of a part's heads of one token.
// If that has more slots than the block has lanes, it takes several passes, and all but the first
// are read twice, from cache. Kernels have an instance for one pass, since those loops cost it a
// third of its registers.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/rotate.cuh"
#include "custom_ops/kernels/norm_rotate.h"

namespace fused_rope::cuda {

constexpr int kMaxLanes = 512;
constexpr int kMaxSharedBytes = 32 << 10;

// Each block row holds a head. Counted through the groups of rows, the parts follow one another.
struct NormTiling {
  TokenOrder tokens;
  SlotMap slots[kMaxParts];
  SlotMap window;  // Of the parts that rotate.
  uint32_t passes[kMaxParts];
  uint32_t first_row[kMaxParts + 1];
  float inverse_size[kMaxParts];  // Of what is normalised together.
  Divider row_groups;
  uint32_t token_groups;

  __device__ uint32_t RowOf(uint32_t y) const {
    return row_groups.Remainder(blockIdx.x) * blockDim.y + y;
  }
  __device__ int PartOf(uint32_t row) const {
    return (row >= first_row[1]) + (row >= first_row[2]);
  }
};

struct NormLaunch {
  NormTiling tiling;
  dim3 block;
  int row_groups;
  size_t shared_bytes;
  bool is_one_pass;

  template <typename Layout, typename Coefficients>
  static NormLaunch Of(const NormRotateParams& params) {
    return Of(params, Layout::kWidth, Coefficients::kSharedBytesPerSlot);
  }

  static NormLaunch Of(const NormRotateParams& params, int width, int shared_bytes_per_slot) {
    NormTiling tiling{TokenOrder::Of(params, params.seq)};
    tiling.window = SlotMap::Of(params.rotary_start, params.rotary_dim,
                                params.head_dim - params.rotary_dim, width);
    int slots = 1, heads = 0, spanned_heads = 0;
    for (int i = 0; i < kMaxParts; ++i) {
      const Part& part = params.parts[i];
      tiling.slots[i] =
          part.width == params.head_dim ? tiling.window : SlotMap::Of(0, 0, part.width, width);
      tiling.inverse_size[i] = 1.0f / std::max(part.WeightSize(), 1);
      slots = std::max<int>(slots, tiling.slots[i].count);
      heads += part.heads;
      if (part.norm == Norm::kAcrossHeads) spanned_heads = std::max(spanned_heads, part.heads);
    }

    const int most_lanes =
        std::min(kMaxLanes, kMaxSharedBytes / std::max(shared_bytes_per_slot, 1));
    const int slot_passes = CeilDiv(slots, most_lanes);
    // Shuffles add up a head, so it has a power of two of lanes or else whole warps.
    int x = CeilDiv(CeilDiv(slots, slot_passes), kWarpThreads) * kWarpThreads;
    while (x <= kWarpThreads && x / 2 >= slots) x /= 2;
    const dim3 block = spanned_heads > 0 ? SpanningBlock(x, spanned_heads) : Block(x, heads);

    bool is_one_pass = true;
    for (int i = 0; i < kMaxParts; ++i) {
      const Part& part = params.parts[i];
      const int groups = CeilDiv<int>(part.heads, block.y);
      const bool spans = part.norm == Norm::kAcrossHeads;
      tiling.passes[i] = spans ? std::max(groups, 1) : slot_passes;
      is_one_pass &= tiling.passes[i] == 1;
      // Beside a norm across heads, no block may hold heads of two parts.
      const int rows = spanned_heads == 0 ? part.heads : (spans ? 1 : groups) * block.y;
      tiling.first_row[i + 1] = tiling.first_row[i] + rows;
    }
    const int row_groups = CeilDiv(tiling.first_row[kMaxParts], block.y);
    tiling.row_groups = Divider(row_groups);
    tiling.token_groups = CeilDiv<int64_t>(tiling.tokens.count, block.z);
    if (int64_t{tiling.token_groups} * row_groups > INT32_MAX) {
      throw std::length_error("the tensors are too large for one launch");
    }
    return {tiling, block, row_groups, size_t{block.x} * block.z * shared_bytes_per_slot,
            is_one_pass};
  }

 private:
  static dim3 Block(int x, int heads) {
    const int y = CeilDiv(heads, CeilDiv(heads, std::max(kBlockThreads / x, 1)));
    const int z = std::clamp(kBlockThreads / (x * y), 1, kMaxBlockTokens);
    const bool fills_last_warp = x * y * z % kWarpThreads == kWarpThreads / 2;
    return dim3(x, y, fills_last_warp && 2 * z <= kMaxBlockTokens ? 2 * z : z);
  }

  // Of whole warps.
  static dim3 SpanningBlock(int x, int heads) {
    const int step = CeilDiv(kWarpThreads, x), passes = CeilDiv(heads, kMaxLanes / x);
    return dim3(x, CeilDiv(CeilDiv(heads, passes), step) * step);
  }
};

// What a thread works on in one pass, in every token.
struct Item {
  uint32_t slot;
  uint32_t head;
  bool exists;
  uint2 elements;  // In x.
};

template <typename Layout, typename Coefficients, bool kOnePass>
struct Lane {
  const NormTiling& tiling;
  const int which;
  const Part& part;
  const bool reorders;

  __device__ Lane(const NormRotateParams& params, const NormTiling& all)
      : tiling(all),
        which(all.PartOf(all.RowOf(threadIdx.y))),
        part(params.parts[which]),
        reorders(kMayReorder<Layout, Coefficients> && params.from_adjacent && part.rotates) {}

  __device__ bool SpansHeads() const { return part.norm == Norm::kAcrossHeads; }
  // The same in the whole block.
  __device__ uint32_t Passes() const { return kOnePass ? 1 : tiling.passes[which]; }

  __device__ Item At(uint32_t pass) const {
    const SlotMap& slots = tiling.slots[which];
    const uint32_t slot = threadIdx.x + (SpansHeads() ? 0 : pass * blockDim.x);
    const uint32_t head = tiling.RowOf(threadIdx.y) - tiling.first_row[which] +
                          (SpansHeads() ? pass * blockDim.y : 0);
    return {slot, head, head < static_cast<uint32_t>(part.heads) && slot < slots.count,
            reorders ? slots.AdjacentElements<Layout>(slot) : slots.Elements<Layout>(slot)};
  }

  __device__ uint2 OutputElements(const Item& item) const {
    return reorders ? tiling.window.Elements<Layout>(item.slot) : item.elements;
  }

  template <typename T>
  __device__ T* HeadIn(T* data, const GroupedStrides& strides, const Item& item) const {
    return data + strides.OfHead(item.head, part.heads_per_group);
  }

  // Where the item's head starts in the weight.
  __device__ uint32_t WeightStart(const Item& item) const {
    return SpansHeads() ? item.head * part.width : 0;
  }

  template <typename T>
  __device__ void MultiplyByWeight(float (&values)[2 * Layout::kWidth], const Item& item,
                                   float offset) const {
    const auto multiply = [&](const auto* weight) {
      using Weights = Slot<std::decay_t<decltype(*weight)>, Layout::kWidth>;
      const Weights weights = Weights::Read(weight + WeightStart(item), item.elements, 1);
      const auto each = [&](auto factor) {
#pragma unroll
        for (int i = 0; i < 2 * Layout::kWidth; ++i) values[i] *= factor(weights[i]);
      };
      offset == 0 ? each([](float x) { return x; }) : each([&](float x) { return x + offset; });
    };
    if (part.weight == nullptr) return;
    part.weight_is_wide ? multiply(static_cast<const float*>(part.weight))
                        : multiply(static_cast<const T*>(part.weight));
  }

  template <bool kTransposed>
  __device__ void Rotate(float (&values)[2 * Layout::kWidth],
                         const Coefficients& coefficients) const {
    reorders ? RotateValues<Layout, kTransposed, true>(values, coefficients)
             : RotateValues<Layout, kTransposed, false>(values, coefficients);
  }

  // How many threads hold what is normalised together.
  __device__ uint32_t Sharers() const {
    return SpansHeads() ? blockDim.x * blockDim.y : blockDim.x;
  }

  // The sums over those threads. Every thread of the block must call it.
  template <int kCount>
  __device__ void Sum(float (&sums)[kCount]) const {
    const uint32_t sharers = Sharers();
#pragma unroll
    for (int step = 1; step < kWarpThreads; step *= 2) {
      if (step >= sharers) return;
      for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    }
    if (sharers == kWarpThreads) return;
    __shared__ float of_warps[kCount][kMaxLanes / kWarpThreads];
    const uint32_t row = threadIdx.z * blockDim.y + threadIdx.y, warps = sharers / kWarpThreads;
    const uint32_t thread = row * blockDim.x + threadIdx.x, first = SpansHeads() ? 0 : row * warps;
    if (thread % kWarpThreads == 0) {
      for (int i = 0; i < kCount; ++i) of_warps[i][thread / kWarpThreads] = sums[i];
    }
    __syncthreads();
    for (int i = 0; i < kCount; ++i) {
      sums[i] = 0;
      for (uint32_t warp = 0; warp < warps; ++warp) sums[i] += of_warps[i][first + warp];
    }
  }
};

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
bool IsAligned(const void* data, const GroupedStrides& x) {
  return !data || IsAligned<T, kWidth>(data, Strides{x.batch, x.seq, x.head | x.group, x.element});
}

template <typename T, int kWidth>
bool IsAligned(const Part& part) {
  const Destination& y = part.y;
  return part.width % kWidth == 0 && IsAligned<T, kWidth>(part.x, part.x_strides) &&
         IsAligned<T, kWidth>(part.x_gradient, part.x_gradient_strides) &&
         IsAligned<float, kWidth>(part.weight, GroupedStrides{}) &&
         (y.is_float8 ? IsAligned<uint8_t, kWidth>(y.data, y.strides)
                      : IsAligned<T, kWidth>(y.data, y.strides));
}

// Calls `body` with the TypeTag of the data, a SlotLayout, and the TypeTag of its coefficients.
template <typename Body>
void WithNormKernel(const NormRotateParams& params, Body&& body) {
  DispatchUpToFloat32<__half, __nv_bfloat16>(params.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto fits = [&](auto width) {
      return std::all_of(std::begin(params.parts), std::end(params.parts),
                         [](const Part& x) { return IsAligned<T, decltype(width)::value>(x); });
    };
    WithWidestSlots<T>(params, fits,
                       [&](auto layout, auto coefficients) { body(tag, layout, coefficients); });
  });
}

}  // namespace fused_rope::cuda
