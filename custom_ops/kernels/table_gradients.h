// What the CPU and CUDA kernels of TableGradients share. With g for y's gradient, an entry's
// gradient is a sum over all the heads and tokens that read it: of g * x for cos, and of
// g * turn(x) for sin.
#pragma once

#include "custom_ops/kernels/work.h"

namespace fused_rope {

// One pair's terms, by the elements of the output.
template <typename Real>
struct alignas(16) PairSums {
  Real cos_a, sin_a, cos_b, sin_b;

  FUSED_ROPE_INLINE void Add(Real x_a, Real x_b, Real gradient_a, Real gradient_b) {
    cos_a += gradient_a * x_a;
    sin_a -= gradient_a * x_b;
    cos_b += gradient_b * x_b;
    sin_b += gradient_b * x_a;
  }
  FUSED_ROPE_INLINE void Add(const PairSums& other) {
    cos_a += other.cos_a;
    sin_a += other.sin_a;
    cos_b += other.cos_b;
    sin_b += other.sin_b;
  }
};

// How many rows the tables have along the batch and the sequence.
FUSED_ROPE_INLINE Token TableRows(const Work& work) {
  const Strides& strides = work.cos_gradient.strides;
  return {static_cast<uint32_t>(strides.batch ? work.batch : 1),
          static_cast<uint32_t>(strides.seq ? work.seq : 1)};
}

// How many tokens share each row, along the batch and the sequence.
FUSED_ROPE_INLINE Token RowSharers(const Work& work) {
  const Strides& strides = work.cos_gradient.strides;
  return {static_cast<uint32_t>(strides.batch ? 1 : work.batch),
          static_cast<uint32_t>(strides.seq ? 1 : work.seq)};
}

// Calls write(offset, of_cos, of_sin) for each of the pair's entries in the tables' gradients,
// which lie alike.
template <typename Real, typename Write>
FUSED_ROPE_INLINE void ForEachTableEntry(const Work& work, Token row, uint32_t pair,
                                         const PairSums<Real>& sums, const Write& write) {
  const auto store = [&](uint32_t column, Real cos, Real sin) {
    write(work.cos_gradient.strides.OfToken(row) + column, cos,
          work.angles.negates_sin ? -sin : sin);
  };
  if (work.angles.per_pair) return store(pair, sums.cos_a + sums.cos_b, sums.sin_a + sums.sin_b);
  const bool is_half = work.pairing == Pairing::kHalf;
  store(is_half ? pair : 2 * pair, sums.cos_a, sums.sin_a);
  store(is_half ? pair + work.rotary_dim / 2 : 2 * pair + 1, sums.cos_b, sums.sin_b);
}

}  // namespace fused_rope
