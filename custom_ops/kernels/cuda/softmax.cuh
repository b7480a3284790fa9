// How the softmax kernels share out a row, and what each of them does with its share.
//
// Blocks are [threads of a row, rows]. A thread holds kTileKeys keys in registers. Rows too long
// for one block to hold are read twice, a span at a time.
#pragma once

#include <algorithm>
#include <cfloat>

#include "custom_ops/kernels/cuda/divider.cuh"
#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/vector.cuh"
#include "custom_ops/kernels/softmax.h"

namespace fused_rope::cuda {

// Four vectors, or as many single elements as the registers allow. A word holds a bit for each.
template <int kWidth>
constexpr int kTileKeys = kWidth == 1 ? 16 : 4 * kWidth;

// Turns the number of a row into its indices.
struct RowOrder {
  uint32_t count;
  Divider heads, queries;

  static RowOrder Of(RowIndex extents) {
    return {extents.Product(), Divider(extents.head), Divider(extents.query)};
  }

  __device__ RowIndex Locate(uint32_t number) const {
    const uint32_t outer = queries.Quotient(number);
    return {heads.Quotient(outer), heads.Remainder(outer), queries.Remainder(number)};
  }
};

struct Row {
  int64_t start;
  int64_t mask_start;
  RowPlace place;
  uint32_t keys;  // Zero for the threads past the last row, which stay for the shuffles.
  uint32_t visible;

  __device__ static Row At(const SoftmaxParams& params, RowIndex index, bool exists) {
    const RowPlace place = params.PlaceOf(index);
    return {int64_t{RowNumber(index, params.extents)} * params.keys, params.mask.OffsetOf(index),
            place, exists ? params.keys : 0, exists ? params.VisibleKeys(place) : 0};
  }
};

// For x <= 0. __expf spends three more instructions on results below 1e-38.
__device__ inline float Exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * static_cast<float>(M_LOG2E)));
  return result;
}

// Computes an address here and once. The compiler would do it again under each access's condition.
template <typename T>
__device__ T* Settled(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Of some of a row's keys: the highest logit, and sums weighted by exp(logit - max).
template <int kCount>
struct Sums {
  float max = -FLT_MAX;  // Finite, so that a masked key's -inf minus it is not NaN.
  float values[kCount] = {};

  __device__ void Rebase(float higher) {
    const float factor = Exp(max - higher);
    max = higher;
#pragma unroll
    for (float& value : values) value *= factor;
  }

  __device__ void Add(Sums other) {
    Rebase(fmaxf(max, other.max));
    other.Rebase(max);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += other.values[i];
  }

  // Every thread of the block must call this, once.
  __device__ void AddOverRow() {
    AddOverLanes(min(blockDim.x, kWarpThreads));
    if (blockDim.x <= kWarpThreads) return;
    __shared__ float of_warps[1 + kCount][kWarpThreads];
    const uint32_t warps = blockDim.x / kWarpThreads, lane = threadIdx.x % kWarpThreads;
    const auto each_field = [&](uint32_t warp, auto&& body) {
      body(max, of_warps[kCount][threadIdx.y * warps + warp]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) body(values[i], of_warps[i][threadIdx.y * warps + warp]);
    };
    if (lane == 0) each_field(threadIdx.x / kWarpThreads, [](float own, float& to) { to = own; });
    __syncthreads();
    const uint32_t lanes = 1 << (32 - __clz(warps - 1)), warp = lane & (lanes - 1);
    *this = {};
    if (warp < warps) each_field(warp, [](float& own, float from) { own = from; });
    AddOverLanes(lanes);
  }

  // Zero for a row with every key masked.
  __device__ float InverseOfFirst() const { return values[0] == 0 ? 0 : __fdividef(1, values[0]); }

 private:
  __device__ void AddOverLanes(uint32_t lanes) {
    float highest = max;
#pragma unroll
    for (uint32_t step = 1; step < kWarpThreads; step *= 2) {
      if (step < lanes) highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, step));
    }
    Rebase(highest);
#pragma unroll
    for (uint32_t step = 1; step < kWarpThreads; step *= 2) {
#pragma unroll
      for (float& value : values) {
        if (step < lanes) value += __shfl_xor_sync(kWholeWarp, value, step);
      }
    }
  }
};

// A thread's keys, as vectors of kWidth. Those of neighbouring lanes are neighbours in memory.
template <int kWidth>
class Tile {
 public:
  static constexpr int kVectors = kTileKeys<kWidth> / kWidth;

  // As the elements lie in memory: converting them would wait for the loads.
  template <typename T>
  struct Raw {
    Vector<T, kWidth> vectors[kVectors];
    __device__ auto operator[](int i) const { return vectors[i / kWidth][i % kWidth]; }
  };

  __device__ explicit Tile(uint32_t span)
      : lanes_(min(blockDim.x, kWarpThreads)),
        lane_(threadIdx.x % kWarpThreads),
        warp_start_((span * blockDim.x + threadIdx.x - lane_) * kTileKeys<kWidth>) {}

  // How far the row's first `keys` keys reach past the start of vector v.
  __device__ int Reach(uint32_t keys, int v) const { return keys - First() - Step(v); }

  // Vectors that start at `keys` or later are zeros.
  template <typename T>
  __device__ Raw<T> Read(const void* data, int64_t start, uint32_t keys) const {
    Raw<T> raw{};
    const T* const from = Settled(static_cast<const T*>(data) + start + First());
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (Starts(v, keys)) raw.vectors[v] = Load<kWidth>(from + Step(v));
    }
    return raw;
  }

  // `value` takes the index of one of the thread's keys.
  template <typename T, typename Value>
  __device__ void Write(void* data, int64_t start, uint32_t keys, const Value& value) const {
    T* const to = Settled(static_cast<T*>(data) + start + First());
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = value(v * kWidth + i);
      const auto rounded = Vector<T, kWidth>::Rounded(values);
      if (Starts(v, keys)) Store(to + Step(v), rounded);
    }
  }

  // A bit for each of the thread's keys. Every thread of the warp must call this.
  __device__ uint32_t Kept(const Dropout& dropout, uint64_t seed, const Row& row) const {
    if (!dropout.active) return ~0u;
    uint32_t drawn = 0;
#pragma unroll
    for (int i = kTileKeys<kWidth> / kKeysPerDraw - 1; i >= 0; --i) {
      const uint32_t draw = warp_start_ / kKeysPerDraw + i * lanes_ + lane_;
      drawn = dropout.Kept(seed, row.place, draw, drawn);
    }
    if constexpr (kWidth == kKeysPerDraw) return drawn;
    // The keys of a draw lie in several lanes, which fetch their bits of it.
    constexpr uint32_t kLowBitsOfBytes = 0x01010101u * ((1 << kWidth) - 1);
    uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < kKeysPerDraw; i += kWidth) {
      const uint32_t key = i * lanes_ + lane_ * kWidth;
      const uint32_t theirs = __shfl_sync(kWholeWarp, drawn, key / kKeysPerDraw, lanes_);
      kept |= (theirs >> key % kKeysPerDraw & kLowBitsOfBytes) << i;
    }
    return kept;
  }

 private:
  __device__ int First() const { return warp_start_ + lane_ * kWidth; }
  __device__ int Step(int v) const { return v * kWidth * lanes_; }  // Alike in all threads.
  __device__ bool Starts(int v, int keys) const { return Step(v) < keys - First(); }

  uint32_t lanes_, lane_, warp_start_;
};

// exp(logit - max) for each of a thread's keys, where max is the highest of their logits.
template <typename T, int kWidth>
class Exponentials {
 public:
  using Scores = typename Tile<kWidth>::template Raw<T>;

  __device__ void Compute(const SoftmaxParams& params, const Row& row, const Tile<kWidth>& tile,
                          const Scores& scores) {
    ScaleAndMask(params, row, tile, scores);
#pragma unroll
    for (int first = 0; first < kTileKeys<kWidth>; first += kWidth) {
      const int visible = tile.Reach(row.visible, first / kWidth);
      if (visible >= kWidth) continue;
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        values_[first + i] = i < visible ? values_[first + i] : -INFINITY;
    }
    max_ = -FLT_MAX;
#pragma unroll
    for (const float logit : values_) max_ = fmaxf(max_, logit);
#pragma unroll
    for (float& value : values_) value = Exp(value - max_);
  }

  __device__ float operator[](int i) const { return values_[i]; }
  __device__ float max() const { return max_; }

 private:
  __device__ void ScaleAndMask(const SoftmaxParams& params, const Row& row,
                               const Tile<kWidth>& tile, const Scores& scores) {
    const Mask& mask = params.mask;
    const float scale = params.scale;
    const auto apply = [&](auto tag) {
      using Entry = typename decltype(tag)::Type;
      const auto fill = [&](const auto& entry_of) {
#pragma unroll
        for (int i = 0; i < kTileKeys<kWidth>; ++i) {
          if constexpr (std::is_same_v<Entry, bool>) {
            const float scaled = scores[i] * scale;
            values_[i] = entry_of(i) ? scaled : -INFINITY;
          } else {
            values_[i] = fmaf(scores[i], scale, entry_of(i));
          }
        }
      };
      if (kWidth == 1 && mask.keys == 1) {
        const Entry entry = static_cast<const Entry*>(mask.data)[row.mask_start];
        return fill([&](int) { return entry; });
      }
      const auto entries = tile.template Read<Entry>(mask.data, row.mask_start, row.visible);
      fill([&](int i) { return entries[i]; });
    };
    if (mask.kind == MaskKind::kBoolean) return apply(TypeTag<bool>{});
    if (mask.kind == MaskKind::kAdditive) return apply(TypeTag<T>{});
    if (sizeof(T) < sizeof(float) && mask.kind == MaskKind::kWide) return apply(TypeTag<float>{});
#pragma unroll
    for (int i = 0; i < kTileKeys<kWidth>; ++i) values_[i] = scores[i] * scale;
  }

  float values_[kTileKeys<kWidth>];
  float max_;
};

struct RowTiling {
  RowOrder rows;
  uint32_t spans;

  __device__ uint32_t OwnNumber() const { return blockIdx.x * blockDim.y + threadIdx.y; }

  // Calls `read` on every span, then `finish`, then `write` on every span. It goes back the way it
  // came, so the last span is still in registers and those before it are the likeliest to be in L2.
  template <bool kOneSpan, typename Read, typename Add, typename Finish, typename Write>
  __device__ void Walk(const Read& read, const Add& add, const Finish& finish,
                       const Write& write) const {
    const int last = kOneSpan ? 0 : spans - 1;
#pragma unroll 1
    for (int step = -last; step <= last; ++step) {
      const uint32_t span = last - abs(step);
      read(span);
      if (step <= 0) add();
      if (step == 0) finish();
      if (step >= 0) write(span);
    }
  }
};

struct SoftmaxLaunch {
  RowTiling tiling;
  LaunchShape shape;

  template <int kWidth>
  static SoftmaxLaunch Of(RowIndex extents, uint32_t keys, uint32_t max_threads) {
    constexpr uint32_t kMinBlockThreads = 128;
    const uint32_t tiles = CeilDiv<uint32_t>(keys, kTileKeys<kWidth>),
                   spans = CeilDiv(tiles, max_threads);
    const uint32_t wanted = CeilDiv(tiles, spans);
    uint32_t x = 1;  // A power of two within a warp, or else whole warps.
    while (x < wanted) x += std::min<uint32_t>(x, kWarpThreads);
    const uint32_t y = std::max(kMinBlockThreads / x, 1u);
    return {{RowOrder::Of(extents), CeilDiv(tiles, x)},
            {dim3(CeilDiv(extents.Product(), y)), dim3(x, y), 0}};
  }
};

// Calls `body` with the TypeTag of the scores, and the width of their vectors as a constant.
template <typename Body>
void WithSoftmaxKernel(const SoftmaxParams& params, Body&& body) {
  DispatchUpToFloat32<__half, __nv_bfloat16>(params.dtype, [&](auto tag) {
    constexpr int kWidth = kMaxAccessBytes / sizeof(typename decltype(tag)::Type);
    const auto addresses = {params.scores, params.mask.data, params.gradient};
    const bool aligned = std::all_of(addresses.begin(), addresses.end(), [](const void* address) {
      return reinterpret_cast<uintptr_t>(address) % kMaxAccessBytes == 0;
    });
    if (aligned && params.keys % kWidth == 0 && params.mask.keys == params.keys) {
      body(tag, std::integral_constant<int, kWidth>{});
    } else {
      body(tag, std::integral_constant<int, 1>{});
    }
  });
}

}  // namespace fused_rope::cuda
