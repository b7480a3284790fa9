// out = dropout(softmax(scores * scale + mask)) along the keys of [batch, heads, queries, keys].
//
// With P for the softmax, and u for the output's gradient after the same dropout:
//   the logits' gradient = P * (u - sum(P * u))
// That times the scale is the gradient of the scores. Summed over the rows that share a row of the
// mask, it is the gradient of the mask.
#pragma once

#include "custom_ops/kernels/dropout.h"
#include "custom_ops/kernels/types.h"

namespace fused_rope {

constexpr int64_t kMaxRows = INT32_MAX;
constexpr int64_t kMaxKeys = 1 << 30;

// Along the three dimensions before the keys.
struct RowIndex {
  uint32_t batch;
  uint32_t head;
  uint32_t query;

  FUSED_ROPE_INLINE uint32_t Product() const { return batch * head * query; }
  FUSED_ROPE_INLINE RowIndex operator+(RowIndex other) const {
    return {batch + other.batch, head + other.head, query + other.query};
  }
};

// Of a row in a contiguous tensor.
FUSED_ROPE_INLINE uint32_t RowNumber(RowIndex row, RowIndex extents) {
  return (row.batch * extents.head + row.head) * extents.query + row.query;
}

enum class MaskKind : int {
  kNone,
  kBoolean,   // True keeps.
  kAdditive,  // With the type of the scores.
  kWide,      // Additive and float32, beside 16-bit scores.
};

// Contiguous. Each extent is that of the scores, or 1.
struct Mask {
  MaskKind kind;
  const void* data;
  RowIndex extents;
  uint32_t keys;

  FUSED_ROPE_INLINE int64_t OffsetOf(RowIndex row) const {
    const RowIndex own{extents.batch > 1 ? row.batch : 0, extents.head > 1 ? row.head : 0,
                       extents.query > 1 ? row.query : 0};
    return int64_t{RowNumber(own, extents)} * keys;
  }
};

// The tensors are contiguous.
struct SoftmaxParams {
  DType dtype;  // Not float64.
  RowIndex extents;
  uint32_t keys;
  const void* scores;
  Mask mask;
  float scale;
  bool causal;
  Dropout dropout;

  // For a shard: the RowPlace of each index. Null along a dimension that is whole.
  const int64_t* batch_ids;
  const int64_t* head_ids;
  const int64_t* later_queries;

  void* out;             // In backward, the gradient of the scores.
  uint64_t seed;         // Forward's.
  uint64_t* saved_seed;  // Forward copies its seed here, unless this is null. Backward reads it.
  const void* gradient;  // Backward only: of the output.
  void* mask_gradient;   // Backward only, or null. The mask must have all the keys.

  FUSED_ROPE_INLINE RowPlace PlaceOf(RowIndex row) const {
    return {batch_ids ? static_cast<uint32_t>(batch_ids[row.batch]) : row.batch,
            head_ids ? static_cast<uint32_t>(head_ids[row.head]) : row.head,
            later_queries ? static_cast<uint32_t>(later_queries[row.query])
                          : extents.query - 1 - row.query};
  }

  FUSED_ROPE_INLINE uint32_t VisibleKeys(RowPlace row) const {
    return !causal ? keys : row.later_queries < keys ? keys - row.later_queries : 0;
  }

  // How many rows share a row of the mask, along each dimension.
  RowIndex Sharing() const {
    return {extents.batch / mask.extents.batch, extents.head / mask.extents.head,
            extents.query / mask.extents.query};
  }
};

// All need at least one element. The mask's gradient is added up in float32, in an order that is
// the same from run to run.
namespace cpu {
void Softmax(const SoftmaxParams& params);
void SoftmaxBackward(const SoftmaxParams& params, const Scratch& scratch);
}  // namespace cpu

namespace cuda {
void Softmax(const SoftmaxParams& params, CUstream_st* stream);  // One launch.
void SoftmaxBackward(const SoftmaxParams& params, const Scratch& scratch, CUstream_st* stream);
}  // namespace cuda

}  // namespace fused_rope
