// Each packed token's position within its own sequence.
#pragma once

#include "custom_ops/kernels/types.h"

namespace fused_rope {

struct PackedPositionsParams {
  const void* bounds;  // Where each sequence starts, and then where the last one ends.
  bool bounds_are_64_bit;
  int64_t sequences;
  int64_t* positions;
  int64_t tokens;

  FUSED_ROPE_INLINE int64_t Bound(int64_t i) const {
    return bounds_are_64_bit ? static_cast<const int64_t*>(bounds)[i]
                             : static_cast<const int32_t*>(bounds)[i];
  }

  // Zero for padding. It reads within `bounds` whatever they hold.
  FUSED_ROPE_INLINE int64_t PositionOf(int64_t token) const {
    if (token < Bound(0) || token >= Bound(sequences)) return 0;
    int64_t low = 0, high = sequences;  // Bound(low) <= token < Bound(high)
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (Bound(middle) <= token ? low : high) = middle;
    }
    return token - Bound(low);
  }
};

namespace cpu {
inline void PackedPositions(const PackedPositionsParams& params) {
  for (int64_t i = 0; i < params.tokens; ++i) params.positions[i] = params.PositionOf(i);
}
}  // namespace cpu

namespace cuda {
// Needs from 1 to kMaxTokens tokens.
void PackedPositions(const PackedPositionsParams& params, CUstream_st* stream);
}  // namespace cuda

}  // namespace fused_rope
