// Which mesh axes shard which dimensions.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "custom_ops/shape.h"
#include "paddle/phi/api/ext/spmd_infer.h"
#include "paddle/phi/core/distributed/auto_parallel/inferspmd_utils.h"

namespace fused_rope::spmd {

using phi::distributed::ArgDistAttr;
using phi::distributed::DistMetaTensor;
using phi::distributed::InferSpmdContext;
using phi::distributed::SpmdInfo;
using phi::distributed::TensorDistAttr;
using Arguments = std::vector<paddle::CustomSpmdInferTensorArg>;
using Tensors = std::vector<DistMetaTensor>;

Tensors TensorsOf(const Arguments& arguments);
Tensors TensorsOf(const InferSpmdContext& context, size_t count);
Shapes ShapesOf(const Tensors& tensors);

struct MeshAxis {
  int64_t index;
  int64_t split_factor;
};

// The axes that shard one dimension, outermost first. Empty if it is replicated.
using Sharding = std::vector<MeshAxis>;

Sharding ShardingOf(const DistMetaTensor& tensor, int dim);

// Hands each mesh axis to one dimension at most.
class AxisPool {
 public:
  // `wanted`, or replication if one of its axes is taken: part of a sharding is another sharding.
  Sharding Take(const Sharding& wanted);

 private:
  std::set<int64_t> taken_;
};

// On the mesh of `lead`: sharded as `dims` says, replicated elsewhere, and never partial.
TensorDistAttr MakeDistAttr(const DistMetaTensor& lead, const DistMetaTensor& tensor,
                            const std::map<int, Sharding>& dims);

// The gradient of an input that shards share: placed like it, and partial over the other mesh axes
// that shard `lead`.
TensorDistAttr SummedOverShards(const ArgDistAttr& input, const ArgDistAttr& lead);

// Makes the rules of `op`, with its reverse, and of `op`_grad known to get_phi_spmd_rule.
using RuleByName = SpmdInfo (*)(const InferSpmdContext&);
void RegisterByName(const std::string& op, RuleByName forward, RuleByName reverse, RuleByName grad);

// For bad arguments. A rule must not throw, since Paddle would abort if it is building a static
// program, so they go on whole to the kernel, which makes the same checks and raises.
SpmdInfo Replicated(const Tensors& inputs, const Tensors& outputs);

}  // namespace fused_rope::spmd
