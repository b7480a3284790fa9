// A row of float32, which is what the kernels that reduce along a row compute on.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "custom_ops/kernels/cpu/elements.h"

namespace fused_rope::cpu {

using Floats = std::vector<float>;

// Folds term(0) to term(count - 1) into a fixed number of partial results, and then those. So it
// vectorises, and gives the same bits on every CPU.
template <typename Term, typename Combine>
float Reduce(size_t count, float identity, const Term& term, const Combine& combine) {
  constexpr size_t kPartials = 32;
  std::array<float, kPartials> partial;
  partial.fill(identity);
  size_t i = 0;
  for (; i + kPartials <= count; i += kPartials) {
#pragma GCC unroll 1  // Unrolled first, it would no longer be a loop to vectorise.
    for (size_t j = 0; j < kPartials; ++j) partial[j] = combine(partial[j], term(i + j));
  }
  for (; i < count; ++i) partial[i % kPartials] = combine(partial[i % kPartials], term(i));
  FUSED_ROPE_UNROLL
  for (size_t half = kPartials / 2; half > 0; half /= 2) {
    for (size_t j = 0; j < half; ++j) partial[j] = combine(partial[j], partial[half + j]);
  }
  return partial[0];
}

inline float SumOfProducts(const float* a, const float* b, size_t count) {
  return Reduce(count, 0, [&](size_t i) { return a[i] * b[i]; }, std::plus{});
}

// These read and write `count` elements of type T, which start at `offset` and lie `step` apart.
template <typename T>
void Widen(const void* from, int64_t offset, float* to, int64_t count, int64_t step = 1) {
  const T* elements = static_cast<const T*>(from) + offset;
  WithStep(step, [&](auto by) {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(elements[i * by]);
  });
}

template <typename T>
void Narrow(const float* from, int64_t count, void* to, int64_t offset, int64_t step = 1) {
  T* elements = static_cast<T*>(to) + offset;
  WithStep(step, [&](auto by) {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) Assign(elements[i * by], from[i]);
  });
}

// Likewise for a whole contiguous row of any dtype, which saves a copy of the caller for each.
inline void Widen(DType dtype, const void* from, int64_t offset, float* to, int64_t count) {
  DispatchUpToFloat32<Float16, BFloat16>(
      dtype, [&](auto tag) { Widen<typename decltype(tag)::Type>(from, offset, to, count); });
}

inline void Narrow(DType dtype, const float* from, int64_t count, void* to, int64_t offset) {
  DispatchUpToFloat32<Float16, BFloat16>(
      dtype, [&](auto tag) { Narrow<typename decltype(tag)::Type>(from, count, to, offset); });
}

}  // namespace fused_rope::cpu
