#include "custom_ops/rotate/signature.h"

#include <algorithm>
#include <cmath>

#include "custom_ops/errors.h"

namespace fused_rope {
namespace {

constexpr Layout kLayouts[] = {
    {"bshd", 4, 0, 1, 2}, {"sbhd", 4, 1, 0, 2}, {"bhsd", 4, 0, 2, 1}, {"thd", 3, -1, 0, 1}};

constexpr int64_t kMaxOffset = int64_t{1} << 53;  // Beyond this, float64 skips positions.

void CheckOperands(const std::vector<Shape>& operands, const Layout& layout) {
  const Shape& q = operands[0];
  for (size_t i = 0; i < operands.size(); ++i) {
    const Shape& shape = operands[i];
    const char* name = kOperandNames[i];
    Require(shape.rank() == layout.rank, name, " must have ", layout.rank, " dimensions (",
            layout.name, "), got shape ", shape);
    for (int dim = 0; dim < layout.rank; ++dim) {
      Require(dim == layout.heads || MayEqual(shape[dim], q[dim]), name, " must have q's shape, ",
              q, ", in all but the number of heads, got ", shape);
    }
    Require(std::max(shape[layout.heads], shape[-1]) <= kMaxHeadExtent, name, " must have at most ",
            kMaxHeadExtent, " heads and as many elements in each, got shape ", shape);
  }
  const int64_t batch = layout.BatchOf(q);
  Require(batch <= 0 || q[layout.seq] <= kMaxTokens / batch, "q must have at most ", kMaxTokens,
          " tokens, got shape ", q);
}

void CheckSource(const RotationShapes& shapes) {
  const auto& [cos, sin, radians, frequencies, ids] = shapes.angles;
  Require(!sin || cos, "sin and cos must be given together, got sin without cos");
  Require(!cos || sin, "sin and cos must be given together, got cos without sin");
  const int sources = cos.has_value() + radians.has_value() + frequencies.has_value();
  Require(sources <= 1, "at most one of cos, radians and frequencies may be given, got ", sources);
  if (cos) {
    Require(MayEqual(*cos, *sin), "sin must have the shape of cos, ", *cos, ", got ", *sin);
  }
  if (frequencies) {
    Require(frequencies->rank() == 2 && (*frequencies)[0] != 0,
            "frequencies must have shape [axes, pairs], got ", *frequencies);
  }
}

void CheckTable(const RotationShapes& shapes, const Rotation& rotation, const char* name) {
  const Shape &q = shapes.operands[0], &table = *shapes.table();
  const int64_t batch = rotation.layout.BatchOf(q), seq = q[rotation.layout.seq];
  Require(table.rank() == 2 ||
              (table.rank() == 4 && MayBroadcast(table[0], batch) && MayEqual(table[2], 1)),
          name,
          " must have shape [rows, width] or [1 or batch, rows, 1, width] with batch = ", batch,
          ", got ", table);
  const int64_t rows = table[RowDim(table)];
  if (shapes.angles[kPositionIds] || !IsKnown(rows) || seq <= 0) return;
  Require(rotation.offset >= 0, "offset must not be negative with tables, got ", rotation.offset);
  Require(rows >= rotation.offset + seq, name, " must have at least ", rotation.offset + seq,
          " rows, one for each position, got shape ", table);
}

void CheckIds(const RotationShapes& shapes, const Layout& layout) {
  const Shape &q = shapes.operands[0], &ids = *shapes.angles[kPositionIds];
  const int64_t batch = layout.BatchOf(q), seq = q[layout.seq];
  const int64_t axes = shapes.angles[kFrequencies] ? (*shapes.angles[kFrequencies])[0] : 1;
  const int rank = ids.rank();
  const bool agrees = rank >= 1 && rank <= 3 && MayEqual(ids[-1], seq) &&
                      (rank < 2 || MayBroadcast(ids[-2], batch)) &&
                      (rank < 3 || (axes != 1 && MayEqual(ids[0], axes)));
  if (agrees) return;
  const std::string each_axis =
      axes == 1 ? "" : ", or one of the last two for each of " + std::to_string(axes) + " axes";
  Require(false, "position_ids must have shape [", seq, "], [1, ", seq, "] or [", batch, ", ", seq,
          "]", each_axis, ", got ", ids);
}

int64_t CheckWindow(const RotationShapes& shapes, const Rotation& rotation,
                    const char* table_name) {
  const int64_t head_dim = shapes.operands[0][-1];
  const char* name = "q";
  int64_t width = IsKnown(head_dim) ? head_dim - rotation.rotary_start : -1;
  Require(!IsKnown(head_dim) || width >= 0, "rotary_start must lie within head_dim, ", head_dim,
          ", got ", rotation.rotary_start);
  const int64_t room = width;
  if (shapes.table()) {
    name = table_name;
    width = (*shapes.table())[-1];
  } else if (shapes.angles[kFrequencies]) {
    name = "frequencies";
    width = 2 * (*shapes.angles[kFrequencies])[1];
  } else if (rotation.rotary_dim != 0) {
    name = "rotary_dim";
    width = rotation.rotary_dim;
  }
  if (!IsKnown(width)) return width;
  Require(width % 2 == 0, name, " must have an even width, got ", width);
  Require(!IsKnown(room) || width <= room, name, " must have a width of at most ", room,
          " to fit in q's head_dim, got ", width);
  Require(width > 0 || head_dim <= 0, name, " must have a width of at least 2, got 0");
  Require(rotation.rotary_dim == 0 || rotation.rotary_dim == width, name,
          " must have a width of rotary_dim, ", rotation.rotary_dim, ", got ", width);
  return width;
}

}  // namespace

Rotation Rotation::Parse(const std::string& layout, const std::string& pairing, int rotary_start,
                         int rotary_dim, int64_t offset, int64_t base_bits, int64_t amplitude_bits,
                         bool transposed) {
  const Layout* found = std::find_if(std::begin(kLayouts), std::end(kLayouts),
                                     [&](const Layout& known) { return layout == known.name; });
  Require(found != std::end(kLayouts), "layout must be bshd, sbhd, bhsd or thd, got '", layout,
          "'");
  Require(pairing == "half" || pairing == "adjacent", "pairing must be half or adjacent, got '",
          pairing, "'");
  Require(rotary_start >= 0, "rotary_start must not be negative, got ", rotary_start);
  Require(rotary_dim >= 0, "rotary_dim must not be negative, got ", rotary_dim);
  Require(-kMaxOffset <= offset && offset <= kMaxOffset, "offset must be within 2^53, got ",
          offset);
  const auto base = BitCast<double>(base_bits), amplitude = BitCast<double>(amplitude_bits);
  Require(base > 0 && std::isfinite(base), "base must be positive and finite, got ", base);
  Require(std::isfinite(amplitude), "amplitude must be finite, got ", amplitude);
  const Pairing paired = pairing == "half" ? Pairing::kHalf : Pairing::kAdjacent;
  return {*found, paired, rotary_start, rotary_dim, offset, base, amplitude, transposed};
}

Rotation Rotation::Parse(const std::vector<paddle::any>& attributes) {
  using paddle::any_cast;
  return Parse(any_cast<const std::string&>(attributes.at(0)),
               any_cast<const std::string&>(attributes.at(1)), any_cast<int>(attributes.at(2)),
               any_cast<int>(attributes.at(3)), any_cast<int64_t>(attributes.at(4)),
               any_cast<int64_t>(attributes.at(5)), any_cast<int64_t>(attributes.at(6)),
               any_cast<bool>(attributes.at(7)));
}

RotationShapes::RotationShapes(const Shapes& inputs) {
  Require(inputs.size() > kAngleInputs && inputs.size() <= kAngleInputs + kMaxOperands,
          "expected one to three operands and the five angle inputs, got ", inputs.size(),
          " in all");
  const size_t count = inputs.size() - kAngleInputs;
  for (size_t i = 0; i < count; ++i) {
    Require(inputs[i].has_value(), kOperandNames[i], " must be a tensor that holds data, got none");
    operands.push_back(*inputs[i]);
  }
  std::copy(inputs.begin() + count, inputs.end(), angles.begin());
}

int64_t RotationShapes::Check(const Rotation& rotation) const {
  const char* table_name = angles[kCos] ? "sin and cos" : "radians";
  CheckOperands(operands, rotation.layout);
  CheckSource(*this);
  if (table()) CheckTable(*this, rotation, table_name);
  if (angles[kPositionIds]) CheckIds(*this, rotation.layout);
  Require(!table() || rotation.amplitude == 1, "amplitude must be 1 with tables, got ",
          rotation.amplitude);
  return CheckWindow(*this, rotation, table_name);
}

}  // namespace fused_rope
