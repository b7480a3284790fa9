#include "spmd_rules/rotate.h"

#include "custom_ops/op_boundary.h"
#include "custom_ops/rotate/signature.h"
#include "spmd_rules/mapping.h"

namespace fused_rope::spmd {
namespace {

enum class Pass { kForward, kBackward };

// The dimensions of an angle input that run along the batch and the sequence, or -1.
struct TokenDims {
  int batch = -1;
  int seq = -1;
};

// A kernel sees its shard but not where that lies, so sharding the sequence takes an input with an
// entry per token: the ids or, failing those, tables with exactly one row for each.
TokenDims TokenDimsOf(const RotationShapes& shapes, const Rotation& rotation, int input) {
  TokenDims dims;
  if (!shapes.angles[input] || input == kFrequencies) return dims;
  const Shape& shape = *shapes.angles[input];
  if (input == kPositionIds) {
    if (shape.rank() >= 2 && shape[-2] != 1) dims.batch = shape.rank() - 2;
    dims.seq = shape.rank() - 1;
    return dims;
  }
  if (shape.rank() == 4 && shape[0] != 1) dims.batch = 0;
  const int64_t rows = shape[RowDim(shape)], seq = shapes.operands[0][rotation.layout.seq];
  if (!shapes.angles[kPositionIds] && IsKnown(rows) && rows == seq) dims.seq = RowDim(shape);
  return dims;
}

RotationShapes CheckedShapes(const Tensors& inputs, const Rotation& rotation) {
  RotationShapes shapes(ShapesOf(inputs));
  shapes.Check(rotation);
  return shapes;
}

SpmdInfo Infer(const Tensors& inputs, const Rotation& rotation, Pass pass) {
  const RotationShapes shapes = CheckedShapes(inputs, rotation);
  const size_t operands = shapes.operands.size();
  const Layout& layout = rotation.layout;
  const DistMetaTensor& q = inputs[0];

  AxisPool pool;
  Sharding batch, seq;
  const auto follow = [&](const DistMetaTensor& tensor, TokenDims dims) {
    if (seq.empty() && dims.seq >= 0) seq = pool.Take(ShardingOf(tensor, dims.seq));
    if (batch.empty() && dims.batch >= 0 && layout.batch >= 0) {
      batch = pool.Take(ShardingOf(tensor, dims.batch));
    }
  };
  bool shards_know_their_place = false;
  for (int i = 0; i < kAngleInputs; ++i) {
    const TokenDims dims = TokenDimsOf(shapes, rotation, i);
    shards_know_their_place |= dims.seq >= 0;
    if (pass == Pass::kBackward) follow(inputs[operands + i], dims);
  }
  follow(q, {layout.batch, shards_know_their_place ? layout.seq : -1});

  const auto attr = [&](const DistMetaTensor& tensor, TokenDims dims,
                        std::map<int, Sharding> others) {
    if (dims.batch >= 0) others[dims.batch] = batch;
    if (dims.seq >= 0) others[dims.seq] = seq;
    return MakeDistAttr(q, tensor, others);
  };
  SpmdInfo info;
  for (size_t i = 0; i < operands; ++i) {
    const Sharding heads = AxisPool(pool).Take(ShardingOf(inputs[i], layout.heads));
    info.second.push_back(attr(inputs[i], {layout.batch, layout.seq}, {{layout.heads, heads}}));
  }
  info.first = info.second;
  for (int i = 0; i < kAngleInputs; ++i) {
    info.first.push_back(attr(inputs[operands + i], TokenDimsOf(shapes, rotation, i), {}));
  }
  return info;
}

SpmdInfo InferForOp(const Arguments& arguments, const std::vector<paddle::any>& attributes,
                    Pass pass) {
  const Tensors inputs = TensorsOf(arguments);
  try {
    return Infer(inputs, Rotation::Parse(attributes), pass);
  } catch (const ValueError&) {
    return Replicated(inputs, {inputs.begin(), inputs.end() - kAngleInputs});
  }
}

// The reverse rule is the forward rule with each output standing in for its operand.
template <int kOperands, Pass kPass, bool kReverse = false>
SpmdInfo InferByName(const InferSpmdContext& context) {
  Tensors inputs;
  for (int i = 0; i < kOperands + kAngleInputs; ++i) {
    inputs.push_back(context.InputAt(kReverse && i < kOperands ? kOperands + kAngleInputs + i : i));
  }
  const auto one = BitCast<int64_t>(1.0);
  return WithPaddleErrors([&] {
    const auto& layout = paddle::get<std::string>(context.AttrAt(0));
    return Infer(inputs, Rotation::Parse(layout, "half", 0, 0, 0, one, one, false), kPass);
  });
}

template <int kOperands>
void RegisterOne(const std::string& op) {
  RegisterByName(op, InferByName<kOperands, Pass::kForward>,
                 InferByName<kOperands, Pass::kForward, true>,
                 InferByName<kOperands, Pass::kBackward>);
}

}  // namespace

SpmdInfo RotateRule(const Arguments& inputs, const std::vector<paddle::any>& attributes) {
  return InferForOp(inputs, attributes, Pass::kForward);
}

SpmdInfo RotateGradRule(const Arguments& inputs, const std::vector<paddle::any>& attributes) {
  return InferForOp(inputs, attributes, Pass::kBackward);
}

void RegisterRotateRules(const std::string& op, int operands) {
  constexpr std::array kByArity = {RegisterOne<1>, RegisterOne<2>, RegisterOne<3>};
  kByArity.at(operands - 1)(op);
}

}  // namespace fused_rope::spmd
