// Sharding rules of rms_norm_rope and split_qkv.
//
// x decides everything, in backward too. What is normalised is never sharded: x's last dimension
// may be only where it is split into whole groups of heads. Weights are replicated, and their
// gradients are partial over every mesh axis that shards x.
#pragma once

#include "custom_ops/norm_rotate/signature.h"
#include "spmd_rules/mapping.h"

namespace fused_rope::spmd {

SpmdInfo NormRule(const NormOp& op, const Arguments& inputs, const Attributes& attributes);
SpmdInfo NormGradRule(const NormOp& op, const Arguments& inputs, const Attributes& attributes);

// Makes the rules of `name`, with its reverse, and of `name`_grad known to get_phi_spmd_rule. They
// take the op's inputs, then for the reverse its outputs, then its attributes up to offset.
void RegisterNormRules(const NormOp& op, const std::string& name, int weights);

}  // namespace fused_rope::spmd
