// An op's attributes: each is a name and the member that holds its value.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "custom_ops/kernels/types.h"

namespace fused_rope {

// How a program stores each type: Paddle's name for it, and the type that Paddle passes.
template <typename T>
struct Stored;

template <typename T>
struct StoredAsItIs {
  using Type = T;
  static constexpr char kSuffix[] = "";
  static const T& Of(const T& value) { return value; }
  static const T& Value(const T& stored) { return stored; }
};

// clang-format off
template <> struct Stored<bool> : StoredAsItIs<bool> { static constexpr char kName[] = "bool"; };
template <> struct Stored<int> : StoredAsItIs<int> { static constexpr char kName[] = "int"; };
template <> struct Stored<int64_t> : StoredAsItIs<int64_t> { static constexpr char kName[] = "int64_t"; };
template <> struct Stored<float> : StoredAsItIs<float> { static constexpr char kName[] = "float"; };
template <> struct Stored<std::string> : StoredAsItIs<std::string> { static constexpr char kName[] = "std::string"; };
template <> struct Stored<std::vector<int>> : StoredAsItIs<std::vector<int>> { static constexpr char kName[] = "std::vector<int>"; };
// clang-format on

// Paddle has no float64 attribute that works in static programs, so `x` is stored as `x_bits`.
template <>
struct Stored<double> : Stored<int64_t> {
  static constexpr char kSuffix[] = "_bits";
  static int64_t Of(double value) { return BitCast<int64_t>(value); }
  static double Value(int64_t stored) { return BitCast<double>(stored); }
};

struct Attribute {
  const char* name;
  std::variant<bool*, int*, int64_t*, float*, double*, std::string*, std::vector<int>*> member;

  // Calls `body` with the member, and with the Stored of its type.
  template <typename Body>
  auto Visit(Body&& body) const {
    return std::visit([&](auto* x) { return body(*x, Stored<std::decay_t<decltype(*x)>>{}); },
                      member);
  }

  std::string StoredName() const {
    return Visit([&](auto&, auto stored) { return std::string(name) + stored.kSuffix; });
  }

  std::string Declaration() const {
    return Visit([&](auto&, auto stored) { return StoredName() + ": " + stored.kName; });
  }
};

using Attributes = std::vector<Attribute>;

}  // namespace fused_rope
