// The keys of a row that one thread of the softmax holds: four vectors of 16 bytes of scores.
//
// Blocks are [threads of a row, rows]. Neighbouring threads hold neighbouring vectors. Rows are
// "ragged" unless all of them start and end with a vector. Then vectors still lie where memory has
// them, so the first starts before the row, and the last may end after it.
#pragma once

#include "custom_ops/kernels/cuda/reduce.cuh"
#include "custom_ops/kernels/cuda/vector.cuh"
#include "custom_ops/kernels/plan/softmax.h"

namespace fused_rope::cuda {

using tuning::softmax::kTileVectors;

template <int kVectorWidth, bool kRowsAreRagged>
class Tile {
 public:
  static constexpr int kWidth = kVectorWidth;
  static constexpr int kKeys = kTileVectors * kWidth;  // A word holds a bit for each.
  static constexpr bool kIsRagged = kRowsAreRagged;

  // As the elements lie in memory: converting them would wait for the loads.
  template <typename T>
  struct Raw {
    Vector<T, kWidth> vectors[kTileVectors];
    __device__ auto operator[](int i) const { return vectors[i / kWidth][i % kWidth]; }
  };

  // For a row that starts at element `start` of the output.
  __device__ Tile(uint32_t span, int64_t start)
      : span_start_(span * blockDim.x * kKeys), shift_(kIsRagged ? start & (kWidth - 1) : 0) {}

  // Whether vector v lies within the row's first `keys` keys, and a bit for each element that does.
  __device__ bool IsWithin(int v, int keys) const {
    return Step(v) + kWidth <= keys - First() && !(kIsRagged && v == 0 && First() < 0);
  }
  __device__ uint32_t BitsWithin(int v, int keys) const {
    const uint32_t before_end = (1u << min(max(keys - First() - Step(v), 0), kWidth)) - 1;
    return kIsRagged && v == 0 ? before_end & ~0u << max(-First(), 0) : before_end;
  }

  // The row starts at `start` of `size` elements. Vectors that start at `keys` or later are zeros,
  // and other elements outside the row are arbitrary.
  template <typename T>
  __device__ Raw<T> Read(const void* data, int64_t size, int64_t start, uint32_t keys) const {
    Raw<T> raw{};
    const T* const from = Settled(static_cast<const T*>(data) + start + First());
    const auto each = [&](const auto& load) {
#pragma unroll
      for (int v = 0; v < kTileVectors; ++v) {
        if (Starts(v, keys)) raw.vectors[v] = load(from + Step(v), v);
      }
    };
    if (kIsRagged && (start < 2 * kWidth || start + keys + 2 * kWidth > size)) {
      each([&](const T* at, int v) { return LoadSome<kWidth>(at, BitsWithin(v, keys)); });
    } else if (kIsRagged && !IsAligned(from)) {
      each([](const T* at, int) { return LoadUnaligned<kWidth>(at); });
    } else {
      each([](const T* at, int) { return Load<kWidth>(at); });
    }
    return raw;
  }

  // `value` takes the index of one of the thread's keys.
  template <typename T, typename Value>
  __device__ void Write(void* data, int64_t start, uint32_t keys, const Value& value) const {
    T* const to = Settled(static_cast<T*>(data) + start + First());
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = value(v * kWidth + i);
      const auto rounded = Vector<T, kWidth>::Rounded(values);
      if (kIsRagged ? IsAligned(to) && IsWithin(v, keys) : Starts(v, keys)) {
        Store(to + Step(v), rounded);
      } else if (kIsRagged && Starts(v, keys)) {
        StoreSome(to + Step(v), rounded, BitsWithin(v, keys));
      }
    }
  }

  // A bit for each of the thread's keys. Every thread of the block must call this.
  __device__ uint32_t Kept(const Dropout& dropout, uint64_t seed, RowPlace row) const {
    if (!dropout.active) return ~0u;
    constexpr int kDraws = kKeys / kKeysPerDraw;
    const uint32_t first_draw = span_start_ / kKeysPerDraw;
    uint32_t drawn = 0;
#pragma unroll
    for (int i = kDraws - 1; i >= 0; --i) {
      drawn = dropout.Kept(seed, row, first_draw + i * blockDim.x + threadIdx.x, drawn);
    }
    if constexpr (kWidth == kKeysPerDraw && !kIsRagged) return drawn;

    // A draw's keys lie in several threads. So the span's draws meet, a byte each, after the last
    // one of the span before. The byte after them is read, and none of its bits is used.
    __shared__ uint8_t of_rows[kMaxBlockThreads * kDraws + 2 * kMaxTeams];
    uint8_t* const draws = of_rows + threadIdx.y * (blockDim.x * kDraws + 2) + 1;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDraws; ++i) draws[i * blockDim.x + threadIdx.x] = drawn >> 8 * i;
    if (first_draw > 0 && First() < span_start_)
      draws[-1] = dropout.Kept(seed, row, first_draw - 1);
    __syncthreads();
    uint32_t kept = 0;
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
      const int key = First() - span_start_ + Step(v);
      const uint32_t bits = draws[key >> 3] | draws[(key >> 3) + 1] << 8;
      kept |= (bits >> (key & 7) & ((1 << kWidth) - 1)) << v * kWidth;
    }
    return kept;
  }

 private:
  template <typename T>
  __device__ static bool IsAligned(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Vector<T, kWidth>) == 0;
  }

  __device__ int First() const { return span_start_ + threadIdx.x * kWidth - shift_; }
  __device__ int Step(int v) const { return v * kWidth * blockDim.x; }  // Alike in all threads.
  __device__ bool Starts(int v, int keys) const { return Step(v) < keys - First(); }

  int span_start_, shift_;
};

// That of a listed instance.
template <typename Listed>
using TileOf = Tile<Listed::Layout::kWidth, Listed::kInstance.is_ragged>;

}  // namespace fused_rope::cuda
