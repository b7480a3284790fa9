// A slot in registers. plan/slots.h says which elements it has.
#pragma once

#include "custom_ops/kernels/cuda/vector.cuh"

namespace fused_rope::cuda {

template <typename T, int kWidth>
struct Slot {
  Vector<T, kWidth> first, second;

  __device__ RealFor<T> operator[](int i) const {
    return i < kWidth ? first[i] : second[i - kWidth];
  }

  // Only single elements may be strided.
  __device__ static Slot Read(const T* from, Starts at, int64_t element_stride) {
    const int64_t step = kWidth == 1 ? element_stride : 1;
    return {Load<kWidth>(from + at.first * step), Load<kWidth>(from + at.second * step)};
  }
  __device__ void Write(T* to, Starts at, int64_t element_stride) const {
    const int64_t step = kWidth == 1 ? element_stride : 1;
    Store(to + at.first * step, first);
    Store(to + at.second * step, second);
  }

  __device__ void Widen(RealFor<T> (&values)[2 * kWidth]) const {
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) values[i] = (*this)[i];
  }
  __device__ static Slot Rounded(const RealFor<T> (&values)[2 * kWidth]) {
    return {Vector<T, kWidth>::Rounded(values), Vector<T, kWidth>::Rounded(values + kWidth)};
  }
};

}  // namespace fused_rope::cuda
