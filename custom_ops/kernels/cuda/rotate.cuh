// The rotation of slots, for every kernel that does one.
#pragma once

#include "custom_ops/kernels/cuda/coefficients.cuh"

namespace fused_rope::cuda {

// Whether an instance can be asked for Work::from_adjacent. The others spare the test.
template <typename Layout, typename Coefficients>
constexpr bool kMayReorder = Layout::kPairing == Pairing::kHalf && Coefficients::kReadsTables;

// Takes a slot's pairs from side by side to one element in each vector, or back. `slot` is a Slot,
// or the array of its values.
template <typename Layout, bool kBack, typename AnySlot>
__device__ void Reorder(AnySlot& slot) {
  constexpr int kWidth = Layout::kWidth;
  AccessType<sizeof(slot) / (2 * kWidth)> from[2 * kWidth], to[2 * kWidth];
  memcpy(from, &slot, sizeof(slot));
#pragma unroll
  for (int i = 0; i < 2 * kWidth; ++i) {
    const int apart = i / 2 + i % 2 * kWidth;
    to[kBack ? i : apart] = from[kBack ? apart : i];
  }
  memcpy(&slot, to, sizeof(slot));
}

// Calls `rotate` on a slot of several heads, as Work::from_adjacent asks if `reorders`.
template <typename Layout, bool kTransposed, typename Heads, typename Rotate>
__device__ void WithReordering(Heads& heads, bool reorders, const Rotate& rotate) {
  if (kTransposed) rotate();
  if (reorders) {
#pragma unroll
    for (auto& slot : heads) Reorder<Layout, kTransposed>(slot);
  }
  if (!kTransposed) rotate();
}

// Rotates the same slot of several heads.
template <typename Layout, bool kTransposed, typename Real, int kHeads, typename Coefficients>
__device__ void RotateValues(Real (&values)[kHeads][2 * Layout::kWidth],
                             const Coefficients& coefficients, bool reorders) {
  WithReordering<Layout, kTransposed>(values, reorders, [&] {
#pragma unroll
    for (int i = 0; i < Layout::kWidth; ++i) {
      const auto pair = coefficients[i];
#pragma unroll
      for (auto& head : values) {
        Real &a = head[Layout::A(i)], &b = head[Layout::B(i)];
        pair.template Rotate<kTransposed>(a, b, a, b);
      }
    }
  });
}

// Likewise in the data's type.
template <typename Layout, bool kTransposed, typename T, int kHeads, typename Coefficients>
__device__ void RotateSlots(Slot<T, Layout::kWidth> (&slots)[kHeads],
                            const Coefficients& coefficients, bool reorders) {
  WithReordering<Layout, kTransposed>(slots, reorders, [&] {
    RealFor<T> values[kHeads][2 * Layout::kWidth];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) slots[h].Widen(values[h]);
    RotateValues<Layout, kTransposed>(values, coefficients, false);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) slots[h] = Slot<T, Layout::kWidth>::Rounded(values[h]);
  });
}

}  // namespace fused_rope::cuda
