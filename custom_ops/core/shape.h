// What is known of a tensor before its op runs. A static program may leave some extents open.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "paddle/common/ddim.h"
#include "paddle/phi/common/data_type.h"

namespace fused_rope {

using phi::DataType;

struct Shape {
  common::DDim dims;

  int rank() const { return dims.size(); }
  int64_t operator[](int dim) const { return dims[dim < 0 ? dim + rank() : dim]; }
};

using Shapes = std::vector<Shape>;

struct Input {
  const char* name;  // As the caller knows it.
  bool is_given;     // False for an optional one that was left out.
  Shape shape;
  DataType dtype;  // UNDEFINED for sharding rules and shape inference, which are not told.
};

using Inputs = std::vector<Input>;

inline const Input* IfGiven(const Input& input) { return input.is_given ? &input : nullptr; }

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
inline bool IsPlaceholder(const common::DDim& dims) {
  return dims.size() == 5 && dims == common::DDim{0, 0, 0, 0, 0};
}

}  // namespace fused_rope
