// Registers the two ops of masked_softmax_dropout. Their second output hands dropout's seed to
// backward.
#include "custom_ops/op_boundary.h"
#include "custom_ops/softmax/run.h"

#ifdef FUSED_ROPE_WITH_SPMD
#include "spmd_rules/softmax.h"
#endif

namespace fused_rope {
namespace {

SoftmaxOptions OptionsOf(const Context* context) {
  return SoftmaxOptions::Parse(context->AttrAt<int64_t>(0), context->AttrAt<float>(1),
                               context->AttrAt<bool>(2), context->AttrAt<bool>(3));
}

void Forward(Context* context) {
  WithPaddleErrors(
      [&] { SetOutputs(context, SoftmaxForward(InputsOf(context), OptionsOf(context), true)); });
}

template <bool kOfMask>
void Backward(Context* context) {
  WithPaddleErrors([&] {
    SetOutputs(context, SoftmaxBackward(SavedInputsOf(context, 1), OptionsOf(context), kOfMask));
  });
}

template <bool kOfMask, typename T>
std::vector<T> InferGradients(const std::vector<T>& inputs, const std::vector<std::vector<T>>&,
                              const Attributes&) {
  return {inputs.begin(), inputs.begin() + 1 + kOfMask};
}

template <bool kOfMask>
void Register(const std::string& name) {
  Names inputs(kSoftmaxInputNames.begin(), kSoftmaxInputNames.end());
  const Names variables(inputs.begin(), inputs.begin() + 1 + kOfMask);
  for (size_t i = variables.size(); i < inputs.size(); ++i) inputs[i] = paddle::Optional(inputs[i]);

  // Each builder must be finished before the next exists, since it points into a vector.
  paddle::OpMetaInfoBuilder forward(std::string(name), 0);
  forward.Inputs(Names(inputs)).Outputs({"out", "seed"}).Attrs(Names(kSoftmaxAttributes));
  forward.SetKernelFn(Forward)
      .SetInferShapeFn([](auto& shapes, auto&, auto&) { return std::vector{shapes[0], Dims{1}}; })
      .SetInferDtypeFn(
          [](auto& dtypes, auto&, auto&) { return DTypes{dtypes[0], phi::DataType::INT64}; });
#ifdef FUSED_ROPE_WITH_SPMD
  forward.SetInferSpmdFn(spmd::SoftmaxRule);
  spmd::RegisterSoftmaxRules(name, kOfMask);
#endif

  paddle::OpMetaInfoBuilder backward(std::string(name), 1);
  backward.Inputs(Joined(inputs, {"seed", paddle::Grad("out")}))
      .Outputs(GradientsOf(variables))
      .Attrs(Names(kSoftmaxAttributes));
  backward.SetKernelFn(Backward<kOfMask>).SetInferShapeFn(InferGradients<kOfMask, Dims>);
  SetInferDTypes(backward, 1, InferGradients<kOfMask, phi::DataType>);
#ifdef FUSED_ROPE_WITH_SPMD
  backward.SetInferSpmdFn(
      [](auto& tensors, auto&) { return spmd::SoftmaxGradRule(tensors, kOfMask); });
#endif

  RefuseSecondDerivative(name, inputs[kScores]);
}

[[maybe_unused]] const bool kRegistered = [] {
  Register<false>(kMaskedSoftmax);
  Register<true>(kBiasedSoftmax);
  return true;
}();

}  // namespace
}  // namespace fused_rope
