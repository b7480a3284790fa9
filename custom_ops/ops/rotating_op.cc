#include "custom_ops/ops/rotating_op.h"

#include <cmath>
#include <utility>

namespace fused_rope {

Schema WithWeights(int weights, Schema schema) {
  schema.name += std::to_string(weights);
  for (int i = 0; i < weights; ++i) schema.variables.push_back("weight" + std::to_string(i));
  return schema;
}

Schema WithQkNorm(int weights, Schema rotation) {
  rotation.name += "_norm_";
  rotation.traits &= ~kLinear;
  return WithWeights(weights, std::move(rotation));
}

DataType ParseFloat8(const std::string& name) {
  if (name.empty()) return DataType::UNDEFINED;
  Require(name == "float8_e4m3fn", "out_dtype must be float8_e4m3fn or empty, got '", name, "'");
#if FUSED_ROPE_PADDLE_HAS_FLOAT8
  return DataType::FLOAT8_E4M3FN;
#else
  return DataType::UINT8;
#endif
}

void RotatingOp::Parse() {
  if (normalised_.empty()) normalised_.assign("qk", Weights());
  Require(std::string_view("qk").find(normalised_) != std::string_view::npos,
          "normalised must be q, k, qk or empty, got '", normalised_, "'");
  Require(normalised_.size() == Weights() && (schema().outputs.size() > 1 || normalised_ != "k"),
          "normalised must name an operand for each weight, got '", normalised_, "'");
  Require(eps_ >= 0 && std::isfinite(eps_), "eps must be finite and not negative, got ", eps_);
  Require(std::isfinite(weight_offset_), "weight_offset must be finite in float32, got ",
          weight_offset_);
  Require(std::isfinite(scale_), "scale must be finite in float32, got ", scale_);
  out_dtype_ = ParseFloat8(out_dtype_name_);
}

Attributes RotatingOp::WithQkNormAttributes(Attributes of_rotation) {
  if (Weights() == 0) return of_rotation;
  return Joined({{"normalised", &normalised_}, {"eps", &eps_}, {"weight_offset", &weight_offset_}},
                of_rotation);
}

std::string RotatingOp::InputName(size_t i) const {
  return IsWeight(i) ? normalised_.substr(i - FirstWeight(), 1) + "_weight" : Op::InputName(i);
}

Access RotatingOp::AccessTo(size_t input) const {
  return IsWeight(input) ? Access::kContiguous : Op::AccessTo(input);
}

DTypes RotatingOp::OutputDTypes(DataType of_x) const {
  return Op::OutputDTypes(out_dtype_ == DataType::UNDEFINED ? of_x : out_dtype_);
}

void RotatingOp::CheckWeightShapes(const Inputs& inputs, int64_t q_heads, int64_t k_heads,
                                   int64_t head_dim) const {
  for (size_t i = 0; i < Weights(); ++i) {
    const Input &x = inputs[0], &weight = inputs[FirstWeight() + i];
    Require(head_dim <= kMaxNormWidth, x.name, " must have at most ", kMaxNormWidth,
            " elements in a head to be normalised, got shape ", x.shape);
    const Shape& shape = weight.shape;
    if (!weight.is_given || (shape.rank() == 1 && MayEqual(shape[0], head_dim))) continue;
    const int64_t heads = PartOfWeight(i) == 0 ? q_heads : k_heads, all = heads * head_dim;
    Require(shape.rank() == 1 && (!IsKnown(heads) || (heads > 1 && shape[0] == all)), weight.name,
            " must have shape [", head_dim, "]",
            heads > 1 ? ", or [" + std::to_string(all) + "] to span the heads" : "", ", got ",
            shape);
    Require(head_dim <= kMaxSpanningHeadDim && shape[0] <= kMaxNormWidth, weight.name,
            " must have at most ", kMaxNormWidth, " elements, and ", kMaxSpanningHeadDim,
            " for each head, to span the heads, got shape ", shape);
  }
}

void RotatingOp::CheckWeightDTypes(const Inputs& inputs) const {
  for (size_t i = 0; i < Weights(); ++i) {
    const Input &x = inputs[0], &weight = inputs[FirstWeight() + i];
    RequireUpToFloat32(x);
    Require<TypeError>(
        !weight.is_given || weight.dtype == x.dtype || weight.dtype == DataType::FLOAT32,
        weight.name, " must be float32 or have ", x.name, "'s dtype, ", x.dtype, ", got ",
        weight.dtype);
  }
}

void RotatingOp::AlignQkNorm(const Inputs& inputs, int heads_dim, Alignment& alignment) const {
  for (size_t i = 0; i < FirstWeight(); ++i) alignment.gradient_sums[i] = i;
  for (size_t i = 0; i < Weights(); ++i) {
    const size_t input = FirstWeight() + i, part = PartOfWeight(i);
    alignment.inputs[input] = {};
    alignment.gradient_sums[input] = part;
    const int64_t width = inputs[input].shape[0];
    if (IsKnown(width) && width == inputs[part].shape[-1]) continue;
    alignment.inputs[part].erase(heads_dim);
    alignment.outputs[part].erase(heads_dim);
  }
}

Work RotatingOp::WorkOf(const Tensors& inputs, const Tensors& y, const Tensors& x_gradients) const {
  Work work = RotationOf(inputs, y, x_gradients);
  work.eps = eps_;
  work.weight_offset = weight_offset_;
  for (Part& part : work.parts) {
    part.scale *= scale_;
    part.y_is_float8 |= out_dtype_ != DataType::UNDEFINED;
  }
  // The norm's kernels have no transpose. The opposite turn is the same, where both elements of a
  // pair have one angle.
  if (Weights() > 0) work.angles.negates_sin ^= std::exchange(work.transposed, false);
  for (size_t i = 0; i < Weights(); ++i) {
    const Tensor& weight = inputs[FirstWeight() + i];
    Part& part = work.parts[PartOfWeight(i)];
    if (!weight.defined() || part.heads == 0) continue;
    part.norm = weight.numel() == part.width ? Norm::kEachHead : Norm::kAcrossHeads;
    part.weight = DataOf(weight);
    part.weight_is_wide = weight.dtype() != inputs[0].dtype();
  }
  return work;
}

void RotatingOp::Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const {
  if (HasElements(outputs)) device.Run(WorkOf(inputs, outputs));
}

void RotatingOp::LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                                const Device& device) const {
  Require(out_dtype_ == DataType::UNDEFINED,
          "out_dtype must not be float8 where a gradient is wanted");
  Work work = WorkOf(saved, gradients, results);
  for (size_t i = 0; i < Weights(); ++i) {
    Tensor& gradient = results[FirstWeight() + i];
    Part& part = work.parts[PartOfWeight(i)];
    part.weight_gradient = DataOf(gradient);
    if (part.heads == 0) device.FillWithZeros(gradient);
  }
  device.RunBackward(work, ScratchOn(results[0].place()));
}

}  // namespace fused_rope
