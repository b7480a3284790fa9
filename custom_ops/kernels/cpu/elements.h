// The narrow types, converted without branches so that loops over them vectorise.
#pragma once

#include "custom_ops/kernels/types.h"

namespace fused_rope::cpu {

// A mask, because compilers turn `?:` around floating-point work back into a branch.
inline uint32_t Select(bool condition, uint32_t if_true, uint32_t if_false) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

constexpr uint32_t kSignBit = 0x80000000;
constexpr int32_t kInfinityBits = 0x7f800000;

// Drops the low kDropped bits, rounding to nearest and ties to even.
template <int kDropped>
uint32_t RoundBits(uint32_t bits) {
  return (bits + (1u << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped;
}

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    bits = Select(value != value, 0x7fc0, RoundBits<16>(BitCast<uint32_t>(value)));
  }
  explicit operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  explicit Float16(float value) {
    const uint32_t sign = (BitCast<uint32_t>(value) & kSignBit) >> 16;
    const int32_t magnitude = BitCast<uint32_t>(value) & ~kSignBit;
    // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
    uint32_t result = RoundBits<13>(magnitude - kBiasDifference);
    result = Select(magnitude < BitCast<int32_t>(0x1p-14f), subnormal, result);
    result = Select(magnitude >= BitCast<int32_t>(0x1p16f), 0x7c00, result);
    bits = sign | Select(magnitude > kInfinityBits, 0x7e00, result);
  }

  explicit operator float() const {
    const int32_t magnitude = bits & 0x7fff;
    uint32_t result = (magnitude << 13) + kBiasDifference;
    result = Select(magnitude < 0x0400, BitCast<uint32_t>(magnitude * 0x1p-24f), result);
    result = Select(magnitude >= 0x7c00, result | kInfinityBits, result);
    return BitCast<float>(result | ((uint32_t{bits} << 16) & kSignBit));
  }

 private:
  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;
};

// E4M3, which has no infinity: it saturates at 448. It is only ever written.
struct Float8 {
  uint8_t bits;

  explicit Float8(float value) {
    const uint32_t sign = (BitCast<uint32_t>(value) & kSignBit) >> 24;
    const int32_t magnitude = BitCast<uint32_t>(value) & ~kSignBit;
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(magnitude) + 0x1p14f) - BitCast<uint32_t>(0x1p14f);
    uint32_t result = RoundBits<20>(magnitude - ((127u - 7) << 23));
    result = Select(magnitude < BitCast<int32_t>(0x1p-6f), subnormal, result);
    result = Select(magnitude >= BitCast<int32_t>(448.0f), 0x7e, result);
    bits = sign | Select(magnitude > kInfinityBits, 0x7f, result);
  }
};

using UnitStep = std::integral_constant<int64_t, 1>;  // Known when compiling, so loops vectorise.

// Calls `body` with the stride of some elements, as a UnitStep if it is 1.
template <typename Body>
void WithStep(int64_t step, const Body& body) {
  step == 1 ? body(UnitStep{}) : body(step);
}

// `to = T(value)`, but field by field: GCC does not vectorise the copy of a struct.
template <typename T>
void Assign(T& to, RealFor<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    to = value;
  } else {
    to.bits = T(value).bits;
  }
}

}  // namespace fused_rope::cpu
