#include "custom_ops/ops/parts.h"

#include <cmath>

namespace fused_rope {

Part PartOf(const Operand& operand, int width) {
  Part part{};
  part.heads = width > 0 ? operand.heads : 0;
  part.heads_per_group = std::max(part.heads, 1);
  part.width = width;
  part.x = operand.in;
  part.x_strides = GroupedStrides::Of(operand.in_strides);
  part.y.data = operand.out;
  part.y.strides = GroupedStrides::Of(operand.out_strides);
  part.scale = 1;
  return part;
}

NormRotateParams NormOf(const RotateParams& rotation) {
  NormRotateParams params{};
  params.dtype = rotation.dtype;
  params.batch = rotation.batch;
  params.seq = rotation.seq;
  params.head_dim = rotation.head_dim;
  params.angles = rotation.angles;
  params.angles.negates_sin ^= rotation.transposed;
  params.pairing = rotation.pairing;
  params.from_adjacent = rotation.from_adjacent;
  params.rotary_start = rotation.rotary_start;
  params.rotary_dim = rotation.rotary_dim;
  for (int i = 0; i < kMaxParts; ++i) {
    params.parts[i] = PartOf(rotation.operands[i], rotation.head_dim);
    params.parts[i].rotates = true;
  }
  return params;
}

void CheckWeightShape(const Input& weight, int64_t heads, int64_t head_dim) {
  const Shape& shape = weight.shape;
  if (shape.rank() == 1 && MayEqual(shape[0], head_dim)) return;
  const int64_t all = heads * head_dim;
  Require(shape.rank() == 1 && (!IsKnown(heads) || (heads > 1 && shape[0] == all)), weight.name,
          " must have shape [", head_dim, "]",
          heads > 1 ? ", or [" + std::to_string(all) + "] to span the heads" : "", ", got ", shape);
  Require(head_dim <= kMaxSpanningHeadDim && shape[0] <= kMaxNormWidth, weight.name,
          " must have at most ", kMaxNormWidth, " elements, and ", kMaxSpanningHeadDim,
          " for each head, to span the heads, got shape ", shape);
}

void CheckWeightDType(const Input& weight, const Input& x) {
  Require<TypeError>(weight.dtype == x.dtype || weight.dtype == DataType::FLOAT32, weight.name,
                     " must be float32 or have ", x.name, "'s dtype, ", x.dtype, ", got ",
                     weight.dtype);
}

void SetWeight(const Tensor& weight, DataType data, Part& part) {
  if (part.heads == 0) return;
  part.norm = weight.numel() == part.width ? Norm::kEachHead : Norm::kAcrossHeads;
  part.weight = DataOf(weight);
  part.weight_is_wide = weight.dtype() != data;
}

void CheckEps(float eps) {
  Require(eps >= 0 && std::isfinite(eps), "eps must be finite and not negative, got ", eps);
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

Attributes Normalisation::Declare() {
  return {{"normalised", &normalised}, {"eps", &eps}, {"weight_offset", &weight_offset}};
}

void Normalisation::Parse() const {
  Require(std::string("qk").find(normalised) != std::string::npos,
          "normalised must be q, k, qk or empty, got '", normalised, "'");
  CheckEps(eps);
  Require(std::isfinite(weight_offset), "weight_offset must be finite in float32, got ",
          weight_offset);
}

}  // namespace fused_rope
