// A slot is two vectors of a head, which together make whole pairs. One thread holds both.
//
// The vectors lie half a window apart in both pairings, so neighbouring threads always touch
// neighbouring memory, and the pairing only decides which registers are combined.
#pragma once

#include "custom_ops/kernels/plan/launch.h"

namespace fused_rope::plan {

// Where a slot's vectors start, in elements.
struct Starts {
  uint32_t first, second;
};

template <int kSlotWidth, Pairing kSlotPairing>
struct SlotLayout {
  static constexpr int kWidth = kSlotWidth;
  static constexpr Pairing kPairing = kSlotPairing;
  static constexpr bool kPairsShareVector = kPairing == Pairing::kAdjacent && kWidth > 1;

  // In a window of `pairs` pairs. Vectors that hold whole pairs may be odd in number, and the last
  // slot then has the same one twice.
  FUSED_ROPE_INLINE static Starts Columns(uint32_t slot, uint32_t pairs) {
    if (kPairing == Pairing::kAdjacent && kWidth == 1) return {2 * slot, 2 * slot + 1};
    const uint32_t first = slot * kWidth;
    if (!kPairsShareVector) return {first, first + pairs};
    const uint32_t second = first + CeilDiv<uint32_t>(pairs, kWidth) * kWidth;
    return {first, second < 2 * pairs ? second : first};
  }

  // Which of the window's pairs is the slot's i-th.
  FUSED_ROPE_INLINE static uint32_t Pair(uint32_t slot, uint32_t i, uint32_t pairs) {
    if constexpr (kPairsShareVector) {
      constexpr int kPerVector = kWidth / 2;
      const Starts columns = Columns(slot, pairs);
      return (i < kPerVector ? columns.first : columns.second) / 2 + i % kPerVector;
    } else {
      return slot * kWidth + i;
    }
  }

  // Which of the slot's elements make its i-th pair.
  FUSED_ROPE_INLINE static constexpr int A(int i) { return kPairsShareVector ? 2 * i : i; }
  FUSED_ROPE_INLINE static constexpr int B(int i) {
    return kPairsShareVector ? 2 * i + 1 : i + kWidth;
  }
};

// A head's slots: first those of the rotary window, then those of what lies outside it.
struct SlotMap {
  uint32_t start;    // Of the window.
  uint32_t pairs;    // In the window.
  uint32_t outside;  // Elements.
  uint32_t rotated;  // Slots.
  uint32_t count;

  static SlotMap Of(uint32_t start, uint32_t rotary_dim, uint32_t outside, uint32_t width) {
    const uint32_t rotated = CeilDiv(rotary_dim, 2 * width);
    return {start, rotary_dim / 2, outside, rotated, rotated + CeilDiv(outside, 2 * width)};
  }

  // In the head. If an odd number of vectors lie outside the window, the last slot holds the same
  // one twice.
  template <typename Layout>
  FUSED_ROPE_INLINE Starts Elements(uint32_t slot) const {
    if (slot < rotated) {
      const Starts columns = Layout::Columns(slot, pairs);
      return {start + columns.first, start + columns.second};
    }
    const uint32_t first = (slot - rotated) * Layout::kWidth;
    const uint32_t apart = (count - rotated) * Layout::kWidth;
    const uint32_t second = first + apart < outside ? first + apart : first;
    return {first < start ? first : first + 2 * pairs,
            second < start ? second : second + 2 * pairs};
  }

  // Likewise for a slot of half pairing, in a head that has those same pairs side by side.
  template <typename Layout>
  FUSED_ROPE_INLINE Starts AdjacentElements(uint32_t slot) const {
    const uint32_t first = start + 2 * slot * Layout::kWidth;
    return slot < rotated ? Starts{first, first + Layout::kWidth} : Elements<Layout>(slot);
  }
};

// Where threads share cos and sin, a *cell* of shared memory has those of one thread's pairs: four
// numbers each. It has room for an odd number of pairs, which avoids bank conflicts.
FUSED_ROPE_INLINE constexpr int CellPairs(int pairs) { return pairs | 1; }

// Whether each head of each of the work's tensors, and each weight, is whole aligned vectors.
bool DataFits(const Work& work, int width);

// With the widest slots that are listed and suit the data, the window and the tables. Where a
// kernel has variants, the caller chooses one.
Instance WidestInstance(Kernel kernel, const Work& work);

}  // namespace fused_rope::plan
