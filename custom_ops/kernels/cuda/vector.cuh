// Consecutive elements that move in as few memory instructions as their size allows.
#pragma once

#include <tuple>
#include <type_traits>

#include "custom_ops/kernels/cuda/launch.cuh"

namespace fused_rope::cuda {

template <typename T, int kWidth>
constexpr int kVectorAlignment =
    sizeof(T) * kWidth < kVectorBytes ? sizeof(T) * kWidth : kVectorBytes;

template <typename T, int kWidth, bool kTwoPerWord = (sizeof(T) == 2 && kWidth > 1)>
struct alignas(kVectorAlignment<T, kWidth>) Vector {
  using Real = RealFor<T>;
  T elements[kWidth];

  __device__ Real operator[](int i) const { return static_cast<Real>(elements[i]); }

  __device__ void Negate() {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) elements[i] = static_cast<T>(-(*this)[i]);
  }

  // From a, b, c, d to a, a, b, b.
  __device__ void DoubleFirstHalf() {
#pragma unroll
    for (int i = kWidth - 1; i > 0; --i) elements[i] = elements[i / 2];
  }

  // Zeroes each element for whose index `keeps` is false.
  template <typename Keeps>
  __device__ void KeepOnly(const Keeps& keeps) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) elements[i] = keeps(i) ? elements[i] : T{};
  }

  __device__ static Vector Rounded(const Real* values) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.elements[i] = static_cast<T>(values[i]);
    return result;
  }
};

// 16-bit elements stay two to a register until they are used, and are rounded two at a time.
template <typename T, int kWidth>
struct alignas(kVectorAlignment<T, kWidth>) Vector<T, kWidth, true> {
  uint32_t words[kWidth / 2];

  __device__ float operator[](int i) const {
    const uint32_t word = words[i / 2];
    if constexpr (std::is_same_v<T, __half>) {
      return i % 2 ? __high2float(BitCast<__half2>(word)) : __low2float(BitCast<__half2>(word));
    } else {
      return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
    }
  }

  __device__ void Negate() {
#pragma unroll
    for (uint32_t& word : words) word ^= 0x80008000u;
  }

  __device__ void DoubleFirstHalf() {
#pragma unroll
    for (int i = kWidth / 2 - 1; i >= 0; --i) {
      words[i] = __byte_perm(words[i / 2], 0, i % 2 ? 0x3232 : 0x1010);
    }
  }

  template <typename Keeps>
  __device__ void KeepOnly(const Keeps& keeps) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (!keeps(i)) words[i / 2] &= i % 2 ? 0x0000ffffu : 0xffff0000u;
    }
  }

  __device__ static Vector Rounded(const float* values) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        result.words[i / 2] = BitCast<uint32_t>(__floats2half2_rn(values[i], values[i + 1]));
      } else {
        result.words[i / 2] = BitCast<uint32_t>(__floats2bfloat162_rn(values[i], values[i + 1]));
      }
    }
    return result;
  }
};

// Booleans are tested where they lie in their words.
template <int kWidth>
struct alignas(kWidth) Vector<bool, kWidth, false> {
  uint32_t words[kWidth / 4];

  __device__ bool operator[](int i) const { return words[i / 4] & 0xffu << i % 4 * 8; }
};

// Computes an address here and once. The compiler would do it again under each access's condition.
template <typename T>
__device__ T* Settled(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Waits here for a word that may have been loaded. A first use after the data's loads would share
// their scoreboard, and so wait for those too. The compiler also forgets what it knew of the word.
__device__ inline uint32_t Arrived(uint32_t word) {
  asm volatile("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(word));  // A move would be optimised away.
  return word;
}

// Keeps a value in registers. ptxas would otherwise work it out again in each round of a loop, but
// it never repeats a shuffle. The whole warp must call this.
template <typename T>
__device__ T Pinned(T value) {
  return __shfl_xor_sync(kWholeWarp, value, 0);
}

// The compiler moves no load or store across this.
__device__ inline void KeepAccessesInOrder() { asm volatile("" ::: "memory"); }

// Runs `body` behind a real branch. The compiler would select between the results of both ways,
// which takes instructions even when the condition is false.
template <typename Body>
__device__ void IfRarely(bool condition, const Body& body) {
  if (!__builtin_expect(condition, false)) return;
  KeepAccessesInOrder();
  body();
}

template <int kBytes>
using AccessType = std::tuple_element_t<(kBytes > 1) + (kBytes > 2) + (kBytes > 4) + (kBytes > 8),
                                        std::tuple<uint8_t, uint16_t, uint32_t, uint2, uint4>>;

// Built-in vector types, because the compiler is free to split the copy of a struct.
template <typename V>
struct Accesses {
  AccessType<alignof(V)> parts[sizeof(V) / alignof(V)];
};

template <int kWidth, typename T>
__device__ Vector<T, kWidth> Load(const T* from) {
  using V = Vector<T, kWidth>;
  Accesses<V> bits;
#pragma unroll
  for (int i = 0; i < sizeof(V) / alignof(V); ++i) {
    bits.parts[i] = reinterpret_cast<const AccessType<alignof(V)>*>(from)[i];
  }
  return BitCast<V>(bits);
}

template <int kWidth, typename T>
__device__ void Store(T* to, const Vector<T, kWidth>& vector) {
  using V = Vector<T, kWidth>;
  const auto bits = BitCast<Accesses<V>>(vector);
#pragma unroll
  for (int i = 0; i < sizeof(V) / alignof(V); ++i) {
    reinterpret_cast<AccessType<alignof(V)>*>(to)[i] = bits.parts[i];
  }
}

// Brings memory to L2, and unlike a load takes no registers meanwhile.
__device__ inline void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// At any alignment. It touches up to a word before and after the vector.
template <int kWidth, typename T>
__device__ Vector<T, kWidth> LoadUnaligned(const T* from) {
  constexpr int kWords = sizeof(Vector<T, kWidth>) / sizeof(uint32_t);
  const uint32_t bytes = reinterpret_cast<uintptr_t>(from) % sizeof(uint32_t);
  const auto* around =
      reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(from) - bytes);
  uint32_t words[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    words[i] = sizeof(T) < 4 ? __funnelshift_r(around[i], around[i + 1], 8 * bytes) : around[i];
  }
  return BitCast<Vector<T, kWidth>>(words);
}

// Element by element, at any alignment, and only those whose bit is set. Loads leave the rest zero.
template <int kWidth, typename T>
__device__ Vector<T, kWidth> LoadSome(const T* from, uint32_t which) {
  using Element = AccessType<sizeof(T)>;
  Element elements[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    elements[i] = which >> i & 1 ? reinterpret_cast<const Element*>(from)[i] : 0;
  }
  return BitCast<Vector<T, kWidth>>(elements);
}

template <int kWidth, typename T>
__device__ void StoreSome(T* to, const Vector<T, kWidth>& vector, uint32_t which) {
  using Element = AccessType<sizeof(T)>;
  const auto bits = BitCast<Vector<Element, kWidth, false>>(vector);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (which >> i & 1) reinterpret_cast<Element*>(to)[i] = bits.elements[i];
  }
}

}  // namespace fused_rope::cuda
