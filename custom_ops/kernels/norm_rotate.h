// One pass over x: for each head, normalise by its root mean square, multiply by a weight, rotate,
// multiply by a scale, and store. Up to three parts of x do so in their own ways.
#pragma once

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/types.h"

namespace fused_rope {

constexpr int kMaxParts = 3;
constexpr int kWeightedParts = 2;  // Only the first two may have weights.

// In elements, which within a head are contiguous. Heads may lie in groups with gaps between.
struct GroupedStrides {
  int64_t batch;
  int64_t seq;
  int64_t group;
  int64_t head;

  FUSED_ROPE_INLINE int64_t OfToken(Token token) const {
    return token.batch * batch + token.seq * seq;
  }
  FUSED_ROPE_INLINE int64_t OfHead(uint32_t index, uint32_t heads_per_group) const {
    if (index < heads_per_group) return index * head;
    return index / heads_per_group * group + index % heads_per_group * head;
  }
};

struct Part {
  int heads;
  int heads_per_group;
  int64_t x_start;  // Where its first head lies in x, and in x's gradient.
  GroupedStrides x_strides;
  void* y;  // The output. In backward that output's gradient.
  GroupedStrides y_strides;

  bool normalises;
  bool rotates;
  const void* weight;  // Null for none.
  void* weight_gradient;
  bool weight_is_wide;  // It is float32, not the data's type.
};

struct NormRotateParams {
  DType dtype;      // Not float64.
  bool float8_out;  // E4M3, rounded to nearest and saturating.
  int64_t batch;
  int64_t seq;
  int head_dim;
  const void* x;
  void* x_gradient;
  Part parts[kMaxParts];  // Unused ones have no heads.
  float eps;
  float scale;

  Angles angles;
  Pairing pairing;
  int rotary_start;
  int rotary_dim;

  bool SeqIsOutermost() const { return parts[0].x_strides.seq > parts[0].x_strides.batch; }
  bool HasWeights() const { return parts[0].weight || parts[1].weight; }
};

// All need at least one element. Backward recomputes the norm. It adds up each weight's gradient in
// float32, in an order that is the same from run to run.
namespace cpu {
void NormRotate(const NormRotateParams& params);
void NormRotateBackward(const NormRotateParams& params, const Scratch& scratch);
}  // namespace cpu

namespace cuda {
void NormRotate(const NormRotateParams& params, CUstream_st* stream);
void NormRotateBackward(const NormRotateParams& params, const Scratch& scratch,
                        CUstream_st* stream);
}  // namespace cuda

}  // namespace fused_rope
