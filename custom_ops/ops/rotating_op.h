// An op that launches a Work. A subclass describes the rotation, and this class adds what may come
// before and after it: the RMSNorm of each part that has a weight, a scale, and a float8 output.
#pragma once

#include "custom_ops/ops/rotation.h"

namespace fused_rope {

// Adds the variables "weight0", "weight1" and so on.
Schema WithWeights(int weights, Schema schema);

// The op that normalises q, k or both before this rotation of them.
Schema WithQkNorm(int weights, Schema rotation);

// "float8_e4m3fn", or "" for UNDEFINED. A Paddle without that dtype gets the same bytes as uint8,
// which Python refuses to ask for.
DataType ParseFloat8(const std::string& name);

class RotatingOp : public Op {
 public:
  Access AccessTo(size_t input) const override;
  DTypes OutputDTypes(DataType of_x) const override;
  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override;
  void LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                      const Device& device) const override;

 protected:
  // The work without this class's additions. In backward, `y` are the outputs' gradients and
  // `x_gradients` those of the variables. In forward there are none of the latter.
  virtual Work RotationOf(const Tensors& inputs, const Tensors& y,
                          const Tensors& x_gradients) const = 0;

  // The work with them.
  Work WorkOf(const Tensors& inputs, const Tensors& y, const Tensors& x_gradients = {}) const;

  // The weights are consecutive inputs. By default they are the variables after the operands, of
  // which there is one for each output.
  size_t Operands() const { return schema().outputs.size(); }
  virtual size_t FirstWeight() const { return Operands(); }
  virtual size_t Weights() const { return schema().variables.size() - FirstWeight(); }

  void Parse() override;
  std::string InputName(size_t i) const override;

  // A weight of one head's width normalises each head, and one of all heads' the heads together.
  void CheckWeightShapes(const Inputs& inputs, int64_t q_heads, int64_t k_heads,
                         int64_t head_dim) const;
  void CheckWeightDTypes(const Inputs& inputs) const;

  // For the ops of WithQkNorm: their attributes come before the rotation's, and heads that are
  // normalised together are never sharded.
  Attributes WithQkNormAttributes(Attributes of_rotation);
  void AlignQkNorm(const Inputs& inputs, int heads_dim, Alignment& alignment) const;

  // A subclass declares those that it has as attributes.
  std::string normalised_;  // The part of each weight: "q", "k" or "qk". Empty: q first, then k.
  float eps_ = 1e-6f;
  float weight_offset_ = 0;
  float scale_ = 1;
  std::string out_dtype_name_;  // For ParseFloat8. Empty for the first input's dtype.

 private:
  bool IsWeight(size_t input) const { return input - FirstWeight() < normalised_.size(); }
  int PartOfWeight(size_t weight) const { return normalised_[weight] == 'k'; }

  DataType out_dtype_ = DataType::UNDEFINED;
};

}  // namespace fused_rope
