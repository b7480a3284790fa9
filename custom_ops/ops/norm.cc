#include "custom_ops/ops/norm.h"

#include <cmath>

namespace fused_rope {
namespace {

DataType ParseOutDType(const std::string& name) {
  if (name.empty()) return DataType::UNDEFINED;
#if FUSED_ROPE_PADDLE_MAJOR >= 3
  if (name == "float8_e4m3fn") return DataType::FLOAT8_E4M3FN;
#endif
  Require(name == "float8_bits", "out_dtype must be one that this Paddle has, got '", name, "'");
  return DataType::UINT8;
}

}  // namespace

Names NormOp::Variables(const char* x, int weights) {
  Names names{x};
  for (int i = 0; i < weights; ++i) names.push_back("weight" + std::to_string(i));
  return names;
}

Attributes NormOp::DeclareAttributes() {
  return {{"eps", &eps_}, {"scale", &scale_}, {"out_dtype", &out_dtype_name_}};
}

void NormOp::Parse() {
  Require(eps_ >= 0 && std::isfinite(eps_), "eps must be finite and not negative, got ", eps_);
  Require(std::isfinite(scale_), "scale must be finite in float32, got ", scale_);
  out_dtype_ = ParseOutDType(out_dtype_name_);
}

void NormOp::CheckWeightShapes(const Inputs& inputs, int64_t width) const {
  for (size_t i = 1; i <= Weights(); ++i) {
    const Shape& shape = inputs[i].shape;
    Require(shape.rank() == 1 && MayEqual(shape[0], width), inputs[i].name, " must have shape [",
            width, "], got ", shape);
  }
}

void NormOp::CheckDTypes(const Inputs& inputs) const {
  const Input& x = inputs[0];
  RequireUpToFloat32(x);
  for (size_t i = 1; i <= Weights(); ++i) {
    const Input& weight = inputs[i];
    Require<TypeError>(weight.dtype == x.dtype || weight.dtype == DataType::FLOAT32, weight.name,
                       " must be float32 or have ", x.name, "'s dtype, ", x.dtype, ", got ",
                       weight.dtype);
  }
}

DTypes NormOp::OutputDTypes(DataType of_x) const {
  return Op::OutputDTypes(out_dtype_ == DataType::UNDEFINED ? of_x : out_dtype_);
}

// In backward, `outputs` are their gradients.
NormRotateParams NormOp::ParamsOf(const Tensors& inputs, const Tensors& outputs) const {
  const Tensor& x = inputs[0];
  NormRotateParams params = Plan(inputs);
  params.dtype = DTypeOf(x);
  params.x = DataOf(x);
  params.eps = eps_;
  params.scale = scale_;
  params.float8_out = out_dtype_ != DataType::UNDEFINED;
  for (size_t i = 0; i < outputs.size(); ++i) params.parts[i].y = DataOf(outputs[i]);
  for (size_t i = 0; i < Weights(); ++i) {
    Part& part = params.parts[PartOfWeight(i)];
    part.normalises = true;
    part.weight = DataOf(inputs[1 + i]);
    part.weight_is_wide = inputs[1 + i].dtype() != x.dtype();
  }
  return params;
}

void NormOp::Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const {
  if (inputs[0].numel() > 0) device.Run(ParamsOf(inputs, outputs));
}

void NormOp::LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                            const Device& device) const {
  NormRotateParams params = ParamsOf(saved, gradients);
  Require(!params.float8_out, "out_dtype must not be float8 where a gradient is wanted");
  params.x_gradient = DataOf(results[0]);
  for (size_t i = 0; i < Weights(); ++i) {
    params.parts[PartOfWeight(i)].weight_gradient = DataOf(results[1 + i]);
  }
  device.RunBackward(params, ScratchOn(results[0].place()));
}

}  // namespace fused_rope
