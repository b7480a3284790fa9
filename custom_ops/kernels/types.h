// Element types and addressing, shared by the CPU and CUDA kernels.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#ifdef __CUDACC__
#define FUSED_ROPE_INLINE __host__ __device__ __forceinline__
#else
#define FUSED_ROPE_INLINE inline
#endif

#if defined(__CUDA_ARCH__)
#define FUSED_ROPE_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)  // Its host pass knows neither spelling.
#define FUSED_ROPE_UNROLL
#else
#define FUSED_ROPE_UNROLL _Pragma("GCC unroll 16")
#endif

struct CUstream_st;  // What cudaStream_t points to.

namespace fused_rope {

enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

// The type that arithmetic on elements of type T is done in.
template <typename T>
using RealFor = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
struct TypeTag {
  using Type = T;
};

// Calls `body` with the TypeTag of `dtype`. Each back end brings its own 16-bit types.
template <typename Float16, typename BFloat16, typename Body>
auto DispatchDType(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(TypeTag<Float16>{});
  if (dtype == DType::kBFloat16) return body(TypeTag<BFloat16>{});
  if (dtype == DType::kFloat32) return body(TypeTag<float>{});
  return body(TypeTag<double>{});
}

// For the kernels that compute in float32 only, and never get float64.
template <typename Float16, typename BFloat16, typename Body>
auto DispatchUpToFloat32(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(TypeTag<Float16>{});
  if (dtype == DType::kBFloat16) return body(TypeTag<BFloat16>{});
  return body(TypeTag<float>{});
}

// Gives float32 scratch on the kernels' device, which lives until the work is done.
using Scratch = std::function<float*(int64_t count)>;

template <typename To, typename From>
FUSED_ROPE_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <typename Int>
FUSED_ROPE_INLINE constexpr Int CeilDiv(Int n, Int d) {
  return (n + d - 1) / d;
}

FUSED_ROPE_INLINE uint32_t Min(uint32_t a, uint32_t b) { return a < b ? a : b; }

// Narrow coordinates halve the instructions that an address costs. Offsets are still 64-bit.
constexpr int64_t kMaxTokens = INT32_MAX;
struct Token {
  uint32_t batch;
  uint32_t seq;
};

// In elements. A layout or a view is nothing but a choice of these.
struct Strides {
  int64_t batch;
  int64_t seq;
  int64_t head;
  int64_t element;
  int64_t group = 0;  // Between groups of heads, where a part has several.

  FUSED_ROPE_INLINE int64_t OfToken(Token token) const {
    return token.batch * batch + token.seq * seq;
  }
  // Of a head in the first group.
  FUSED_ROPE_INLINE int64_t Offset(Token token, uint32_t head_index) const {
    return OfToken(token) + head_index * head;
  }
  FUSED_ROPE_INLINE int64_t OfHead(uint32_t index, uint32_t heads_per_group) const {
    if (index < heads_per_group) return index * head;
    return index / heads_per_group * group + index % heads_per_group * head;
  }
};

}  // namespace fused_rope
