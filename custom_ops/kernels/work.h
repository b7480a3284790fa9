// The one description of what the rotating kernels do. For each token and each head of each part:
//
//   n = x / sqrt(mean(x * x) + eps) * (weight + weight_offset)    if the part has a norm
//   r = n * cos + turn(n) * sin, where turn(a, b) = (-b, a)       in the window, if it rotates
//   y = r * scale
#pragma once

#include <algorithm>

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/types.h"

namespace fused_rope {

constexpr int kMaxParts = 3;
constexpr int kWeightedParts = 2;          // Only the first two may have weights.
constexpr int kMaxHeadExtent = 1 << 22;    // Of heads and of head_dim, so that indices fit 32 bits.
constexpr int kMaxNormWidth = 32768;       // Of what is normalised together.
constexpr int kMaxSpanningHeadDim = 1024;  // For Norm::kAcrossHeads.

// A tensor, as [batch, seq, heads, width].
struct View {
  void* data;
  Strides strides;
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
  // For a paged y, whose batch is the block and whose sequence is the page.
  FUSED_ROPE_INLINE Token RowOf(uint32_t slot) const { return {slot / page, slot % page}; }
};

enum class Norm : int { kNone, kEachHead, kAcrossHeads };

// One of q, k and v. Unless the work is in place, x and y do not overlap.
struct Part {
  int heads = 0;            // None in an unused part.
  int heads_per_group = 1;  // Divides `heads`. See Strides::group.
  int width = 0;  // Of a head: head_dim, except in forward for a part that is only copied.
  bool rotates = true;
  float scale = 1;

  View x{};
  View y{};                  // In backward, its gradient.
  bool y_is_float8 = false;  // E4M3, rounded to nearest and saturating. Else the data's type.
  bool y_is_paged = false;   // Then a token whose slot is outside the cache is not stored.

  Norm norm = Norm::kNone;
  const void* weight = nullptr;  // Contiguous, with NormSize() elements. It may be left out.
  bool weight_is_wide = false;   // It is float32, not the data's type.

  // Backward only.
  View x_gradient{};
  void* weight_gradient = nullptr;

  // So many heads in one group, which rotate and have no norm.
  static Part Of(const View& x, const View& y, int heads, int width) {
    if (heads == 0 || width == 0) return {};
    return {heads, heads, width, true, 1, x, y};
  }

  // The elements that are normalised together.
  FUSED_ROPE_INLINE int NormSize() const {
    return norm == Norm::kAcrossHeads ? heads * width : width;
  }
};

struct Work {
  DType dtype;
  int64_t batch;
  int64_t seq;
  int head_dim;  // Of the parts that rotate.
  Part parts[kMaxParts];

  Angles angles;
  Pairing pairing;
  int rotary_start;
  int rotary_dim;
  // With half pairing and tables of cos and sin: x and the weights have each pair's elements side
  // by side, and y has them half a window apart. In backward, all parts must then rotate.
  bool from_adjacent;

  float eps;
  float weight_offset;
  Paging paging;

  // These are for plain rotations only.
  bool transposed;  // y = x * cos - turn(x * sin), the gradient. It swaps from_adjacent's orders.
  bool in_place;    // x is y, so nothing outside the window needs copying. Never from_adjacent.
  // For TableGradients: they have the tables' type and contiguous columns. Tokens share a row along
  // a stride of 0.
  View cos_gradient, sin_gradient;

  // Whether there is nothing to do but rotate. Only such work may be float64.
  bool IsPlainRotation() const {
    return std::all_of(std::begin(parts), std::end(parts), [](const Part& x) {
      return x.heads == 0 || (x.rotates && x.norm == Norm::kNone && x.scale == 1 &&
                              !x.y_is_float8 && !x.y_is_paged && x.heads_per_group == x.heads);
    });
  }

  int64_t Heads() const { return parts[0].heads + parts[1].heads + parts[2].heads; }
  bool SpansHeads() const {
    return parts[0].norm == Norm::kAcrossHeads || parts[1].norm == Norm::kAcrossHeads;
  }
  bool HasWeights() const { return parts[0].weight || parts[1].weight; }

  // Kernels walk the tokens in the order in which the first part's x stores them.
  bool SeqIsOutermost() const {
    return batch > 1 && (seq == 1 || parts[0].x.strides.seq > parts[0].x.strides.batch);
  }
  bool HeadsAreOutermost() const {
    return seq > 1 && parts[0].x.strides.head > parts[0].x.strides.seq;
  }
};

// All need at least one element. Sums are float32 or wider, in an order that is the same from run
// to run. On the CPU, every position must have its row in the tables.
namespace cpu {
// From x to y: the first for plain rotations, and the second for any other work.
void Rotate(const Work& work);
void NormRotate(const Work& work);

// From x and y's gradient to those of x and the weights. It computes the norm again.
void NormRotateBackward(const Work& work, const Scratch& scratch);

// From x and y's gradient to those of x and the tables, for a plain rotation of one or two parts
// that is not `transposed`, by tables with a row for each token.
void TableGradients(const Work& work);

// The gradient of a head that was rotated and then copied to many: y's one head is the transposed
// rotation of the sum of x's heads. One part, tables of cos and sin, and the whole head as window.
void SumHeads(const Work& work);
}  // namespace cpu

// Likewise, on the current device. A position outside the tables turns its token's window to NaN.
namespace cuda {
void Rotate(const Work& work, CUstream_st* stream);
void NormRotate(const Work& work, const Scratch& scratch, CUstream_st* stream);
void NormRotateBackward(const Work& work, const Scratch& scratch, CUstream_st* stream);
void TableGradients(const Work& work, const Scratch& scratch, CUstream_st* stream);
void SumHeads(const Work& work, CUstream_st* stream);
}  // namespace cuda

}  // namespace fused_rope
