// A slot is what one thread holds of a head: two vectors, which make kWidth whole pairs.
//
// The vectors lie half a window apart in both pairings, so neighbouring threads always touch
// neighbouring memory and the pairing only decides which registers are combined.
#pragma once

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/cuda/vector.cuh"

namespace fused_rope::cuda {

template <typename T, int kWidth>
struct Slot {
  Vector<T, kWidth> first, second;

  __device__ RealFor<T> operator[](int i) const {
    return i < kWidth ? first[i] : second[i - kWidth];
  }

  // `at` holds the index of each vector's first element. Only single elements may be strided.
  __device__ static Slot Read(const T* from, uint2 at, int64_t element_stride) {
    const int64_t step = kWidth == 1 ? element_stride : 1;
    return {Load<kWidth>(from + at.x * step), Load<kWidth>(from + at.y * step)};
  }
  __device__ void Write(T* to, uint2 at, int64_t element_stride) const {
    const int64_t step = kWidth == 1 ? element_stride : 1;
    Store(to + at.x * step, first);
    Store(to + at.y * step, second);
  }

  __device__ void Widen(RealFor<T> (&values)[2 * kWidth]) const {
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) values[i] = (*this)[i];
  }
  __device__ static Slot Rounded(const RealFor<T> (&values)[2 * kWidth]) {
    return {Vector<T, kWidth>::Rounded(values), Vector<T, kWidth>::Rounded(values + kWidth)};
  }
};

template <typename AnySlot>
constexpr bool kIsWidest = sizeof(AnySlot) == 2 * kMaxAccessBytes;

// A row with few heads skips the rest, so many at a time.
constexpr int kHeadsPerStep = 2;

// Calls `body` with the index and the two vectors' addresses of a slot in each of the first `heads`
// of kHeads evenly spaced heads. Stepping both addresses is the cheapest way to them.
template <int kHeads, int kWidth, typename T, typename Strides, typename Body>
__device__ void ForEachHead(T* row, uint2 at, const Strides& strides, int heads, const Body& body) {
  const int64_t step = kWidth == 1 ? strides.element : 1;
  T *first = row + at.x * step, *second = row + at.y * step;
#pragma unroll
  for (int h = 0; h < kHeads; ++h, first += strides.head, second += strides.head) {
    if (h > 0 && h % kHeadsPerStep == 0 && h >= heads) break;
    first = Settled(first);
    second = Settled(second);
    if (h < heads) body(h, first, second);
  }
}

template <int kSlotWidth, Pairing kSlotPairing>
struct SlotLayout {
  static constexpr int kWidth = kSlotWidth;
  static constexpr Pairing kPairing = kSlotPairing;
  static constexpr bool kPairsShareVector = kPairing == Pairing::kAdjacent && kWidth > 1;

  // Where the slot's vectors start, in a window of `pairs` pairs. Vectors that hold whole pairs may
  // be odd in number, and the last slot then has the same one twice.
  __device__ static uint2 Columns(uint32_t slot, uint32_t pairs) {
    if (kPairing == Pairing::kAdjacent && kWidth == 1) return {2 * slot, 2 * slot + 1};
    const uint32_t first = slot * kWidth;
    if (!kPairsShareVector) return {first, first + pairs};
    const uint32_t second = first + CeilDiv<uint32_t>(pairs, kWidth) * kWidth;
    return {first, second < 2 * pairs ? second : first};
  }

  // Which of the window's pairs is the slot's i-th.
  __device__ static uint32_t Pair(uint32_t slot, uint32_t i, uint32_t pairs) {
    if constexpr (kPairsShareVector) {
      constexpr int kPerVector = kWidth / 2;
      const uint2 columns = Columns(slot, pairs);
      return (i < kPerVector ? columns.x : columns.y) / 2 + i % kPerVector;
    } else {
      return slot * kWidth + i;
    }
  }

  // Which of the slot's elements make its i-th pair.
  __device__ static constexpr int A(int i) { return kPairsShareVector ? 2 * i : i; }
  __device__ static constexpr int B(int i) { return kPairsShareVector ? 2 * i + 1 : i + kWidth; }
};

}  // namespace fused_rope::cuda
