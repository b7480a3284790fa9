#include "spmd_rules/norm_rotate.h"

#include "custom_ops/op_boundary.h"

namespace fused_rope::spmd {
namespace {

// They have shapes and no placements yet.
Tensors OutputsOf(const NormOp& op, const DistMetaTensor& x, const Attributes& attributes) {
  Tensors outputs;
  for (const Shape& shape : op.output_shapes({x.dims()}, attributes)) {
    outputs.emplace_back(shape.dims, x.dist_attr());
  }
  return outputs;
}

bool SharesEvenly(const Sharding& sharding, const DistMetaTensor& x, int64_t pieces) {
  int64_t shards = 1;
  for (const MeshAxis axis : sharding) {
    if (axis.split_factor != 1) return false;
    shards *= x.dist_attr().process_mesh().dim_size(axis.index);
  }
  return pieces % shards == 0;
}

// Follows `output` if there is one, and else x.
SpmdInfo Infer(const NormOp& op, const Tensors& inputs, const Attributes& attributes,
               const DistMetaTensor* output = nullptr) {
  const Shapes shapes = ShapesOf(inputs);
  op.check(shapes, attributes);
  const Alignment alignment = op.align(shapes, attributes);
  const DistMetaTensor& x = inputs[0];

  std::map<int, Sharding> of_x;
  for (const auto [own, in_x] : alignment.outputs) {
    const Sharding wanted = output ? ShardingOf(*output, own) : ShardingOf(x, in_x);
    const bool is_last = in_x == x.dims().size() - 1;
    of_x[in_x] = is_last && !SharesEvenly(wanted, x, alignment.pieces) ? Sharding{} : wanted;
  }
  const auto following = [&](const DistMetaTensor& tensor, const Alignment::Dims& dims) {
    std::map<int, Sharding> shardings;
    for (const auto [own, in_x] : dims) shardings[own] = of_x[in_x];
    return MakeDistAttr(x, tensor, shardings);
  };

  SpmdInfo info{{MakeDistAttr(x, x, of_x)}, {}};
  const size_t weights = op.WeightsAmong(inputs.size());
  for (size_t i = 1; i < inputs.size(); ++i) {
    info.first.push_back(i <= weights ? following(inputs[i], {})
                                      : following(inputs[i], alignment.constants[i - 1 - weights]));
  }
  for (const auto& out : OutputsOf(op, x, attributes))
    info.second.push_back(following(out, alignment.outputs));
  return info;
}

SpmdInfo InferGrad(const NormOp& op, Tensors inputs, const Attributes& attributes) {
  inputs.resize(inputs.size() - op.outputs.size());
  const SpmdInfo forward = Infer(op, inputs, attributes);
  SpmdInfo info{forward.first, {forward.first[0]}};
  info.first.insert(info.first.end(), forward.second.begin(), forward.second.end());
  for (size_t i = 1; i <= op.WeightsAmong(inputs.size()); ++i) {
    info.second.push_back(SummedOverShards(forward.first[i], forward.first[0]));
  }
  return info;
}

// Python cannot pass a rule 64-bit numbers. They come last, and never bear on sharding.
Attributes AttributesOf(const NormOp& op, const InferSpmdContext& context) {
  Attributes attributes;
  for (const std::string& declared : op.attributes) {
    const std::vector<std::string> name_and_type = paddle::ParseAttrStr(declared);
    const std::string& type = name_and_type[1];
    if (type == "int64_t") {
      attributes.push_back(name_and_type[0] == "offset" ? 0 : BitCast<int64_t>(1.0));
      continue;
    }
    const phi::Attribute& value = context.AttrAt(attributes.size());
    attributes.push_back(type == "std::string" ? paddle::any(paddle::get<std::string>(value))
                         : type == "float"     ? paddle::any(paddle::get<float>(value))
                                               : paddle::any(paddle::get<int>(value)));
  }
  return attributes;
}

enum class Rule { kForward, kReverse, kGrad };

template <const NormOp& (*kOp)(), int kWeights, Rule kRule>
SpmdInfo InferByName(const InferSpmdContext& context) {
  const NormOp& op = kOp();
  const size_t count = 1 + kWeights + op.constants.size();
  const Tensors inputs = TensorsOf(context, count + (kRule == Rule::kGrad ? op.outputs.size() : 0));
  return WithPaddleErrors([&] {
    const Attributes attributes = AttributesOf(op, context);
    if (kRule == Rule::kGrad) return InferGrad(op, inputs, attributes);
    return Infer(op, inputs, attributes,
                 kRule == Rule::kReverse ? &context.InputAt(count) : nullptr);
  });
}

template <const NormOp& (*kOp)(), int kWeights>
void RegisterOne(const std::string& name) {
  RegisterByName(name, InferByName<kOp, kWeights, Rule::kForward>,
                 InferByName<kOp, kWeights, Rule::kReverse>,
                 InferByName<kOp, kWeights, Rule::kGrad>);
}

}  // namespace

SpmdInfo NormRule(const NormOp& op, const Arguments& arguments, const Attributes& attributes) {
  const Tensors inputs = TensorsOf(arguments);
  try {
    return Infer(op, inputs, attributes);
  } catch (const ValueError&) {
    return Replicated(inputs, OutputsOf(op, inputs[0], attributes));
  }
}

SpmdInfo NormGradRule(const NormOp& op, const Arguments& arguments, const Attributes& attributes) {
  const Tensors inputs = TensorsOf(arguments);
  try {
    return InferGrad(op, inputs, attributes);
  } catch (const ValueError&) {
    return Replicated(inputs,
                      {inputs.begin(), inputs.end() - op.outputs.size() - op.constants.size()});
  }
}

void RegisterNormRules(const NormOp& op, const std::string& name, int weights) {
  constexpr std::array kOfRmsNormRope = {RegisterOne<RmsNormRope, 0>, RegisterOne<RmsNormRope, 1>};
  constexpr std::array kOfSplitQkv = {RegisterOne<SplitQkv, 0>, RegisterOne<SplitQkv, 1>,
                                      RegisterOne<SplitQkv, 2>};
  (&op == &SplitQkv() ? kOfSplitQkv.at(weights) : kOfRmsNormRope.at(weights))(name);
}

}  // namespace fused_rope::spmd
