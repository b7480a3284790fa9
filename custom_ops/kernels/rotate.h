// out = x * cos + turn(x) * sin on a window of each head, where turn(a, b) = (-b, a).
#pragma once

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/types.h"

namespace fused_rope {

constexpr int kMaxOperands = 3;
constexpr int kMaxHeadExtent = 1 << 22;  // Of heads and of head_dim, so that indices fit 32 bits.

// One of q, k and v. Unless the rotation is in place, `in` and `out` do not overlap.
struct Operand {
  const void* in;
  void* out;
  Strides in_strides;
  Strides out_strides;
  int heads;
};

struct RotateParams {
  DType dtype;
  int64_t batch;
  int64_t seq;
  int head_dim;
  Operand operands[kMaxOperands];  // Unused ones have no heads.

  Angles angles;
  Pairing pairing;
  int rotary_start;
  int rotary_dim;

  // With half pairing and tables of cos and sin: x has each pair's elements side by side, as in
  // adjacent pairing. In the transpose, the result has. Never in place.
  bool from_adjacent;
  bool transposed;  // Apply the transpose, g * cos - turn(g * sin), which is the gradient.
  bool in_place;    // `in` is `out`, so nothing outside the window needs copying.

  int64_t Heads() const { return operands[0].heads + operands[1].heads + operands[2].heads; }
  int64_t TokenBytes(int64_t element_bytes) const { return Heads() * head_dim * element_bytes; }

  // Kernels walk the tokens in the order in which the first operand stores them.
  bool SeqIsOutermost() const {
    return batch > 1 && (seq == 1 || operands[0].in_strides.seq > operands[0].in_strides.batch);
  }
  bool HeadsAreOutermost() const {
    return seq > 1 && operands[0].in_strides.head > operands[0].in_strides.seq;
  }
};

// Both need at least one element to rotate.
namespace cpu {
// Every position must have its row in the tables.
void Rotate(const RotateParams& params);
}  // namespace cpu

namespace cuda {
// One launch, on the current device. A position outside the tables turns its token's window to NaN.
void Rotate(const RotateParams& params, CUstream_st* stream);
}  // namespace cuda

}  // namespace fused_rope
