#include "custom_ops/norm_rotate/run.h"

#include <cmath>

#include "custom_ops/device.h"
#include "custom_ops/errors.h"

namespace fused_rope {
namespace {

using phi::DataType;

// The plan, with everything but the addresses of the outputs.
NormPlan CheckedPlan(const NormOp& op, const std::vector<Tensor>& inputs,
                     const Attributes& attributes) {
  const Tensor& x = inputs.at(0);
  Require(IfPresent(x), op.x_name, " must be a tensor that holds data, got none");
  RequireOnDeviceOf(x, op.x_name, x, op.x_name);
  const DType dtype = DTypeUpToFloat32(x, op.x_name);
  NormPlan plan = op.plan(inputs, attributes);
  NormRotateParams& params = plan.params;
  params.dtype = dtype;
  params.x = DataOf(x);
  params.eps = AttributeAt<float>(attributes, kEps);
  params.scale = AttributeAt<float>(attributes, kScale);
  params.float8_out = OutputDType(x.dtype(), attributes) != x.dtype();
  Require(params.eps >= 0 && std::isfinite(params.eps), "eps must be finite and not negative, got ",
          params.eps);
  Require(std::isfinite(params.scale), "scale must be finite in float32, got ", params.scale);
  Require(OutputDType(x.dtype(), attributes) != DataType::UNDEFINED,
          "out_dtype must be one that this Paddle has, got '",
          AttributeAt<std::string>(attributes, kOutDType), "'");
  for (size_t i = 0; i < plan.weights.size(); ++i) {
    const Tensor& weight = inputs[1 + i];
    const auto [part, name] = plan.weights[i];
    RequireOnDeviceOf(x, op.x_name, weight, name);
    Require<TypeError>(weight.dtype() == x.dtype() || weight.dtype() == DataType::FLOAT32, name,
                       " must be float32 or have ", op.x_name, "'s dtype, ", x.dtype(), ", got ",
                       weight.dtype());
    params.parts[part].weight = weight.data();
    params.parts[part].weight_is_wide = weight.dtype() != x.dtype();
  }
  return plan;
}

}  // namespace

void CheckWeightShape(const std::optional<Shape>& weight, const char* name, int64_t width) {
  Require(weight.has_value(), name, " must be a tensor that holds data, got none");
  Require(weight->rank() == 1 && MayEqual((*weight)[0], width), name, " must have shape [", width,
          "], got ", *weight);
}

DataType OutputDType(DataType x, const Attributes& attributes) {
  const auto& name = AttributeAt<std::string>(attributes, kOutDType);
#if FUSED_ROPE_PADDLE_MAJOR >= 3
  if (name == "float8_e4m3fn") return DataType::FLOAT8_E4M3FN;
#endif
  return name.empty() ? x : name == "float8_bits" ? DataType::UINT8 : DataType::UNDEFINED;
}

std::vector<Tensor> NormForward(const NormOp& op, const std::vector<Tensor>& inputs,
                                const Attributes& attributes) {
  NormRotateParams params = CheckedPlan(op, inputs, attributes).params;
  const Tensor& x = inputs[0];
  const Device device(x, op.x_name);
  std::vector<Tensor> outputs;
  for (const Shape& shape : op.output_shapes({x.dims()}, attributes)) {
    outputs.push_back(Allocate(shape.dims, OutputDType(x.dtype(), attributes), x.place()));
    params.parts[outputs.size() - 1].y = outputs.back().data();
  }
  if (x.numel() > 0) device.Run(params);
  return outputs;
}

std::vector<Tensor> NormBackward(const NormOp& op, const std::vector<Tensor>& inputs,
                                 const std::vector<Tensor>& gradients,
                                 const Attributes& attributes) {
  auto [params, weights] = CheckedPlan(op, inputs, attributes);
  Require(!params.float8_out, "out_dtype must not be float8 where a gradient is wanted");
  const Tensor& x = inputs[0];
  const std::vector<Shape> shapes = op.output_shapes({x.dims()}, attributes);
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Tensor& gradient = gradients[i];
    if (!gradient.defined() || !gradient.initialized()) continue;
    RequireGradientLike(x, op.x_name, gradient, shapes[i], op.outputs[i]);
    params.parts[i].y = const_cast<void*>(DataOf(gradient));
  }

  const Device device(x, op.x_name);
  std::vector<Tensor> outputs{Allocate(x.dims(), x.dtype(), x.place())};
  params.x_gradient = outputs[0].data();
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& weight = inputs[1 + i];
    outputs.push_back(x.numel() > 0 ? Allocate(weight.dims(), weight.dtype(), x.place())
                                    : Zeros(weight.dims(), weight));
    params.parts[weights[i].first].weight_gradient = outputs.back().data();
  }
  if (x.numel() > 0) device.RunBackward(params, ScratchOn(x.place()));
  return outputs;
}

}  // namespace fused_rope
