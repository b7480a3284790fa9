#include "custom_ops/softmax/signature.h"

#include <cmath>

#include "custom_ops/errors.h"
#include "custom_ops/kernels/softmax.h"

namespace fused_rope {

SoftmaxOptions SoftmaxOptions::Parse(int64_t p_bits, float scale, bool causal, bool is_test) {
  const auto p = BitCast<double>(p_bits);
  Require(p >= 0 && p <= 1, "p must be from 0 to 1, got ", p);
  Require(std::isfinite(scale), "scale must be finite in float32, got ", scale);
  return {is_test ? 0 : p, scale, causal};
}

int MaskDimAlong(const Shape& mask, int dim) {
  const int own = mask.rank() == 4 || dim == 0 ? dim : dim == kRowDims ? 1 : -1;
  return own >= 0 && mask[own] != 1 ? own : -1;
}

void CheckSoftmaxShapes(const Shapes& inputs) {
  Require(inputs.at(kScores).has_value(), "scores must be a tensor that holds data, got none");
  const Shape& scores = *inputs[kScores];
  Require(scores.rank() == 4, "scores must be [batch, heads, queries, keys], got shape ", scores);
  double rows = 1;
  for (int dim = 0; dim < kRowDims; ++dim) rows *= std::abs(scores[dim]);
  Require(rows <= kMaxRows && scores[-1] <= kMaxKeys, "scores must have at most ", kMaxRows,
          " rows of ", kMaxKeys, " keys, got shape ", scores);

  if (const auto& mask = inputs.at(kMask)) {
    bool broadcasts = mask->rank() == 2 || mask->rank() == 4;
    for (int dim = 0; broadcasts && dim < scores.rank(); ++dim) {
      const int own = MaskDimAlong(*mask, dim);
      broadcasts = own < 0 || MayEqual((*mask)[own], scores[dim]);
    }
    Require(broadcasts, "mask must be [batch, keys], or have four dimensions that broadcast ",
            "against scores, ", scores, ", got shape ", *mask);
  }
  for (int dim = 0; dim < kRowDims; ++dim) {
    const auto& ids = inputs.at(kBatchIds + dim);
    if (!ids) continue;
    Require(ids->rank() == 1 && MayEqual((*ids)[0], scores[dim]),
            kSoftmaxInputNames[kBatchIds + dim], " must have shape [", scores[dim], "], got ",
            *ids);
  }
}

}  // namespace fused_rope
