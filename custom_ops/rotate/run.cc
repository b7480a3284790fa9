#include "custom_ops/rotate/run.h"

#include <algorithm>

#include "custom_ops/device.h"
#include "custom_ops/errors.h"
#include "custom_ops/rotate/angles.h"
#include "custom_ops/rotate/overlap.h"

namespace fused_rope {
namespace {

size_t OperandCount(const std::vector<Tensor>& inputs) { return inputs.size() - kAngleInputs; }

Strides StridesOf(const Tensor& tensor, const Layout& layout) {
  return {layout.batch < 0 ? 0 : StrideOf(tensor, layout.batch), StrideOf(tensor, layout.seq),
          StrideOf(tensor, layout.heads), StrideOf(tensor, layout.rank - 1)};
}

// Everything but where the results go.
RotateParams CheckedParams(const std::vector<Tensor>& inputs, const Rotation& rotation) {
  const int width = RotationShapes(ShapesOf(inputs)).Check(rotation);

  const Tensor& q = inputs[0];
  const Layout& layout = rotation.layout;
  RotateParams params{};
  params.dtype = FloatingDType(q, "q");
  for (size_t i = 0; i < OperandCount(inputs); ++i) {
    const Tensor& x = inputs[i];
    Require<TypeError>(x.dtype() == q.dtype(), kOperandNames[i], " must have q's dtype, ",
                       q.dtype(), ", got ", x.dtype());
    RequireOnDeviceOf(q, "q", x, kOperandNames[i]);
    params.operands[i].in = DataOf(x);
    params.operands[i].in_strides = StridesOf(x, layout);
    params.operands[i].heads = x.numel() == 0 ? 0 : x.dims()[layout.heads];
  }

  params.batch = layout.BatchOf({q.dims()});
  params.seq = q.dims()[layout.seq];
  params.head_dim = q.dims()[layout.rank - 1];
  params.angles = CheckedAngles(q, "q", &inputs[OperandCount(inputs)], rotation, width);
  params.pairing = rotation.pairing;
  params.rotary_start = rotation.rotary_start;
  params.rotary_dim = width;
  params.transposed = rotation.transposed;
  return params;
}

void CheckIdsHaveRows(const RotateParams& params) {
  for (uint32_t batch = 0; batch < params.batch; ++batch) {
    for (uint32_t seq = 0; seq < params.seq; ++seq) {
      const int64_t row = params.angles.positions.At({batch, seq});
      Require(params.angles.HasRow(row), "position_ids must be in [0, ", params.angles.table_rows,
              "), the rows of the tables, got ", row, " at batch ", batch, ", token ", seq);
    }
  }
}

void Launch(const RotateParams& params, const Device& device) {
  const auto has_heads = [](const Operand& operand) { return operand.heads > 0; };
  if (std::none_of(std::begin(params.operands), std::end(params.operands), has_heads)) return;
  // Reading a GPU's ids would make the host wait, so there the kernel checks them.
  if (!device.is_gpu() && params.angles.ReadsTables() && params.angles.positions.ids) {
    CheckIdsHaveRows(params);
  }
  device.Run(params);
}

}  // namespace

std::vector<Tensor> Rotate(const std::vector<Tensor>& inputs, const Rotation& rotation) {
  RotateParams params = CheckedParams(inputs, rotation);
  const Device device(inputs[0], "q");
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < OperandCount(inputs); ++i) {
    Tensor out = Allocate(inputs[i].dims(), inputs[i].dtype(), inputs[0].place());
    params.operands[i].out = const_cast<void*>(DataOf(out));
    params.operands[i].out_strides = StridesOf(out, rotation.layout);
    outputs.push_back(std::move(out));
  }
  Launch(params, device);
  return outputs;
}

void RotateInPlace(const std::vector<Tensor>& inputs, const Rotation& rotation) {
  RotateParams params = CheckedParams(inputs, rotation);
  params.in_place = true;
  for (size_t i = 0; i < OperandCount(inputs); ++i) {
    Require(ElementsAreDistinct(inputs[i]), kOperandNames[i],
            " must not overlap itself to be rotated in place, got strides [", inputs[i].strides(),
            "] for shape ", Shape{inputs[i].dims()});
    for (size_t j = 0; j < i; ++j) {
      Require(ElementsAreDistinct(inputs[j], inputs[i]), kOperandNames[i], " must not overlap ",
              kOperandNames[j], " to be rotated in place, got views that may share memory");
    }
    params.operands[i].out = const_cast<void*>(params.operands[i].in);
    params.operands[i].out_strides = params.operands[i].in_strides;
  }
  Launch(params, Device(inputs[0], "q"));
}

std::vector<Tensor> RotateGradients(const std::vector<Tensor>& inputs, const Rotation& rotation,
                                    const std::vector<int>& heads) {
  const size_t count = OperandCount(inputs);
  const auto arrived = [&](size_t i) {
    return inputs[i].defined() && inputs[i].dims().size() == rotation.layout.rank &&
           (inputs[i].initialized() || inputs[i].numel() == 0);
  };
  std::vector<Tensor> present;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i >= count || arrived(i)) present.push_back(inputs[i]);
  }
  Require(present.size() > kAngleInputs, "one of the outputs must have a gradient, got none");
  std::vector<Tensor> outputs = Rotate(present, rotation);

  const Tensor& like = present[0];
  for (size_t i = 0; i < count; ++i) {
    if (arrived(i)) continue;
    Require(heads.size() == count && heads[i] >= 0, "heads must hold each operand's head count");
    common::DDim dims = like.dims();
    dims[rotation.layout.heads] = heads[i];
    outputs.insert(outputs.begin() + i, Zeros(dims, like));
  }
  return outputs;
}

}  // namespace fused_rope
