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

template <typename Layout, bool kTransposed, bool kFromAdjacent, typename T, int kHeads,
          typename Coefficients>
__device__ void RotateSlots(Slot<T, Layout::kWidth> (&slots)[kHeads],
                            const Coefficients& coefficients) {
  RealFor<T> results[kHeads][2 * Layout::kWidth];
#pragma unroll
  for (int i = 0; i < Layout::kWidth; ++i) {
    const auto pair = coefficients[i];
    const int2 in = PairInX < Layout, kFromAdjacent && !kTransposed > (i);
    const int2 out = PairInX < Layout, kFromAdjacent && kTransposed > (i);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      pair.template Rotate<kTransposed>(slots[h][in.x], slots[h][in.y], results[h][out.x],
                                        results[h][out.y]);
    }
  }
#pragma unroll
  for (int h = 0; h < kHeads; ++h) slots[h] = Slot<T, Layout::kWidth>::Rounded(results[h]);
}

// Likewise for one slot that is already in float32, and stays so.
template <typename Layout, bool kTransposed, bool kFromAdjacent, typename Coefficients>
__device__ void RotateValues(float (&values)[2 * Layout::kWidth],
                             const Coefficients& coefficients) {
  float results[2 * Layout::kWidth];
#pragma unroll
  for (int i = 0; i < Layout::kWidth; ++i) {
    const int2 in = PairInX < Layout, kFromAdjacent && !kTransposed > (i);
    const int2 out = PairInX < Layout, kFromAdjacent && kTransposed > (i);
    coefficients[i].template Rotate<kTransposed>(values[in.x], values[in.y], results[out.x],
                                                 results[out.y]);
  }
  memcpy(values, results, sizeof(values));
}

template <typename T, int kWidth>
bool OperandsAreAligned(const RotateParams& params) {
  return std::all_of(std::begin(params.operands), std::end(params.operands), [](const Operand& x) {
    return x.heads == 0 ||
           (IsAligned<T, kWidth>(x.in, x.in_strides) && IsAligned<T, kWidth>(x.out, x.out_strides));
  });
}

}  // namespace fused_rope::cuda
