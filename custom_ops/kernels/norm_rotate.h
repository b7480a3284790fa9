// One pass over up to three parts, each with an input and a destination of its own. For each head:
// normalise by the root mean square, multiply by a weight, rotate, multiply by a scale, and store.
#pragma once

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/types.h"

namespace fused_rope {

constexpr int kMaxParts = 3;
constexpr int kWeightedParts = 2;          // Only the first two may have weights.
constexpr int kMaxSpanningHeadDim = 1024;  // For Norm::kAcrossHeads.

// In elements. Heads may lie in groups with gaps between.
struct GroupedStrides {
  int64_t batch;
  int64_t seq;
  int64_t group;
  int64_t head;
  int64_t element = 1;

  static GroupedStrides Of(const Strides& x) { return {x.batch, x.seq, 0, x.head, x.element}; }

  FUSED_ROPE_INLINE int64_t OfToken(Token token) const {
    return token.batch * batch + token.seq * seq;
  }
  int64_t OfHead(uint32_t index, uint32_t heads_per_group) const {
    if (index < heads_per_group) return index * head;
    return index / heads_per_group * group + index % heads_per_group * head;
  }
};

// Where in a cache of [blocks, page] rows each token goes: slot = block * page + offset.
struct Paging {
  const void* slots;
  bool slots_are_64_bit;
  int64_t batch_stride;
  int64_t seq_stride;
  uint32_t page;
  uint32_t capacity;

  FUSED_ROPE_INLINE int64_t SlotOf(Token token) const {
    const int64_t i = token.batch * batch_stride + token.seq * seq_stride;
    return slots_are_64_bit ? static_cast<const int64_t*>(slots)[i]
                            : static_cast<const int32_t*>(slots)[i];
  }
  FUSED_ROPE_INLINE bool Holds(int64_t slot) const {
    return static_cast<uint64_t>(slot) < capacity;
  }
  // For a paged destination, whose batch is the block and whose sequence is the page.
  FUSED_ROPE_INLINE Token RowOf(uint32_t slot) const { return {slot / page, slot % page}; }
};

struct Destination {
  void* data;
  GroupedStrides strides;
  bool is_float8;  // E4M3, rounded to nearest and saturating. Else the data's type.
  bool is_paged;   // Then a token whose slot is outside the cache is not stored.
};

enum class Norm : int { kNone, kEachHead, kAcrossHeads };

struct Part {
  int heads;
  int heads_per_group;
  int width;  // Of a head. It may differ from head_dim in forward, if the part does not rotate.
  const void* x;
  GroupedStrides x_strides;
  Destination y;  // In backward, the output's gradient.
  float scale;
  bool rotates;
  Norm norm;
  const void* weight;   // Contiguous, with WeightSize() elements. Null for none.
  bool weight_is_wide;  // It is float32, not the data's type.

  // Backward only.
  void* x_gradient;
  GroupedStrides x_gradient_strides;
  void* weight_gradient;

  // The elements that are normalised together.
  FUSED_ROPE_INLINE int WeightSize() const {
    return norm == Norm::kAcrossHeads ? heads * width : width;
  }
};

struct NormRotateParams {
  DType dtype;  // Not float64.
  int64_t batch;
  int64_t seq;
  int head_dim;           // Of the parts that rotate.
  Part parts[kMaxParts];  // Unused ones have no heads.
  float eps;
  float weight_offset;  // Added to every weight, in float32.
  Paging paging;

  Angles angles;
  Pairing pairing;
  bool from_adjacent;  // As in RotateParams. Weights are in the order of x. In backward, all
                       // parts must then rotate.
  int rotary_start;
  int rotary_dim;

  bool SeqIsOutermost() const { return parts[0].x_strides.seq > parts[0].x_strides.batch; }
  bool HasLoneHead() const { return parts[0].heads + parts[1].heads == 1; }
  bool HasWeights() const { return parts[0].weight || parts[1].weight; }

  // The partial sums of both weights' gradients lie side by side.
  FUSED_ROPE_INLINE int PartialsStart(int part) const { return part * PartialsOf(0); }
  FUSED_ROPE_INLINE int PartialsSize() const { return PartialsOf(0) + PartialsOf(1); }
  FUSED_ROPE_INLINE int PartialsOf(int part) const {
    return parts[part].WeightSize() > head_dim ? parts[part].WeightSize() : head_dim;
  }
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
