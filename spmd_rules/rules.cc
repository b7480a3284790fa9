#include "spmd_rules/rules.h"

#include <algorithm>

#include "custom_ops/compat/paddle_errors.h"
#include "custom_ops/compat/rules_by_name.h"

namespace fused_rope::spmd {
namespace {

using Metas = std::vector<DistMetaTensor>;
using Labels = Alignment::Labels;

// The sharding of each of an op's labels.
class Decisions {
 public:
  explicit Decisions(const Alignment& alignment) : alignment_(alignment) {}

  // Undecided labels take this tensor's sharding. With `may_replicate`, a dimension that is not
  // sharded decides its label too.
  void Follow(const DistMetaTensor& tensor, const Labels& labels, bool may_replicate = true) {
    for (const auto& [dim, label] : labels) {
      const Sharding wanted = ShardingOf(tensor, dim);
      if (decided_.count(label) || (wanted.empty() && !may_replicate)) continue;
      const auto pieces = alignment_.pieces.find(label);
      const bool divides =
          pieces == alignment_.pieces.end() || DividesEvenly(wanted, tensor, pieces->second);
      // A label takes all of the wanted mesh axes or none, as only some would move data too.
      decided_[label] = divides && !Clashes(label, wanted) ? wanted : Sharding{};
    }
  }

  TensorDistAttr Place(const DistMetaTensor& lead, const DistMetaTensor& tensor,
                       const Labels& labels) const {
    std::map<int, Sharding> dims;
    for (const auto& [dim, label] : labels) dims[dim] = decided_.at(label);
    return MakeDistAttr(lead, tensor, dims);
  }

 private:
  // A mesh axis can shard only one dimension of a tensor.
  bool Clashes(int label, const Sharding& wanted) const {
    const auto is_label = [&](auto entry) { return entry.second == label; };
    const auto has_axis = [&](auto entry) {
      return decided_.count(entry.second) && ShareAnAxis(decided_.at(entry.second), wanted);
    };
    return std::any_of(alignment_.inputs.begin(), alignment_.inputs.end(), [&](const Labels& x) {
      return std::any_of(x.begin(), x.end(), is_label) && std::any_of(x.begin(), x.end(), has_axis);
    });
  }

  const Alignment& alignment_;
  std::map<int, Sharding> decided_;
};

enum class Lead {
  kInputs,
  // For a linear op's gradient: saved constants that are sharded already take precedence. A
  // replicated gradient is then sliced, where they would otherwise be gathered.
  kShardedConstants,
  kOutputs,  // The reverse rule. The outputs come after the inputs.
};

Inputs InputsOf(const Op& op, const Metas& tensors) {
  Inputs inputs;
  for (const std::string& name : op.names()) {
    const DistMetaTensor& x = tensors.at(inputs.size());
    const bool is_given = x.initialized() && !IsPlaceholder(x.dims());
    inputs.push_back({name.c_str(), is_given, is_given ? Shape{x.dims()} : Shape{}, {}});
  }
  return inputs;
}

SpmdInfo Infer(const Op& op, const Metas& tensors, Lead lead) {
  const Inputs inputs = InputsOf(op, tensors);
  CheckShapes(op, inputs);
  const Alignment alignment = op.Align(inputs);
  const Shapes outputs = op.OutputShapes(inputs);

  Decisions decisions(alignment);
  for (size_t i = 0; lead == Lead::kOutputs && i < op.schema().outputs.size(); ++i) {
    decisions.Follow(tensors.at(inputs.size() + i), alignment.outputs[i]);
  }
  for (size_t i = op.schema().variables.size();
       lead == Lead::kShardedConstants && i < inputs.size(); ++i) {
    decisions.Follow(tensors[i], alignment.inputs[i], /*may_replicate=*/false);
  }
  for (size_t i = 0; i < inputs.size(); ++i) decisions.Follow(tensors[i], alignment.inputs[i]);

  const DistMetaTensor& first = tensors[0];
  SpmdInfo info;
  for (size_t i = 0; i < inputs.size(); ++i) {
    info.first.push_back(decisions.Place(first, tensors[i], alignment.inputs[i]));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const DistMetaTensor output(outputs[i].dims, first.dist_attr());
    info.second.push_back(decisions.Place(first, output, alignment.outputs[i]));
  }
  for (const size_t i : alignment.output_sums) {
    info.second[i] = SummedOverShards(info.second[i], info.first[0]);
  }
  return info;
}

SpmdInfo InferOfOrder(const Op& op, int order, const Metas& tensors) {
  const Schema& schema = op.schema();
  if (order == 0) return Infer(op, tensors, Lead::kInputs);
  if (schema.Has(kLinear)) {
    return Infer(order == 1 ? *op.Transposed() : op, tensors, Lead::kShardedConstants);
  }
  // The gradient op takes the inputs, the outputs for backward, and the other outputs' gradients.
  auto [of_inputs, of_outputs] = Infer(op, tensors, Lead::kInputs);
  std::rotate(of_outputs.begin(), of_outputs.begin() + schema.outputs.size(), of_outputs.end());
  SpmdInfo info{Joined(of_inputs, of_outputs), {}};
  std::map<size_t, size_t> sums = op.Align(InputsOf(op, tensors)).gradient_sums;
  for (size_t i = 0; i < schema.variables.size(); ++i) {
    info.second.push_back(SummedOverShards(of_inputs[i], of_inputs[sums[i]]));
  }
  return info;
}

// For bad arguments: nothing is sharded, and the outputs have the shapes that InferOrGuess gives.
SpmdInfo Replicated(const Schema& schema, int order, const Metas& tensors) {
  const bool is_of_variables = order == 1 && !schema.Has(kLinear);
  SpmdInfo info;
  for (const auto& x : tensors) info.first.push_back(MakeDistAttr(tensors[0], x, {}));
  for (size_t i = 0; i < (is_of_variables ? schema.variables.size() : schema.OutputCount()); ++i) {
    info.second.push_back(info.first[is_of_variables ? i : 0]);
  }
  return info;
}

Metas MetasOf(const InferSpmdContext& context, size_t count) {
  Metas tensors;
  for (size_t i = 0; i < count; ++i) tensors.push_back(context.InputAt(i));
  return tensors;
}

// The attributes after those that the caller passed keep their defaults.
std::unique_ptr<Op> OpOf(const Schema& schema, const InferSpmdContext& context) {
  return Op::Make(schema, [&](const Attributes& attributes) {
    const size_t count = AttributeCount(context);
    Require(count <= attributes.size(), schema.name, " has ", attributes.size(),
            " attributes, got ", count);
    for (size_t i = 0; i < count; ++i) {
      attributes[i].Visit([&](auto& member) {
        member = paddle::get<std::decay_t<decltype(member)>>(context.AttrAt(i));
      });
    }
  });
}

}  // namespace

SpmdInfo Rule(const Schema& schema, int order,
              const std::vector<paddle::CustomSpmdInferTensorArg>& arguments,
              const StoredAttributes& attributes) {
  Metas tensors;
  for (const auto& argument : arguments) tensors.push_back(paddle::get<DistMetaTensor>(argument));
  try {
    return InferOfOrder(*ParseOp(schema, attributes), order, tensors);
  } catch (const ValueError&) {
    // Paddle aborts on an exception while it builds a program. So bad arguments go on whole to the
    // kernel, which makes the same checks and raises.
    return Replicated(schema, order, tensors);
  }
}

SpmdInfo RuleByName(const Schema& schema, int order, const InferSpmdContext& context) {
  const size_t gradients = order == 0 || schema.Has(kLinear) ? 0 : schema.OutputCount();
  return WithPaddleErrors([&] {
    return InferOfOrder(*OpOf(schema, context), order,
                        MetasOf(context, schema.InputCount() + gradients));
  });
}

SpmdInfo ReverseRuleByName(const Schema& schema, const InferSpmdContext& context) {
  const size_t count = schema.InputCount() + schema.outputs.size();
  return WithPaddleErrors(
      [&] { return Infer(*OpOf(schema, context), MetasOf(context, count), Lead::kOutputs); });
}

}  // namespace fused_rope::spmd
