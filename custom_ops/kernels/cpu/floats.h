// A row of float32, which is what the kernels that reduce along a row compute on.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "custom_ops/kernels/cpu/elements.h"

namespace fused_rope::cpu {

using Floats = std::vector<float>;

// Folds term(0) to term(count - 1) in a fixed number of lanes, so that it vectorises and gives the
// same bits on every CPU.
template <typename Term, typename Combine>
float Reduce(size_t count, float identity, const Term& term, const Combine& combine) {
  constexpr size_t kLanes = 32;
  std::array<float, kLanes> lanes;
  lanes.fill(identity);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1  // Unrolled first, it would no longer be a loop to vectorise.
    for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] = combine(lanes[lane], term(i + lane));
  }
  for (; i < count; ++i) lanes[i % kLanes] = combine(lanes[i % kLanes], term(i));
  for (size_t half = kLanes / 2; half > 0; half /= 2) {
    for (size_t lane = 0; lane < half; ++lane)
      lanes[lane] = combine(lanes[lane], lanes[half + lane]);
  }
  return lanes[0];
}

inline float SumOfProducts(const Floats& a, const Floats& b) {
  return Reduce(a.size(), 0, [&](size_t i) { return a[i] * b[i]; }, std::plus{});
}

// `step` is the stride of the elements. The loops for a step of 1 vectorise.
template <typename T>
void WidenStrided(const void* from, int64_t offset, int64_t step, float* to, int64_t count) {
  const T* elements = static_cast<const T*>(from) + offset;
  const auto each = [&](auto by) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(elements[i * by]);
  };
  step == 1 ? each(std::integral_constant<int64_t, 1>{}) : each(step);
}

template <typename T>
void NarrowStrided(const float* from, int64_t count, void* to, int64_t offset, int64_t step) {
  T* elements = static_cast<T*>(to) + offset;
  const auto each = [&](auto by) {
    for (int64_t i = 0; i < count; ++i) Assign(elements[i * by], from[i]);
  };
  step == 1 ? each(std::integral_constant<int64_t, 1>{}) : each(step);
}

template <typename T>
void Widen(const void* from, int64_t offset, Floats& to) {
  WidenStrided<T>(from, offset, 1, to.data(), to.size());
}

template <typename T>
void Narrow(const Floats& from, void* to, int64_t offset) {
  NarrowStrided<T>(from.data(), from.size(), to, offset, 1);
}

}  // namespace fused_rope::cpu
