// Sharding rules of the rotation.
//
// Batch, sequence and heads may be sharded; head_dim is replicated. q decides batch and sequence
// for everything. Each operand keeps its own head sharding, since heads never mix.
#pragma once

#include <string>
#include <vector>

#include "spmd_rules/mapping.h"

namespace fused_rope::spmd {

SpmdInfo RotateRule(const Arguments& inputs, const std::vector<paddle::any>& attributes);

// Like RotateRule, except that saved ids and tables which are sharded already take precedence over
// the gradient. A replicated gradient is then sliced, instead of they being gathered.
SpmdInfo RotateGradRule(const Arguments& inputs, const std::vector<paddle::any>& attributes);

// Makes the rules of `op`, with its reverse, and of `op`_grad known to get_phi_spmd_rule. They take
// the op's inputs, then for the reverse its outputs, then the layout.
void RegisterRotateRules(const std::string& op, int operands);

}  // namespace fused_rope::spmd
