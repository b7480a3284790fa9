// The rotation of slots, for every kernel that does one.
#pragma once

#include <algorithm>

#include "custom_ops/kernels/cuda/tiling.cuh"
#include "custom_ops/kernels/rotate.h"

namespace fused_rope::cuda {

// Whether an instance can be asked for RotateParams::from_adjacent. The others spare the test.
template <typename Layout, typename Coefficients>
constexpr bool kMayReorder = Layout::kPairing == Pairing::kHalf && Coefficients::kReadsTables;

// Which elements of a slot of x make its i-th pair.
template <typename Layout, bool kFromAdjacent>
__device__ constexpr int2 PairInX(int i) {
  return kFromAdjacent ? int2{2 * i, 2 * i + 1} : int2{Layout::A(i), Layout::B(i)};
}

// Rotates the same slot of several heads.
template <typename Layout, bool kTransposed, bool kFromAdjacent, typename Real, int kHeads,
          typename Coefficients>
__device__ void RotateValues(Real (&values)[kHeads][2 * Layout::kWidth],
                             const Coefficients& coefficients) {
  Real results[kHeads][2 * Layout::kWidth];
#pragma unroll
  for (int i = 0; i < Layout::kWidth; ++i) {
    const auto pair = coefficients[i];
    const int2 in = PairInX<Layout, (kFromAdjacent && !kTransposed)>(i);
    const int2 out = PairInX<Layout, (kFromAdjacent && kTransposed)>(i);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      pair.template Rotate<kTransposed>(values[h][in.x], values[h][in.y], results[h][out.x],
                                        results[h][out.y]);
    }
  }
  memcpy(values, results, sizeof(values));
}

// Likewise in the data's type.
template <typename Layout, bool kTransposed, bool kFromAdjacent, typename T, int kHeads,
          typename Coefficients>
__device__ void RotateSlots(Slot<T, Layout::kWidth> (&slots)[kHeads],
                            const Coefficients& coefficients) {
  RealFor<T> values[kHeads][2 * Layout::kWidth];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) slots[h].Widen(values[h]);
  RotateValues<Layout, kTransposed, kFromAdjacent>(values, coefficients);
#pragma unroll
  for (int h = 0; h < kHeads; ++h) slots[h] = Slot<T, Layout::kWidth>::Rounded(values[h]);
}

template <typename T, int kWidth>
bool OperandsAreAligned(const RotateParams& params) {
  return std::all_of(std::begin(params.operands), std::end(params.operands), [](const Operand& x) {
    return x.heads == 0 ||
           (IsAligned<T, kWidth>(x.in, x.in_strides) && IsAligned<T, kWidth>(x.out, x.out_strides));
  });
}

// WithWidestSlots, for a kernel that touches no data but the operands.
template <typename T, int kLeastBytes, typename Body>
void WithOperandSlots(const RotateParams& params, Body&& body) {
  const auto fits = [&](auto width) {
    return OperandsAreAligned<T, decltype(width)::value>(params);
  };
  WithWidestSlots<T, kLeastBytes>(params, fits, body);
}

}  // namespace fused_rope::cuda
