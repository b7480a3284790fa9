#include "spmd_rules/mapping.h"

#include <algorithm>
#include <set>

namespace fused_rope::spmd {

Sharding ShardingOf(const DistMetaTensor& tensor, int dim) {
  const TensorDistAttr& attr = tensor.dist_attr();
  Sharding sharding;
  // dims_mapping() would silently drop all but one of the axes.
  for (const int64_t axis : attr.multi_dims_mapping().at(dim)) {
    if (axis >= 0) sharding.push_back({axis, attr.get_split_factor(axis)});
  }
  return sharding;
}

bool ShareAnAxis(const Sharding& a, const Sharding& b) {
  const auto same = [](MeshAxis x, MeshAxis y) { return x.index == y.index; };
  return std::find_first_of(a.begin(), a.end(), b.begin(), b.end(), same) != a.end();
}

bool DividesEvenly(const Sharding& sharding, const DistMetaTensor& on_mesh, int64_t pieces) {
  int64_t shards = 1;
  for (const MeshAxis axis : sharding) {
    if (axis.split_factor != 1) return false;
    shards *= on_mesh.dist_attr().process_mesh().dim_size(axis.index);
  }
  return pieces % shards == 0;
}

TensorDistAttr MakeDistAttr(const DistMetaTensor& lead, const DistMetaTensor& tensor,
                            const std::map<int, Sharding>& dims) {
  if (!tensor.initialized()) return {};
  TensorDistAttr attr(common::vectorize(tensor.dims()));
  attr.set_process_mesh(lead.dist_attr().process_mesh());
  std::vector<std::vector<int64_t>> mapping(tensor.dims().size());
  for (const auto& [dim, sharding] : dims) {
    for (const MeshAxis axis : sharding) {
      mapping.at(dim).push_back(axis.index);
      attr.set_split_factor(axis.index, axis.split_factor);
    }
  }
  attr.set_dims_mapping(mapping);
  return attr;
}

TensorDistAttr SummedOverShards(const ArgDistAttr& input, const ArgDistAttr& lead) {
  TensorDistAttr gradient = paddle::get<TensorDistAttr>(input);
  std::set<int64_t> axes;
  for (const auto& of_dim : paddle::get<TensorDistAttr>(lead).multi_dims_mapping()) {
    axes.insert(of_dim.begin(), of_dim.end());
  }
  for (const auto& of_dim : gradient.multi_dims_mapping()) {
    for (const int64_t axis : of_dim) axes.erase(axis);
  }
  gradient.set_partial_status(std::vector(axes.begin(), axes.end()));
  return gradient;
}

}  // namespace fused_rope::spmd
