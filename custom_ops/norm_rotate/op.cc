// Registers each NormOp as NAME_0, NAME_1 and so on, by its number of weights: an absent gradient
// breaks backward in static programs.
#include "custom_ops/norm_rotate/run.h"
#include "custom_ops/op_boundary.h"

#ifdef FUSED_ROPE_WITH_SPMD
#include "spmd_rules/norm_rotate.h"
#endif

namespace fused_rope {
namespace {

using GetOp = const NormOp& (*)();

template <GetOp kOp>
void Forward(Context* context) {
  WithPaddleErrors(
      [&] { SetOutputs(context, NormForward(kOp(), InputsOf(context), context->Attrs())); });
}

template <GetOp kOp>
void Backward(Context* context) {
  WithPaddleErrors([&] {
    const std::vector<Tensor> all = SavedInputsOf(context, kOp().outputs.size());
    const auto gradients = all.end() - kOp().outputs.size();
    SetOutputs(context, NormBackward(kOp(), {all.begin(), gradients}, {gradients, all.end()},
                                     context->Attrs()));
  });
}

template <GetOp kOp>
std::vector<Dims> InferShapes(const std::vector<Dims>& inputs,
                              const std::vector<std::vector<Dims>>&, const Attributes& attributes) {
  std::vector<Dims> outputs;
  for (const Shape& shape : kOp().output_shapes({common::make_ddim(inputs[0])}, attributes)) {
    outputs.push_back(common::vectorize(shape.dims));
  }
  return outputs;
}

template <GetOp kOp>
DTypes InferDTypes(const DTypes& inputs, const std::vector<DTypes>&, const Attributes& attributes) {
  const phi::DataType dtype = OutputDType(inputs[0], attributes);
  return DTypes(kOp().outputs.size(), dtype == phi::DataType::UNDEFINED ? inputs[0] : dtype);
}

// Gradients have the shapes and dtypes of x and the weights.
template <GetOp kOp, typename T>
std::vector<T> InferGradients(const std::vector<T>& inputs, const std::vector<std::vector<T>>&,
                              const Attributes&) {
  return {inputs.begin(), inputs.end() - kOp().outputs.size() - kOp().constants.size()};
}

template <GetOp kOp>
void Register(int weights) {
  const NormOp& op = kOp();
  const std::string name = op.name + "_" + std::to_string(weights);
  Names variables{op.x_name};
  for (int i = 0; i < weights; ++i) variables.push_back("weight" + std::to_string(i));
  const Names inputs = Joined(variables, op.constants);

  // Each builder must be finished before the next exists, since it points into a vector.
  paddle::OpMetaInfoBuilder forward(std::string(name), 0);
  forward.Inputs(Names(inputs)).Outputs(Names(op.outputs)).Attrs(Names(op.attributes));
  forward.SetKernelFn(Forward<kOp>)
      .SetInferShapeFn(InferShapes<kOp>)
      .SetInferDtypeFn(InferDTypes<kOp>);
#ifdef FUSED_ROPE_WITH_SPMD
  forward.SetInferSpmdFn(
      [](auto& tensors, auto& attributes) { return spmd::NormRule(kOp(), tensors, attributes); });
  spmd::RegisterNormRules(op, name, weights);
#endif

  paddle::OpMetaInfoBuilder backward(std::string(name), 1);
  backward.Inputs(Joined(inputs, GradientsOf(op.outputs)))
      .Outputs(GradientsOf(variables))
      .Attrs(Names(op.attributes));
  backward.SetKernelFn(Backward<kOp>).SetInferShapeFn(InferGradients<kOp, Dims>);
  SetInferDTypes(backward, 1, InferGradients<kOp, phi::DataType>);
#ifdef FUSED_ROPE_WITH_SPMD
  backward.SetInferSpmdFn([](auto& tensors, auto& attributes) {
    return spmd::NormGradRule(kOp(), tensors, attributes);
  });
#endif

  RefuseSecondDerivative(name, op.x_name);
}

[[maybe_unused]] const bool kRegistered = [] {
  for (int weights = 0; weights <= RmsNormRope().max_weights; ++weights)
    Register<RmsNormRope>(weights);
  for (int weights = 0; weights <= SplitQkv().max_weights; ++weights) Register<SplitQkv>(weights);
  return true;
}();

}  // namespace
}  // namespace fused_rope
