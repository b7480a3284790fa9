// An op's attributes: each is a name and the member that holds its value.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "custom_ops/kernels/types.h"

namespace fused_rope {

// Paddle has no float64 attribute that works in static programs, so `x` is stored as `x_bits`.
inline int64_t AsStored(double value) { return BitCast<int64_t>(value); }

template <typename T>
T AsStored(const T& value) {
  return value;
}

struct Attribute {
  const char* name;
  std::variant<bool*, int*, int64_t*, float*, double*, std::string*, std::vector<int>*> member;

  // Paddle's name for the type that each of those is stored as.
  static constexpr const char* kStoredTypes[] = {
      "bool", "int", "int64_t", "float", "int64_t", "std::string", "std::vector<int>"};

  // Calls `body` with the member.
  template <typename Body>
  auto Visit(Body&& body) const {
    return std::visit([&](auto* x) { return body(*x); }, member);
  }

  std::string StoredName() const {
    return std::string(name) + (std::holds_alternative<double*>(member) ? "_bits" : "");
  }
  std::string Declaration() const { return StoredName() + ": " + kStoredTypes[member.index()]; }
};

using Attributes = std::vector<Attribute>;

}  // namespace fused_rope
