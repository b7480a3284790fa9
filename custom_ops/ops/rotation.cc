#include "custom_ops/ops/rotation.h"

#include <algorithm>
#include <cmath>

namespace fused_rope {
namespace {

constexpr Layout kLayouts[] = {{{0, 1, 2}, "bshd", 4},
                               {{1, 0, 2}, "sbhd", 4},
                               {{0, 2, 1}, "bhsd", 4},
                               {{kNoDim, 0, 1}, "thd", 3}};

constexpr int64_t kMaxOffset = int64_t{1} << 53;  // Beyond this, float64 skips positions.

bool IsWideFloat(DataType dtype) {
  return dtype == DataType::FLOAT32 || dtype == DataType::FLOAT64;
}

int64_t RowsOf(const Shape& table) { return table[WalkOfRows(table).seq]; }

std::string NameOfTables(const AngleInputs<Input>& angles) {
  if (angles.radians) return angles.radians->name;
  return std::string(angles.sin->name) + " and " + angles.cos->name;
}

void CheckSource(const AngleInputs<Input>& angles) {
  const auto [cos, sin, radians, frequencies, ids] = angles;
  Require(!sin || cos, "sin and cos must be given together, got sin without cos");
  Require(!cos || sin, "sin and cos must be given together, got cos without sin");
  const int sources = !!cos + !!radians + !!frequencies;
  Require(sources <= 1, "at most one of cos, radians and frequencies may be given, got ", sources);
  if (cos) RequireSameShape(*cos, *sin);
  if (frequencies) {
    Require(frequencies->shape.rank() == 2 && frequencies->shape[0] != 0, frequencies->name,
            " must have shape [axes, pairs], got ", frequencies->shape);
  }
}

void CheckTables(const Rotation& rotation, const Shape& q, const AngleInputs<Input>& angles) {
  const Shape& table = angles.table()->shape;
  const std::string name = NameOfTables(angles);
  const int64_t batch = rotation.layout.BatchOf(q), seq = q[rotation.layout.seq];
  Require(table.rank() == 2 ||
              (table.rank() == 4 && MayBroadcast(table[0], batch) && MayEqual(table[2], 1)),
          name,
          " must have shape [rows, width] or [1 or batch, rows, 1, width] with batch = ", batch,
          ", got ", table);
  Require(rotation.amplitude == 1, "amplitude must be 1 with tables, got ", rotation.amplitude);
  const int64_t rows = RowsOf(table);
  if (angles.ids || !IsKnown(rows) || seq <= 0) return;
  Require(rotation.offset >= 0, "offset must not be negative with tables, got ", rotation.offset);
  Require(rows >= rotation.offset + seq, name, " must have at least ", rotation.offset + seq,
          " rows, one for each position, got shape ", table);
}

void CheckIds(const Layout& layout, const Shape& q, const AngleInputs<Input>& angles) {
  const Shape& ids = angles.ids->shape;
  const int64_t batch = layout.BatchOf(q), seq = q[layout.seq];
  const int64_t axes = angles.frequencies ? angles.frequencies->shape[0] : 1;
  const int rank = ids.rank();
  const bool agrees = rank >= 1 && rank <= 3 && MayEqual(ids[-1], seq) &&
                      (rank < 2 || MayBroadcast(ids[-2], batch)) &&
                      (rank < 3 || (axes != 1 && MayEqual(ids[0], axes)));
  if (agrees) return;
  const std::string each_axis =
      axes == 1 ? "" : ", or one of the last two for each of " + std::to_string(axes) + " axes";
  Raise(angles.ids->name, " must have shape [", seq, "], [1, ", seq, "] or [", batch, ", ", seq,
        "]", each_axis, ", got ", ids);
}

Positions PositionsOf(const Tensor* ids, int axes, int64_t offset) {
  if (!ids) return {nullptr, false, false, axes, 0, 0, 0, offset};
  const int rank = ids->dims().size();
  const auto stride = [&](int from_end) {
    return from_end > rank ? 0 : StrideOf(*ids, rank - from_end);
  };
  const DataType dtype = ids->dtype();
  return {DataOf(*ids),       phi::SizeOf(dtype) == 8,
          IsWideFloat(dtype), axes,
          stride(3),          stride(2),
          stride(1),          offset};
}

}  // namespace

void Layout::CheckOperand(const Input& x, const Input& q) const {
  Require(x.shape.rank() == rank, x.name, " must have ", rank, " dimensions (", name,
          "), got shape ", x.shape);
  for (int dim = 0; dim < rank; ++dim) {
    Require(dim == heads || MayEqual(x.shape[dim], q.shape[dim]), x.name, " must have ", q.name,
            "'s shape, ", q.shape, ", in all but the number of heads, got ", x.shape);
  }
  Require(std::max(x.shape[heads], x.shape[-1]) <= kMaxHeadExtent, x.name, " must have at most ",
          kMaxHeadExtent, " heads and as many elements in each, got shape ", x.shape);
}

Attributes Rotation::Declare() {
  return {
      {"layout", &layout_name},    {"pairing", &pairing.stored}, {"rotary_start", &rotary_start},
      {"rotary_dim", &rotary_dim}, {"offset", &offset},          {"base", &base},
      {"amplitude", &amplitude}};
}

void Rotation::Parse() {
  const Layout* found = std::find_if(std::begin(kLayouts), std::end(kLayouts),
                                     [&](const Layout& one) { return layout_name == one.name; });
  Require(found != std::end(kLayouts), "layout must be bshd, sbhd, bhsd or thd, got '", layout_name,
          "'");
  layout = *found;
  pairing.Parse(/*may_be_from_adjacent=*/false, /*may_have_suffix=*/false);
  Require(rotary_start >= 0, "rotary_start must not be negative, got ", rotary_start);
  Require(rotary_dim >= 0, "rotary_dim must not be negative, got ", rotary_dim);
  Require(-kMaxOffset <= offset && offset <= kMaxOffset, "offset must be within 2^53, got ",
          offset);
  Require(base > 0 && std::isfinite(base), "base must be positive and finite, got ", base);
  Require(std::isfinite(amplitude), "amplitude must be finite, got ", amplitude);
}

void Rotation::CheckShapes(const Input& q, const AngleInputs<Input>& angles) const {
  const int64_t batch = layout.BatchOf(q.shape), head_dim = q.shape[-1];
  Require(batch <= 0 || q.shape[layout.seq] <= kMaxTokens / batch, q.name, " must have at most ",
          kMaxTokens, " tokens, got shape ", q.shape);
  CheckSource(angles);
  if (angles.table()) CheckTables(*this, q.shape, angles);
  if (angles.ids) CheckIds(layout, q.shape, angles);

  std::string name = q.name;
  int64_t width = IsKnown(head_dim) ? head_dim - rotary_start : -1;
  if (angles.table()) {
    name = NameOfTables(angles);
    width = angles.table()->shape[-1];
  } else if (angles.frequencies) {
    name = angles.frequencies->name;
    width = 2 * angles.frequencies->shape[1];
  } else if (rotary_dim != 0) {
    name = "rotary_dim";
    width = rotary_dim;
  }
  CheckWindow(q, rotary_start, width, name);
  Require(rotary_dim == 0 || MayEqual(width, rotary_dim), name,
          " must have a width of rotary_dim, ", rotary_dim, ", got ", width);
}

Alignment::Labels Rotation::LabelsOfTokens(const Shape& q, const AngleInputs<Input>& angles) const {
  Alignment::Labels labels;
  if (layout.batch != kNoDim) labels[layout.batch] = kBatchLabel;
  const Input* table = angles.table();
  const int64_t seq = q[layout.seq];
  if (angles.ids || (table && IsKnown(seq) && RowsOf(table->shape) == seq)) {
    labels[layout.seq] = kSeqLabel;
  }
  return labels;
}

Alignment::Labels Rotation::LabelsOf(const Input& angle, const Shape& q,
                                     const AngleInputs<Input>& angles) const {
  Alignment::Labels labels;
  if (!angle.is_given || &angle == angles.frequencies) return labels;
  const int rank = angle.shape.rank();
  const bool is_ids = &angle == angles.ids;
  const int batch_dim = is_ids ? rank - 2 : rank - 4;
  if (layout.batch != kNoDim && batch_dim >= 0 && angle.shape[batch_dim] != 1) {
    labels[batch_dim] = kBatchLabel;
  }
  if (is_ids) labels[rank - 1] = kSeqLabel;
  if (!angles.ids && LabelsOfTokens(q, angles).count(layout.seq)) {
    labels[WalkOfRows(angle.shape).seq] = kSeqLabel;
  }
  return labels;
}

Work Rotation::WorkOf(const Tensor& data, const Shape& q, const AngleInputs<Tensor>& inputs) const {
  Work work{};
  work.dtype = DTypeOf(data);
  work.batch = layout.BatchOf(q);
  work.seq = q[layout.seq];
  work.head_dim = q[-1];
  work.pairing = pairing.kind;
  work.rotary_start = rotary_start;

  Angles& angles = work.angles;
  int axes = 1;
  if (inputs.table()) {
    const Shape table{inputs.table()->dims()};
    work.rotary_dim = table[-1];
    angles = ReadTables(inputs, WalkOfRows(table), RowsOf(table), data.dtype());
  } else if (const Tensor* frequencies = inputs.frequencies) {
    axes = frequencies->dims()[0];
    const int64_t pairs = frequencies->dims()[1];
    Require((axes == 1 || StrideOf(*frequencies, 0) == pairs) &&
                (pairs <= 1 || StrideOf(*frequencies, 1) == 1),
            "frequencies must be contiguous, got strides [", frequencies->strides(), "]");
    work.rotary_dim = 2 * pairs;
    angles.source = AngleSource::kFrequencies;
    angles.frequencies = static_cast<const double*>(DataOf(*frequencies));
  } else {
    work.rotary_dim = rotary_dim != 0 ? rotary_dim : work.head_dim - rotary_start;
    angles.source = AngleSource::kBase;
    angles.SetBase(base, work.rotary_dim);
  }
  angles.positions = PositionsOf(inputs.ids, axes, offset);
  angles.amplitude = amplitude;
  return work;
}

void CheckAngleDTypes(const Input& q, const AngleInputs<Input>& angles, bool ids_may_be_real) {
  const auto [cos, sin, radians, frequencies, ids] = angles;
  const DataType real = q.dtype == DataType::FLOAT64 ? q.dtype : DataType::FLOAT32;
  if (cos) {
    Require<TypeError>(cos->dtype == q.dtype || cos->dtype == real, cos->name, " must have ",
                       q.name, "'s dtype, ", q.dtype, q.dtype == real ? "" : ", or float32",
                       ", got ", cos->dtype);
    Require<TypeError>(sin->dtype == cos->dtype, sin->name, " must have the dtype of ", cos->name,
                       ", ", cos->dtype, ", got ", sin->dtype);
  }
  if (radians) {
    Require<TypeError>(radians->dtype == real, radians->name, " must be ", real, ", got ",
                       radians->dtype);
  }
  if (frequencies) {
    Require<TypeError>(frequencies->dtype == DataType::FLOAT64, frequencies->name,
                       " must be float64, got ", frequencies->dtype);
  }
  if (ids && ids_may_be_real && !angles.table()) {
    const bool is_integer = ids->dtype == DataType::INT32 || ids->dtype == DataType::INT64;
    Require<TypeError>(is_integer || IsWideFloat(ids->dtype), ids->name,
                       " must be int32 or int64, or float32 or float64, got ", ids->dtype);
  } else if (ids) {
    RequireInteger(*ids);
  }
}

void RequireSameShape(const Input& cos, const Input& sin) {
  Require(MayEqual(cos.shape, sin.shape), sin.name, " must have the shape of ", cos.name, ", ",
          cos.shape, ", got ", sin.shape);
}

void CheckOperandDTypes(const Inputs& inputs, size_t operands) {
  const Input& q = inputs[0];
  RequireFloating(q);
  for (size_t i = 1; i < operands; ++i) {
    Require<TypeError>(inputs[i].dtype == q.dtype, inputs[i].name, " must have ", q.name,
                       "'s dtype, ", q.dtype, ", got ", inputs[i].dtype);
  }
}

void CheckWindow(const Input& q, int64_t start, int64_t width, const std::string& width_name) {
  const int64_t head_dim = q.shape[-1];
  Require(!IsKnown(head_dim) || start <= head_dim, "rotary_start must lie within head_dim, ",
          head_dim, ", got ", start);
  if (!IsKnown(width)) return;
  Require(width % 2 == 0, width_name, " must have an even width, got ", width);
  Require(!IsKnown(head_dim) || width <= head_dim - start, width_name,
          " must have a width of at most ", head_dim - start, " to fit in ", q.name,
          "'s head_dim, got ", width);
  Require(width > 0 || head_dim <= 0, width_name, " must have a width of at least 2, got 0");
}

}  // namespace fused_rope
