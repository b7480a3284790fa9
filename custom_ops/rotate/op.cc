// Registers fused_rope_q, fused_rope_qk and fused_rope_qkv, and the first two with _inplace
// after their names, each with two orders of gradient.
// There is an op per arity because an absent output breaks backward in static programs.
#include "custom_ops/op_boundary.h"
#include "custom_ops/rotate/run.h"

#ifdef FUSED_ROPE_WITH_SPMD
#include "spmd_rules/rotate.h"
#endif

namespace fused_rope {
namespace {

void Forward(Context* context) {
  WithPaddleErrors([&] {
    const Rotation rotation = Rotation::Parse(context->Attrs());
    SetOutputs(context, Rotate(InputsOf(context), rotation));
  });
}

void ForwardInPlace(Context* context) {
  WithPaddleErrors([&] { RotateInPlace(InputsOf(context), Rotation::Parse(context->Attrs())); });
}

// The rotation is linear: its gradient is its transpose, and the gradient of that is itself.
template <int kOrder>
void Backward(Context* context) {
  WithPaddleErrors([&] {
    Rotation rotation = Rotation::Parse(context->Attrs());
    rotation.transposed ^= kOrder % 2;
    const auto heads = context->AttrAt<std::vector<int>>(kHeadsAttribute);
    SetOutputs(context, RotateGradients(InputsOf(context), rotation, heads));
  });
}

// Checks nothing, because Paddle aborts on any exception while it builds a static program. The
// kernel checks every call, and Python asks for the same checks before it adds the op.
std::vector<Dims> InferShapes(const std::vector<Dims>& inputs,
                              const std::vector<std::vector<Dims>>&, const Attributes&) {
  return {inputs.begin(), inputs.end() - kAngleInputs};
}

DTypes InferDTypes(const DTypes& inputs, const std::vector<DTypes>&, const Attributes&) {
  return {inputs.begin(), inputs.end() - kAngleInputs};
}

Names OperandNames(int operands, const std::string& suffix) {
  Names names;
  for (int i = 0; i < operands; ++i) names.push_back(kOperandNames[i] + suffix);
  return names;
}

Names InputNames(int operands, const std::string& suffix) {
  Names names = OperandNames(operands, suffix);
  for (const char* input : kAngleInputNames) names.push_back(paddle::Optional(input));
  return names;
}

// Order 0 is the op, 1 its gradient, 2 the gradient of that.
void Register(const std::string& name, int operands, int order, bool in_place) {
  const std::string in = "", out = "_out", grad = paddle::kGradTensorSuffix;
  const std::string suffixes[3][2] = {
      {in, out}, {out + grad, in + grad}, {in + grad + grad, out + grad + grad}};
  const paddle::KernelFunc kernels[3] = {Forward, Backward<1>, Backward<2>};

  paddle::OpMetaInfoBuilder op(std::string(name), order);
  op.Inputs(InputNames(operands, suffixes[order][0]))
      .Outputs(OperandNames(operands, suffixes[order][1]))
      .Attrs(Names(kRotationAttributes));
  if (in_place && order == 0) {
    std::unordered_map<std::string, std::string> overwrites;
    for (const std::string& operand : OperandNames(operands, in))
      overwrites[operand] = operand + out;
    op.SetInplaceMap(std::move(overwrites))
        .SetKernelFn(ForwardInPlace)
        .SetInferShapeFn([](auto&, auto&, auto&) { return std::vector<Dims>{}; })
        .SetInferDtypeFn([](auto&, auto&, auto&) { return DTypes{}; });
  } else {
    op.SetKernelFn(kernels[order]).SetInferShapeFn(InferShapes);
    SetInferDTypes(op, order, InferDTypes);
  }
#ifdef FUSED_ROPE_WITH_SPMD
  op.SetInferSpmdFn(order == 0 ? spmd::RotateRule : spmd::RotateGradRule);
  if (order == 0) spmd::RegisterRotateRules(name, operands);
#endif
}

[[maybe_unused]] const bool kRegistered = [] {
  std::string name = "fused_rope_";
  for (int operands = 1; operands <= kMaxOperands; ++operands) {
    name += kOperandNames[operands - 1];
    for (int order = 0; order <= 2; ++order) {
      Register(name, operands, order, false);
      if (operands < kMaxOperands) Register(name + "_inplace", operands, order, true);
    }
  }
  return true;
}();

}  // namespace
}  // namespace fused_rope
