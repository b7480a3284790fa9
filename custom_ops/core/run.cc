#include "custom_ops/core/run.h"

#include "custom_ops/compat/readable.h"
#include "custom_ops/compat/shards.h"
#include "custom_ops/core/overlap.h"

namespace fused_rope {
namespace {

Reader ReaderFor(const Op& op, const Tensors& inputs) {
  const char* name = op.names()[0].c_str();
  RequireData(inputs.at(0), name);
  return Reader(inputs[0], name);
}

Access AccessTo(const Op& op, size_t input, bool in_place) {
  return in_place && input < op.schema().variables.size() ? Access::kOverwrite : op.AccessTo(input);
}

void MakeInputsReadable(const Op& op, const Reader& reader, Tensors& inputs, bool in_place) {
  for (size_t i = 0; i < op.names().size(); ++i) {
    reader.MakeReadable(inputs.at(i), op.names()[i].c_str(), AccessTo(op, i, in_place));
  }
}

Inputs Checked(const Op& op, const Tensors& tensors) {
  Inputs inputs = InputsOf(op, tensors);
  CheckShapes(op, inputs);
  op.CheckDTypes(inputs);
  return inputs;
}

void RequireOverwritable(const Op& op, const Tensors& inputs) {
  const Names& names = op.names();
  for (size_t i = 0; i < op.schema().variables.size(); ++i) {
    Require(ElementsAreDistinct(inputs[i]), names[i],
            " must not overlap itself to be rotated in place, got strides [", inputs[i].strides(),
            "] for shape ", Shape{inputs[i].dims()});
    for (size_t j = 0; j < i; ++j) {
      Require(ElementsAreDistinct(inputs[j], inputs[i]), names[i], " must not overlap ", names[j],
              " to be rotated in place, got views that may share memory");
    }
  }
}

Tensor AllocateResult(size_t i, const Shape& shape, DataType dtype, const phi::Place& place,
                      const Orders& orders) {
  Tensor result = Allocate(shape.dims, dtype, place);
  if (i < orders.size()) ArrangeLike(orders[i], result);
  return result;
}

}  // namespace

Orders OrdersOf(const Op& op, const Tensors& inputs) {
  Orders orders;
  for (size_t i = 0; op.schema().Has(kKeepsOrder) && i < op.schema().outputs.size(); ++i) {
    orders.push_back(inputs[i].is_dense_tensor() ? inputs[i].strides() : common::DDim());
  }
  return orders;
}

void BringToFirstDevice(const Op& op, Tensors& inputs) {
  if (!HasPlace(inputs.at(0))) return;
  const Reader reader(inputs[0], op.names()[0].c_str());
  for (size_t i = 0; i < op.names().size(); ++i) {
    const Access access = AccessTo(op, i, op.schema().Has(kInPlace));
    if (HasPlace(inputs.at(i))) reader.BringHere(inputs[i], op.names()[i].c_str(), access);
  }
}

Tensors Forward(const Op& op, Tensors& inputs, Outputs which, const Orders& orders) {
  const bool in_place = op.schema().Has(kInPlace) && which != Outputs::kGradients;
  const Reader reader = ReaderFor(op, inputs);
  MakeInputsReadable(op, reader, inputs, in_place);
  const Shapes shapes = op.OutputShapes(Checked(op, inputs));
  const DTypes dtypes = op.OutputDTypes(inputs[0].dtype());
  if (in_place) RequireOverwritable(op, inputs);

  const Device& device = reader.device();
  Tensors outputs(which == Outputs::kAlsoForBackward ? shapes.size() : op.schema().outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool overwrites = in_place && inputs[i].numel() > 0;
    outputs[i] = overwrites ? WithoutHistory(inputs[i])
                            : AllocateResult(i, shapes[i], dtypes[i], device.place(), orders);
  }
  op.Launch(inputs, outputs, device);
  return outputs;
}

Tensors Backward(const Op& op, Tensors saved, Tensors gradients, const Orders& orders) {
  const Schema& schema = op.schema();
  if (schema.Has(kLinear)) {
    Tensors inputs = Joined(std::move(gradients), saved);
    return Forward(*op.Transposed(), inputs, Outputs::kGradients, orders);
  }

  const Reader reader = ReaderFor(op, saved);
  const Device& device = reader.device();
  const phi::Place& place = device.place();
  MakeInputsReadable(op, reader, saved, false);
  const Shapes shapes = op.OutputShapes(Checked(op, saved));
  const DTypes dtypes = op.OutputDTypes(saved[0].dtype());
  for (size_t i = 0; i < gradients.size(); ++i) {
    Tensor& gradient = gradients[i];
    if (!HoldsData(gradient)) gradient = Zeros(shapes[i].dims, dtypes[i], place);
    reader.MakeReadable(gradient, "the gradient", op.AccessTo(0));
    Require(gradient.dims() == shapes[i].dims && gradient.dtype() == dtypes[i], "the gradient of ",
            schema.outputs[i], " must have its shape, ", shapes[i], ", and dtype, got ",
            Shape{gradient.dims()}, " of ", gradient.dtype());
  }

  const bool has_work = HasElements(gradients);
  Tensors results;
  for (size_t i = 0; i < schema.variables.size(); ++i) {
    results.push_back(AllocateResult(i, {saved[i].dims()}, saved[i].dtype(), place, orders));
    if (!has_work) device.FillWithZeros(results[i]);
  }
  if (has_work) op.LaunchBackward(saved, gradients, results, device);
  return results;
}

}  // namespace fused_rope
