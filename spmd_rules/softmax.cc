#include "spmd_rules/softmax.h"

#include "custom_ops/op_boundary.h"
#include "custom_ops/softmax/signature.h"

namespace fused_rope::spmd {
namespace {

// It has a shape and no placement yet.
DistMetaTensor SeedBeside(const DistMetaTensor& scores) { return {{1}, scores.dist_attr()}; }

// `lead` is the scores or, in reverse, the output.
SpmdInfo Infer(const Tensors& inputs, const DistMetaTensor& lead) {
  const Shapes shapes = ShapesOf(inputs);
  CheckSoftmaxShapes(shapes);
  const DistMetaTensor& scores = inputs[kScores];
  std::map<int, Sharding> of_input[kSoftmaxInputs];
  for (int dim = 0; dim < kRowDims; ++dim) {
    if (!shapes[kBatchIds + dim]) continue;
    of_input[kScores][dim] = of_input[kBatchIds + dim][0] = ShardingOf(lead, dim);
    const int in_mask = shapes[kMask] ? MaskDimAlong(*shapes[kMask], dim) : -1;
    if (in_mask >= 0) of_input[kMask][in_mask] = of_input[kScores][dim];
  }
  SpmdInfo info;
  for (int i = 0; i < kSoftmaxInputs; ++i) {
    info.first.push_back(MakeDistAttr(scores, inputs[i], of_input[i]));
  }
  info.second = {info.first[kScores], MakeDistAttr(scores, SeedBeside(scores), {})};
  return info;
}

SpmdInfo InferGrad(const Tensors& inputs, bool of_mask) {
  const auto [of_inputs, of_outputs] = Infer(inputs, inputs[kScores]);
  SpmdInfo info{of_inputs, {of_inputs[kScores]}};
  info.first.insert(info.first.end(), of_outputs.rbegin(), of_outputs.rend());
  if (of_mask) info.second.push_back(SummedOverShards(of_inputs[kMask], of_inputs[kScores]));
  return info;
}

SpmdInfo ForwardByName(const InferSpmdContext& context) {
  return WithPaddleErrors(
      [&] { return Infer(TensorsOf(context, kSoftmaxInputs), context.InputAt(kScores)); });
}

SpmdInfo ReverseByName(const InferSpmdContext& context) {
  return WithPaddleErrors(
      [&] { return Infer(TensorsOf(context, kSoftmaxInputs), context.InputAt(kSoftmaxInputs)); });
}

template <bool kOfMask>
SpmdInfo GradByName(const InferSpmdContext& context) {
  return WithPaddleErrors([&] { return InferGrad(TensorsOf(context, kOutGradient + 1), kOfMask); });
}

}  // namespace

SpmdInfo SoftmaxRule(const Arguments& arguments, const std::vector<paddle::any>&) {
  const Tensors inputs = TensorsOf(arguments);
  try {
    return Infer(inputs, inputs[kScores]);
  } catch (const ValueError&) {
    return Replicated(inputs, {inputs[kScores], SeedBeside(inputs[kScores])});
  }
}

SpmdInfo SoftmaxGradRule(const Arguments& arguments, bool of_mask) {
  const Tensors inputs = TensorsOf(arguments);
  try {
    return InferGrad(inputs, of_mask);
  } catch (const ValueError&) {
    return Replicated(inputs, {inputs.begin(), inputs.begin() + 1 + of_mask});
  }
}

void RegisterSoftmaxRules(const std::string& name, bool of_mask) {
  RegisterByName(name, ForwardByName, ReverseByName,
                 of_mask ? GradByName<true> : GradByName<false>);
}

}  // namespace fused_rope::spmd
