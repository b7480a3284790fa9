// An op that rotates q, or q and k, with their norm before it. The weights follow the operands.
#pragma once

#include "custom_ops/ops/parts.h"

namespace fused_rope {

inline Schema WithWeights(int weights, Schema schema) {
  schema.name += "_norm_" + std::to_string(weights);
  schema.traits &= ~kLinear;
  for (int i = 0; i < weights; ++i) schema.variables.push_back("weight" + std::to_string(i));
  return schema;
}

// `Rotating` sees the inputs without the weights. Besides an Op's methods it has HeadsDim(inputs),
// and Plan(inputs, outputs), which gives the RotateParams of its whole work.
template <typename Rotating>
class Normalised : public Rotating {
 public:
  Attributes DeclareAttributes() override {
    return Joined(norm_.Declare(), Rotating::DeclareAttributes());
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Inputs rest = WithoutWeights(inputs);
    Rotating::CheckShapes(rest);
    const Input& q = inputs[0];
    Require(q.shape[-1] <= kMaxNormWidth, q.name, " must have at most ", kMaxNormWidth,
            " elements in a head to be normalised, got shape ", q.shape);
    const int heads_dim = this->HeadsDim(rest);
    for (size_t i = 0; i < Weights(); ++i) {
      CheckWeightShape(inputs[Operands() + i], inputs[norm_.PartOf(i)].shape[heads_dim],
                       q.shape[-1]);
    }
  }

  void CheckDTypes(const Inputs& inputs) const override {
    RequireUpToFloat32(inputs[0]);
    Rotating::CheckDTypes(WithoutWeights(inputs));
    for (size_t i = 0; i < Weights(); ++i) CheckWeightDType(inputs[Operands() + i], inputs[0]);
  }

  Access AccessTo(size_t i) const override {
    return IsWeight(i) ? Access::kContiguous : Access::kView;
  }

  // Heads that are normalised together are never sharded.
  Alignment Align(const Inputs& inputs) const override {
    const Inputs rest = WithoutWeights(inputs);
    Alignment alignment = Rotating::Align(rest);
    alignment.inputs.insert(alignment.inputs.begin() + Operands(), Weights(), {});
    for (size_t i = 0; i < Operands(); ++i) alignment.gradient_sums[i] = i;
    for (size_t i = 0; i < Weights(); ++i) {
      const int part = alignment.gradient_sums[Operands() + i] = norm_.PartOf(i);
      const int64_t width = inputs[Operands() + i].shape[0];
      if (IsKnown(width) && width == inputs[part].shape[-1]) continue;
      alignment.inputs[part].erase(this->HeadsDim(rest));
      alignment.outputs[part].erase(this->HeadsDim(rest));
    }
    return alignment;
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    if (HasElements(outputs)) device.Run(NormParamsOf(inputs, outputs));
  }

  void LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                      const Device& device) const override {
    NormRotateParams params = NormParamsOf(saved, gradients);
    const NormRotateParams to_results =
        NormParamsOf(saved, {results.begin(), results.begin() + Operands()});
    for (size_t i = 0; i < Operands(); ++i) {
      params.parts[i].x_gradient = to_results.parts[i].y.data;
      params.parts[i].x_gradient_strides = to_results.parts[i].y.strides;
    }
    for (size_t i = 0; i < Weights(); ++i) {
      Part& part = params.parts[norm_.PartOf(i)];
      part.weight_gradient = DataOf(results[Operands() + i]);
      if (part.heads == 0) device.FillWithZeros(results[Operands() + i]);
    }
    device.RunBackward(params, ScratchOn(results[0].place()));
  }

 private:
  void Parse() override {
    Rotating::Parse();
    if (norm_.normalised.empty()) norm_.normalised.assign("qk", Weights());  // The default.
    norm_.Parse();
    Require(norm_.normalised.size() == Weights() && (Operands() == 2 || norm_.PartOf(0) == 0),
            "normalised must name an operand for each weight, got '", norm_.normalised, "'");
  }

  std::string InputName(size_t i) const override {
    return IsWeight(i) ? norm_.NameOf(i - Operands()) : Op::InputName(i);
  }

  size_t Operands() const { return this->schema().outputs.size(); }
  size_t Weights() const { return this->schema().variables.size() - Operands(); }
  bool IsWeight(size_t i) const { return i >= Operands() && i < Operands() + Weights(); }

  template <typename T>
  std::vector<T> WithoutWeights(std::vector<T> inputs) const {
    inputs.erase(inputs.begin() + Operands(), inputs.begin() + Operands() + Weights());
    return inputs;
  }

  NormRotateParams NormParamsOf(const Tensors& inputs, const Tensors& outputs) const {
    NormRotateParams params = NormOf(this->Plan(WithoutWeights(inputs), outputs));
    params.eps = norm_.eps;
    params.weight_offset = norm_.weight_offset;
    for (size_t i = 0; i < Weights(); ++i) {
      SetWeight(inputs[Operands() + i], inputs[0].dtype(), params.parts[norm_.PartOf(i)]);
    }
    return params;
  }

  Normalisation norm_;
};

}  // namespace fused_rope
