#include "spmd_rules/mapping.h"

#include <algorithm>

namespace fused_rope::spmd {

Tensors TensorsOf(const Arguments& arguments) {
  Tensors tensors;
  for (const auto& argument : arguments) tensors.push_back(paddle::get<DistMetaTensor>(argument));
  return tensors;
}

Tensors TensorsOf(const InferSpmdContext& context, size_t count) {
  Tensors tensors;
  for (size_t i = 0; i < count; ++i) tensors.push_back(context.InputAt(i));
  return tensors;
}

Shapes ShapesOf(const Tensors& tensors) {
  Shapes shapes;
  for (const DistMetaTensor& tensor : tensors) {
    shapes.push_back(tensor.initialized() ? UnlessPlaceholder(tensor.dims()) : std::nullopt);
  }
  return shapes;
}

Sharding ShardingOf(const DistMetaTensor& tensor, int dim) {
  const TensorDistAttr& attr = tensor.dist_attr();
  Sharding sharding;
  // dims_mapping() would silently drop all but one of the axes.
  for (const int64_t axis : attr.multi_dims_mapping().at(dim)) {
    if (axis >= 0) sharding.push_back({axis, attr.get_split_factor(axis)});
  }
  return sharding;
}

Sharding AxisPool::Take(const Sharding& wanted) {
  const auto is_taken = [&](MeshAxis axis) { return taken_.count(axis.index) > 0; };
  if (std::any_of(wanted.begin(), wanted.end(), is_taken)) return {};
  for (const MeshAxis axis : wanted) taken_.insert(axis.index);
  return wanted;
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

void RegisterByName(const std::string& op, RuleByName forward, RuleByName reverse,
                    RuleByName grad) {
  using phi::distributed::SpmdRule;
  auto& rules = phi::distributed::SpmdRuleFactory::Instance();
  rules.InsertSpmdRule(op, SpmdRule(forward, reverse));
  rules.InsertSpmdRule(op + "_grad", SpmdRule(grad));
}

SpmdInfo Replicated(const Tensors& inputs, const Tensors& outputs) {
  SpmdInfo info;
  for (const auto& input : inputs) info.first.push_back(MakeDistAttr(inputs[0], input, {}));
  for (const auto& output : outputs) info.second.push_back(MakeDistAttr(inputs[0], output, {}));
  return info;
}

}  // namespace fused_rope::spmd
