// Sharding rules of masked_softmax_dropout.
//
// The scores decide everything, in backward too. Batch, heads and queries each stay sharded if they
// come with ids, which tell a shard where it lies. Keys never do. The mask follows where it does
// not broadcast, and its gradient is partial over the mesh axes that shard the scores where it
// does.
#pragma once

#include <string>

#include "spmd_rules/mapping.h"

namespace fused_rope::spmd {

SpmdInfo SoftmaxRule(const Arguments& inputs, const std::vector<paddle::any>& attributes);
SpmdInfo SoftmaxGradRule(const Arguments& inputs, bool of_mask);

// Makes the rules of `name`, with its reverse, and of `name`_grad known to get_phi_spmd_rule. They
// take the op's inputs, then for the reverse its outputs, and no attributes.
void RegisterSoftmaxRules(const std::string& name, bool of_mask);

}  // namespace fused_rope::spmd
