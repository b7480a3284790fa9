// The ops that normalise and rotate one input, and may scale it and store it as float8. Their
// variables are x and then its weights.
#pragma once

#include "custom_ops/ops/parts.h"

namespace fused_rope {

class NormOp : public Op {
 public:
  Attributes DeclareAttributes() override;
  void CheckDTypes(const Inputs& inputs) const override;
  DTypes OutputDTypes(DataType of_x) const final;
  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const final;
  void LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                      const Device& device) const final;

  // x, and "weight0", "weight1" and so on.
  static Names Variables(const char* x, int weights);

 protected:
  void Parse() override;
  size_t Weights() const { return schema().variables.size() - 1; }

  // How the kernel walks x, which is not empty: all of its parameters but the weights, the
  // addresses of the outputs, and this class's attributes.
  virtual NormRotateParams Plan(const Tensors& inputs) const = 0;
  virtual int PartOfWeight(size_t weight) const = 0;

 private:
  NormRotateParams ParamsOf(const Tensors& inputs, const Tensors& outputs) const;

  float eps_ = 1e-6f;
  float scale_ = 1;
  std::string out_dtype_name_;  // For ParseFloat8. Empty for x's dtype.

  DataType out_dtype_ = DataType::UNDEFINED;  // For x's.
};

}  // namespace fused_rope
