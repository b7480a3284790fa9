// What the softmax kernels have in common. plan/softmax.h says how they share out the rows.
#pragma once

#include <cfloat>

#include "custom_ops/kernels/cuda/bulk.cuh"
#include "custom_ops/kernels/cuda/softmax_tile.cuh"

namespace fused_rope::cuda {

struct Row {
  int64_t start;
  int64_t mask_start;
  RowPlace place;
  uint32_t keys;  // Zero for the threads past the last row, which stay for the sums.
  uint32_t visible;

  __device__ static Row At(const SoftmaxParams& params, RowIndex index, bool exists) {
    const RowPlace loaded = params.PlaceOf(index);
    const RowPlace place{Arrived(loaded.batch), Arrived(loaded.head),
                         Arrived(loaded.later_queries)};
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
    const Team team{blockDim.x, threadIdx.y, threadIdx.x};
    float highest[] = {max};
    team.Reduce(highest, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });
    Rebase(highest[0]);
    team.Sum(values);
  }

  // Zero for a row with every key masked.
  __device__ float InverseOfFirst() const { return values[0] == 0 ? 0 : __fdividef(1, values[0]); }
};

// A thread's keys of a tensor that is shaped like the scores.
template <typename T, typename Tile>
__device__ auto ReadVisible(const SoftmaxParams& params, const void* data, const Row& row,
                            const Tile& tile) {
  return tile.template Read<T>(data, int64_t{params.extents.Product()} * params.keys, row.start,
                               row.visible);
}

// exp(logit - max) for each of a thread's keys, where max is the highest of their logits.
template <typename T, typename Tile>
class Exponentials {
 public:
  using Scores = typename Tile::template Raw<T>;

  __device__ void Compute(const SoftmaxParams& params, const Row& row, const Tile& tile,
                          const Scores& scores) {
    ScaleAndMask(params, row, tile, scores);
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
      if (tile.IsWithin(v, row.visible)) continue;
      const uint32_t visible = tile.BitsWithin(v, row.visible);
#pragma unroll
      for (int i = 0; i < Tile::kWidth; ++i) {
        if (!(visible >> i & 1)) values_[v * Tile::kWidth + i] = -INFINITY;
      }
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
  __device__ void ScaleAndMask(const SoftmaxParams& params, const Row& row, const Tile& tile,
                               const Scores& scores) {
    const Mask& mask = params.mask;
    const float scale = params.scale;
    const auto apply = [&](auto tag) {
      using Entry = typename decltype(tag)::Type;
      const auto fill = [&](const auto& entry_of) {
#pragma unroll
        for (int i = 0; i < Tile::kKeys; ++i) {
          if constexpr (std::is_same_v<Entry, bool>) {
            const float scaled = scores[i] * scale;
            values_[i] = entry_of(i) ? scaled : -INFINITY;
          } else {
            values_[i] = fmaf(scores[i], scale, entry_of(i));
          }
        }
      };
      if (Tile::kIsRagged && mask.keys == 1) {
        const Entry entry = static_cast<const Entry*>(mask.data)[row.mask_start];
        return fill([&](int) { return entry; });
      }
      const int64_t size = int64_t{mask.extents.Product()} * mask.keys;
      const auto entries = tile.template Read<Entry>(mask.data, size, row.mask_start, row.visible);
      fill([&](int i) { return entries[i]; });
    };
    if (mask.kind == MaskKind::kBoolean) return apply(TypeTag<bool>{});
    if (mask.kind == MaskKind::kAdditive) return apply(TypeTag<T>{});
    if (sizeof(T) < sizeof(float) && mask.kind == MaskKind::kWide) return apply(TypeTag<float>{});
#pragma unroll
    for (int i = 0; i < Tile::kKeys; ++i) values_[i] = scores[i] * scale;
  }

  float values_[Tile::kKeys];
  float max_;
};

// Which row the thread works on. It may be past the last.
__device__ inline uint32_t OwnRowNumber() { return blockIdx.x * blockDim.y + threadIdx.y; }

// One thread asks L2 for a later block's rows. A thread computes for so long between its loads and
// its stores that too few would be in flight.
template <typename T>
__device__ void PrefetchLaterRows(const SoftmaxParams& params, const RowTiling& tiling) {
  const uint32_t first = blockIdx.x * blockDim.y + tiling.rows_ahead;
  if (threadIdx.x + threadIdx.y > 0 || tiling.rows_ahead == 0 ||
      first + blockDim.y > tiling.rows.count)
    return;
  for (const void* data : {params.scores, params.gradient}) {
    const uint32_t bytes = blockDim.y * params.keys * sizeof(T);
    if (data) PrefetchRun(static_cast<const T*>(data) + int64_t{first} * params.keys, bytes);
  }
  const Mask& mask = params.mask;
  if (mask.kind == MaskKind::kNone) return;
  const RowIndex index = tiling.rows.Locate(first);
  const uint32_t size = mask.kind == MaskKind::kBoolean ? 1
                        : mask.kind == MaskKind::kWide  ? 4
                                                        : sizeof(T);
  const uint32_t count =
      mask.extents.query > 1 ? min(blockDim.y, mask.extents.query - index.query) : 1;
  PrefetchRun(static_cast<const char*>(mask.data) + mask.OffsetOf(index) * size,
              count * mask.keys * size);
}

// Calls `read` and `add` on every span, then `finish`, then `read` and `write` on every span. It
// goes back the way it came, so the last span is read once and those before it are likely to be in
// L2. `read` also gets the step: negative on the way there, 0 at the last span, and then positive.
template <bool kOneSpan, typename Read, typename Add, typename Finish, typename Write>
__device__ void WalkSpans(const RowTiling& tiling, const Read& read, const Add& add,
                          const Finish& finish, const Write& write) {
  const int last = kOneSpan ? 0 : tiling.spans - 1;
#pragma unroll 1
  for (int step = -last; step <= last; ++step) {
    const uint32_t span = last - abs(step);
    read(span, step);
    if (step <= 0) add();
    if (step == 0) finish();
    if (step >= 0) write(span);
  }
}

}  // namespace fused_rope::cuda
