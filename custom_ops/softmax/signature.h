// What masked_softmax_dropout takes, and which shapes agree.
//
// Saved programs hold these names and their order: never change or remove one.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "custom_ops/shape.h"

namespace fused_rope {

enum SoftmaxInput {
  kScores,  // [batch, heads, queries, keys].
  kMask,    // Optional, as the rest are. [1 or batch, keys], or four dimensions that broadcast.
  // For a shard: an int64 vector along each of the first three dimensions, as in RowPlace.
  kBatchIds,
  kHeadIds,
  kLaterQueries,
  kSoftmaxInputs,
  // What the gradient takes after those.
  kSavedSeed = kSoftmaxInputs,
  kOutGradient,
};
constexpr std::array<const char*, kSoftmaxInputs> kSoftmaxInputNames = {
    "scores", "mask", "batch_ids", "head_ids", "later_queries"};
constexpr int kRowDims = 3;

// They differ only in that the second gives its mask a gradient. It cannot be one op, because an
// absent gradient breaks backward in static programs.
constexpr char kMaskedSoftmax[] = "fused_masked_softmax_dropout";
constexpr char kBiasedSoftmax[] = "fused_biased_softmax_dropout";

inline const std::vector<std::string> kSoftmaxAttributes = {
    "p_bits: int64_t",  // A float64, whose distance from 1 a float would round.
    "scale: float",    "causal: bool",
    "is_test: bool",  // By this name, Paddle turns dropout off in programs made for inference.
    "site: int64_t",  // Unread. It keeps a static program from merging calls with equal inputs.
};

struct SoftmaxOptions {
  double p;  // Zero unless it is training.
  float scale;
  bool causal;

  static SoftmaxOptions Parse(int64_t p_bits, float scale, bool causal, bool is_test);
};

// Raises ValueError unless they agree.
void CheckSoftmaxShapes(const Shapes& inputs);

// Which of the mask's dimensions runs along this one of the scores, or -1 if it broadcasts.
int MaskDimAlong(const Shape& mask, int dim);

}  // namespace fused_rope
