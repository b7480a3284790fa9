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
  // Brings a slot to L2, and unlike a load takes no registers meanwhile.
  __device__ static void Prefetch(const T* from, uint2 at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at.x));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at.y));
  }
  __device__ void Write(T* to, uint2 at, int64_t element_stride) const {
    const int64_t step = kWidth == 1 ? element_stride : 1;
    Store(to + at.x * step, first);
    Store(to + at.y * step, second);
  }

  __device__ static Slot Rounded(const RealFor<T> (&values)[2 * kWidth]) {
    return {Vector<T, kWidth>::Rounded(values), Vector<T, kWidth>::Rounded(values + kWidth)};
  }
};

template <int kSlotWidth, Pairing kSlotPairing>
struct SlotLayout {
  static constexpr int kWidth = kSlotWidth;
  static constexpr Pairing kPairing = kSlotPairing;
  static constexpr bool kPairsShareVector = kPairing == Pairing::kAdjacent && kWidth > 1;

  // Where the slot's vectors start, in a window of `pairs` pairs.
  __device__ static uint2 Columns(uint32_t slot, uint32_t pairs) {
    if (kPairing == Pairing::kAdjacent && kWidth == 1) return {2 * slot, 2 * slot + 1};
    return {slot * kWidth, slot * kWidth + pairs};
  }

  // Which of the window's pairs is the slot's i-th.
  __device__ static uint32_t Pair(uint32_t slot, uint32_t i, uint32_t pairs) {
    if constexpr (kPairsShareVector) {
      constexpr int kPerVector = kWidth / 2;
      return slot * kPerVector + (i < kPerVector ? i : i - kPerVector + pairs / 2);
    } else {
      return slot * kWidth + i;
    }
  }

  // Which of the slot's elements make its i-th pair.
  __device__ static constexpr int A(int i) { return kPairsShareVector ? 2 * i : i; }
  __device__ static constexpr int B(int i) { return kPairsShareVector ? 2 * i + 1 : i + kWidth; }
};

}  // namespace fused_rope::cuda
