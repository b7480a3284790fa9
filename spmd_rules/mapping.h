// Which mesh axes shard which dimensions.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "paddle/phi/core/distributed/auto_parallel/inferspmd_utils.h"

namespace fused_rope::spmd {

using phi::distributed::ArgDistAttr;
using phi::distributed::DistMetaTensor;
using phi::distributed::TensorDistAttr;

struct MeshAxis {
  int64_t index;
  int64_t split_factor;
};

// The axes that shard one dimension, outermost first. Empty if it is replicated.
using Sharding = std::vector<MeshAxis>;

Sharding ShardingOf(const DistMetaTensor& tensor, int dim);

bool ShareAnAxis(const Sharding& a, const Sharding& b);

// Whether every shard would get the same number of whole pieces.
bool DividesEvenly(const Sharding& sharding, const DistMetaTensor& on_mesh, int64_t pieces);

// On the mesh of `lead`: sharded as `dims` says, replicated elsewhere, and never partial.
TensorDistAttr MakeDistAttr(const DistMetaTensor& lead, const DistMetaTensor& tensor,
                            const std::map<int, Sharding>& dims);

// The gradient of an input that shards share: placed like it, and partial over the other mesh axes
// that shard `lead`.
TensorDistAttr SummedOverShards(const ArgDistAttr& input, const ArgDistAttr& lead);

}  // namespace fused_rope::spmd
