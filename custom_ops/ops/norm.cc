#include "custom_ops/ops/norm.h"

#include <cmath>

namespace fused_rope {

Names NormOp::Variables(const char* x, int weights) {
  Names names{x};
  for (int i = 0; i < weights; ++i) names.push_back("weight" + std::to_string(i));
  return names;
}

Attributes NormOp::DeclareAttributes() {
  return {{"eps", &eps_}, {"scale", &scale_}, {"out_dtype", &out_dtype_name_}};
}

void NormOp::Parse() {
  CheckEps(eps_);
  Require(std::isfinite(scale_), "scale must be finite in float32, got ", scale_);
  out_dtype_ = ParseFloat8(out_dtype_name_);
}

void NormOp::CheckDTypes(const Inputs& inputs) const {
  RequireUpToFloat32(inputs[0]);
  for (size_t i = 1; i <= Weights(); ++i) CheckWeightDType(inputs[i], inputs[0]);
}

DTypes NormOp::OutputDTypes(DataType of_x) const {
  return Op::OutputDTypes(out_dtype_ == DataType::UNDEFINED ? of_x : out_dtype_);
}

// In backward, `outputs` are their gradients.
NormRotateParams NormOp::ParamsOf(const Tensors& inputs, const Tensors& outputs) const {
  const Tensor& x = inputs[0];
  NormRotateParams params = Plan(inputs);
  params.dtype = DTypeOf(x);
  params.eps = eps_;
  for (size_t i = 0; i < outputs.size(); ++i) {
    Part& part = params.parts[i];
    part.scale = scale_;
    part.y.data = DataOf(outputs[i]);
    part.y.is_float8 = out_dtype_ != DataType::UNDEFINED;
  }
  for (size_t i = 0; i < Weights(); ++i) {
    SetWeight(inputs[1 + i], x.dtype(), params.parts[PartOfWeight(i)]);
  }
  return params;
}

void NormOp::Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const {
  if (inputs[0].numel() > 0) device.Run(ParamsOf(inputs, outputs));
}

void NormOp::LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                            const Device& device) const {
  NormRotateParams params = ParamsOf(saved, gradients);
  Require(out_dtype_ == DataType::UNDEFINED,
          "out_dtype must not be float8 where a gradient is wanted");
  for (size_t i = 0; i < gradients.size(); ++i) {
    Part& part = params.parts[i];
    const auto start = static_cast<const char*>(part.x) - static_cast<char*>(DataOf(saved[0]));
    part.x_gradient = static_cast<char*>(DataOf(results[0])) + start;
    part.x_gradient_strides = part.x_strides;
  }
  for (size_t i = 0; i < Weights(); ++i) {
    params.parts[PartOfWeight(i)].weight_gradient = DataOf(results[1 + i]);
  }
  device.RunBackward(params, ScratchOn(results[0].place()));
}

}  // namespace fused_rope
