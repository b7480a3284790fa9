#include "custom_ops/rotate/angles.h"

#include <cmath>

#include "custom_ops/errors.h"

namespace fused_rope {
namespace {

using phi::DataType;
using AngleTensors = std::array<const Tensor*, kAngleInputs>;

void CheckDTypes(const AngleTensors& inputs, const char* lead_name, DataType data) {
  const auto [cos, sin, radians, frequencies, ids] = inputs;
  const DataType real = data == DataType::FLOAT64 ? data : DataType::FLOAT32;
  if (cos) {
    Require<TypeError>(cos->dtype() == data || cos->dtype() == real, "cos must have ", lead_name,
                       "'s dtype, ", data, data == real ? "" : ", or float32", ", got ",
                       cos->dtype());
    Require<TypeError>(sin->dtype() == cos->dtype(), "sin must have the dtype of cos, ",
                       cos->dtype(), ", got ", sin->dtype());
  }
  if (radians) {
    Require<TypeError>(radians->dtype() == real, "radians must be ", real, ", got ",
                       radians->dtype());
  }
  if (frequencies) {
    Require<TypeError>(frequencies->dtype() == DataType::FLOAT64,
                       "frequencies must be float64, got ", frequencies->dtype());
  }
  if (ids) {
    Require<TypeError>(ids->dtype() == DataType::INT32 || ids->dtype() == DataType::INT64,
                       "position_ids must be int32 or int64, got ", ids->dtype());
  }
}

Table TableOf(const Tensor* tensor) {
  if (!tensor) return {};
  const int rank = tensor->dims().size();
  return {DataOf(*tensor), rank == 4 ? StrideOf(*tensor, 0) : 0,
          StrideOf(*tensor, RowDim({tensor->dims()})), StrideOf(*tensor, rank - 1)};
}

Positions PositionsOf(const Tensor* ids, int axes, int64_t offset) {
  if (!ids) return {nullptr, false, axes, 0, 0, 0, offset};
  const int rank = ids->dims().size();
  const auto stride = [&](int from_end) {
    return from_end > rank ? 0 : StrideOf(*ids, rank - from_end);
  };
  return {DataOf(*ids), ids->dtype() == DataType::INT64, axes, stride(3), stride(2), stride(1),
          offset};
}

Angles AnglesOf(const AngleTensors& inputs, const Rotation& rotation, DataType data, int width) {
  const auto [cos, sin, radians, frequencies, ids] = inputs;
  Angles angles{};
  angles.positions = PositionsOf(ids, frequencies ? frequencies->dims()[0] : 1, rotation.offset);
  angles.amplitude = rotation.amplitude;
  if (const Tensor* table = cos ? cos : radians) {
    angles.source = cos ? AngleSource::kCosSin : AngleSource::kRadians;
    angles.cos = TableOf(cos);
    angles.sin = TableOf(sin);
    angles.radians = TableOf(radians);
    angles.table_rows = table->dims()[RowDim({table->dims()})];
    angles.tables_are_wide = table->dtype() != data;
  } else if (frequencies) {
    const int64_t axis_stride = StrideOf(*frequencies, 0), pair_stride = StrideOf(*frequencies, 1);
    Require((angles.positions.axes == 1 || axis_stride == width / 2) &&
                (width <= 2 || pair_stride == 1),
            "frequencies must be contiguous, got strides [", frequencies->strides(), "]");
    angles.source = AngleSource::kFrequencies;
    angles.frequencies = static_cast<const double*>(DataOf(*frequencies));
  } else {
    angles.source = AngleSource::kBase;
    angles.log2_ratio = -2 * std::log2(rotation.base) / width;
  }
  return angles;
}

}  // namespace

Angles CheckedAngles(const Tensor& lead, const char* lead_name, const Tensor* inputs,
                     const Rotation& rotation, int width) {
  AngleTensors present;
  for (int i = 0; i < kAngleInputs; ++i) {
    present[i] = IfPresent(inputs[i]);
    if (present[i]) RequireOnDeviceOf(lead, lead_name, *present[i], kAngleInputNames[i]);
  }
  CheckDTypes(present, lead_name, lead.dtype());
  return AnglesOf(present, rotation, lead.dtype(), width);
}

}  // namespace fused_rope
