#include "custom_ops/core/op.h"

#include <algorithm>

namespace fused_rope {

Shapes Op::OutputShapes(const Inputs& inputs) const {
  Shapes shapes(schema_->outputs.size());
  for (size_t i = 0; i < shapes.size(); ++i) shapes[i] = inputs[i].shape;
  return shapes;
}

std::unique_ptr<Op> Op::Transposed() const {
  throw std::runtime_error(schema_->name + " is declared linear, but has no Transposed");
}

void Op::LaunchBackward(const Tensors&, const Tensors&, Tensors&, const Device&) const {
  throw std::runtime_error(schema_->name + " has variables, but no LaunchBackward");
}

std::string Op::InputName(size_t i) const {
  const std::string& declared = schema_->InputName(i);
  return declared.substr(0, declared.find('@'));
}

std::deque<Schema>& Schemas() {
  static std::deque<Schema> schemas;
  return schemas;
}

const Schema& SchemaNamed(const std::string& name) {
  const auto found = std::find_if(Schemas().begin(), Schemas().end(),
                                  [&](const Schema& schema) { return schema.name == name; });
  Require(found != Schemas().end(), "there is no op ", name);
  return *found;
}

void CheckShapes(const Op& op, const Inputs& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    Require(inputs[i].is_given || op.schema().IsOptional(i), inputs[i].name,
            " must be a tensor that holds data, got none");
  }
  op.CheckShapes(inputs);
}

Inputs InputsOf(const Op& op, const Tensors& tensors) {
  Inputs inputs;
  inputs.reserve(op.names().size());
  for (const std::string& name : op.names()) {
    const Tensor* tensor = IfGiven(tensors.at(inputs.size()));
    inputs.push_back(tensor ? Input{name.c_str(), true, {tensor->dims()}, tensor->dtype()}
                            : Input{name.c_str(), false, {}, DataType::UNDEFINED});
  }
  return inputs;
}

}  // namespace fused_rope
