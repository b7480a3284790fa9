// What the ops that use the norm kernel have in common: its parts, and their weights.
#pragma once

#include "custom_ops/ops/rotation.h"

namespace fused_rope {

constexpr int kMaxNormWidth = 32768;  // Of what is normalised together.

// A part that copies its heads.
Part PartOf(const Operand& operand, int width);

// The same work for the norm kernel, with a part for each operand and no norm yet. A transpose
// becomes the opposite turn, which it is where both elements of a pair have one angle.
NormRotateParams NormOf(const RotateParams& rotation);

// A weight of one head's width normalises each head, and one of all heads' the heads together.
void CheckWeightShape(const Input& weight, int64_t heads, int64_t head_dim);
void CheckWeightDType(const Input& weight, const Input& x);
void SetWeight(const Tensor& weight, DataType data, Part& part);

void CheckEps(float eps);

// "float8_e4m3fn", or "" for UNDEFINED. A Paddle without that dtype gets the same bytes as uint8,
// which Python refuses to ask for.
DataType ParseFloat8(const std::string& name);

// The attributes of the norm of q and k.
struct Normalisation {
  std::string normalised;  // Whose the weights are: "", "q", "k" or "qk".
  float eps = 1e-6f;
  float weight_offset = 0;

  Attributes Declare();
  void Parse() const;

  int PartOf(size_t weight) const { return normalised[weight] == 'k'; }
  std::string NameOf(size_t weight) const { return normalised.substr(weight, 1) + "_weight"; }
};

}  // namespace fused_rope
