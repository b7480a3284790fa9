// The first half of the norm's plan: how one instance's blocks hold the heads of a few tokens.
#pragma once

#include "custom_ops/kernels/plan/norm.h"

namespace fused_rope::plan {

inline bool IsFast(const Card& card) {
  return card.bytes_per_second > tuning::norm::kFastBytesPerSecond * card.multiprocessors;
}

// Sets the plan's instance, block, shared memory, sections and rows. Returns how many such blocks a
// multiprocessor holds: none if they do not fit, or would need pieces where none are allowed.
uint32_t LayOutBlocks(const Instance& instance, const Card& card, bool allows_pieces,
                      NormPlan& plan);

// On average, as a block may hold several tokens or a part of one.
double BlocksPerToken(const NormTiling& tiling);

}  // namespace fused_rope::plan
