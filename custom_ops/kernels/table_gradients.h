// The backward of a rotation whose tables want gradients too: one pass over x and the outputs'
// gradients, which adds up each entry's terms over all the heads and tokens that share it.
#pragma once

#include "custom_ops/kernels/rotate.h"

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

struct TableGradientParams {
  // Transposed, from the outputs' gradients to those of x. It has at most two
  // operands, and tables with a row for each position.
  RotateParams rotation;
  const void* x[kMaxOperands];
  Strides x_strides[kMaxOperands];

  // They have the tables' type and these strides. Tokens share a row where its stride is 0.
  void* cos_gradient;
  void* sin_gradient;
  int64_t batch_stride;
  int64_t row_stride;

  // The extents along which rows differ, and those along which tokens share one.
  FUSED_ROPE_INLINE Token Rows() const {
    return {static_cast<uint32_t>(batch_stride ? rotation.batch : 1),
            static_cast<uint32_t>(row_stride ? rotation.seq : 1)};
  }
  FUSED_ROPE_INLINE Token Sharers() const {
    return {static_cast<uint32_t>(batch_stride ? 1 : rotation.batch),
            static_cast<uint32_t>(row_stride ? 1 : rotation.seq)};
  }

  // Calls write(address, value) for each of the pair's entries.
  template <typename Entry, typename Real, typename Write>
  FUSED_ROPE_INLINE void Store(Token row, uint32_t pair, const PairSums<Real>& sums,
                               Write write) const {
    const auto store = [&](uint32_t column, Real cos, Real sin) {
      const int64_t at = row.batch * batch_stride + row.seq * row_stride + column;
      write(static_cast<Entry*>(cos_gradient) + at, cos);
      write(static_cast<Entry*>(sin_gradient) + at, rotation.angles.negates_sin ? -sin : sin);
    };
    if (rotation.angles.per_pair) {
      return store(pair, sums.cos_a + sums.cos_b, sums.sin_a + sums.sin_b);
    }
    const bool is_half = rotation.pairing == Pairing::kHalf;
    store(is_half ? pair : 2 * pair, sums.cos_a, sums.sin_a);
    store(is_half ? pair + rotation.rotary_dim / 2 : 2 * pair + 1, sums.cos_b, sums.sin_b);
  }
};

// Both need at least one element. The sums are in float32 or wider, in an order that is the same
// from run to run.
namespace cpu {
void TableGradients(const TableGradientParams& params);
}  // namespace cpu

namespace cuda {
void TableGradients(const TableGradientParams& params, const Scratch& scratch, CUstream_st* stream);
}  // namespace cuda

}  // namespace fused_rope
