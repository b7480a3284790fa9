// The sharding rules of every op, which follow from its Alignment.
//
// The first input with a label decides how that label is sharded, and all other tensors follow.
// Partial inputs are reduced. A gradient is placed like its variable, and is partial over the mesh
// axes that shard the first input and not that variable.
#pragma once

#include "custom_ops/core/stored_op.h"
#include "paddle/phi/api/ext/spmd_infer.h"
#include "spmd_rules/mapping.h"

namespace fused_rope::spmd {

using phi::distributed::InferSpmdContext;
using phi::distributed::SpmdInfo;

// The rule that Paddle applies when the op runs. `order` is 0 for the op, and 1 or 2 for its
// gradients.
SpmdInfo Rule(const Schema& schema, int order,
              const std::vector<paddle::CustomSpmdInferTensorArg>& arguments,
              const StoredAttributes& attributes);

// The rules that get_phi_spmd_rule gives. They take the op's inputs, then for the reverse its
// outputs, then any number of its leading attributes. Python cannot pass 64-bit numbers, so ops
// declare those after all that bear on sharding. Unlike Rule, these raise.
SpmdInfo RuleByName(const Schema& schema, int order, const InferSpmdContext& context);
SpmdInfo ReverseRuleByName(const Schema& schema, const InferSpmdContext& context);

}  // namespace fused_rope::spmd
