// A tensor's extents, as far as they are known: a static program may leave some open.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

#include "paddle/common/ddim.h"

namespace fused_rope {

struct Shape {
  common::DDim dims;

  int rank() const { return dims.size(); }
  int64_t operator[](int dim) const { return dims[dim < 0 ? dim + rank() : dim]; }
};

// An op's inputs, with nullopt for an absent one.
using Shapes = std::vector<std::optional<Shape>>;

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << '[' << shape.dims << ']';
}

inline bool IsKnown(int64_t extent) { return extent >= 0; }
inline bool MayEqual(int64_t a, int64_t b) { return a == b || !IsKnown(a) || !IsKnown(b); }
inline bool MayEqual(const Shape& a, const Shape& b) {
  bool equal = a.rank() == b.rank();
  for (int dim = 0; equal && dim < a.rank(); ++dim) equal = MayEqual(a[dim], b[dim]);
  return equal;
}
inline bool MayBroadcast(int64_t from, int64_t to) { return from == 1 || MayEqual(from, to); }

// None crashes Paddle when it stands beside a distributed tensor, so Python passes a tensor of
// this shape instead. It has five dimensions so that no empty input is mistaken for it.
inline std::optional<Shape> UnlessPlaceholder(const common::DDim& dims) {
  if (dims.size() == 5 && dims == common::DDim{0, 0, 0, 0, 0}) return std::nullopt;
  return Shape{dims};
}

}  // namespace fused_rope
