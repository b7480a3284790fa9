// The inputs that give an op its angles, and the one reader of those that are tables.
#pragma once

#include "custom_ops/ops/walk.h"

namespace fused_rope {

// T is Input or Tensor, and null is one that was left out. With none of the first four, angles
// come from the base.
template <typename T>
struct AngleInputs {
  const T* cos = nullptr;
  const T* sin = nullptr;          // It has the shape of cos.
  const T* radians = nullptr;      // A table in place of cos and sin.
  const T* frequencies = nullptr;  // float64 [axes, width / 2].
  const T* ids = nullptr;          // [seq], [1 or batch, seq], or [axes, 1 or batch, seq].

  const T* table() const { return cos ? cos : radians; }
};

// For an op that takes no tables, and whose last two inputs are those.
template <typename T>
AngleInputs<T> FrequenciesAndIds(const std::vector<T>& inputs) {
  return {nullptr, nullptr, nullptr, IfGiven(inputs.end()[-2]), IfGiven(inputs.back())};
}

// `walk` names the tables' own dimensions, and they have `rows` along its sequence. `data` is the
// dtype of what they rotate.
inline Angles ReadTables(const AngleInputs<Tensor>& inputs, const Walk& walk, int64_t rows,
                         DataType data) {
  const auto read = [&](const Tensor* table) {
    const View view = table ? walk.ViewOf(*table) : View{};
    return Table{view.data, view.strides.batch, view.strides.seq, view.strides.element};
  };
  const bool are_wide = inputs.table()->dtype() != data;
  Angles angles = Angles::OfTables(read(inputs.cos), read(inputs.sin), rows, are_wide);
  angles.radians = read(inputs.radians);
  if (inputs.radians) angles.source = AngleSource::kRadians;
  return angles;
}

// For a table with a row for each position: [rows, width], or [1 or batch, rows, ..., width].
inline Walk WalkOfRows(const Shape& table) {
  return table.rank() <= 2 ? Walk{kNoDim, 0, kNoDim} : Walk{0, 1, kNoDim};
}

}  // namespace fused_rope
