// The rotation of contiguous bfloat16, two elements to a word. Masks and shifts then widen and
// narrow them, where a loop over single elements spends most of its time on shuffles.
#pragma once

#include "custom_ops/kernels/cpu/coefficients.h"

namespace fused_rope::cpu {

class WordRotation {
 public:
  // With half pairing, an odd number of pairs would leave a word with an element of each half.
  static bool Serves(const Work& work) {
    return !work.from_adjacent && (work.pairing == Pairing::kAdjacent || work.rotary_dim % 4 == 0);
  }

  explicit WordRotation(const Work& work)
      : pairing_(work.pairing), words_(work.rotary_dim / 2), factors_(4 * words_) {}

  void Take(const Coefficients<float>& coefficients) {
    const float *own = coefficients.own(), *partner = coefficients.partner();
    float* const factors = factors_.data();
#pragma GCC ivdep
    for (int64_t i = 0, words = words_; i < words; ++i) {
      factors[i] = Plain(own[2 * i]);
      factors[i + words] = Plain(partner[2 * i]);
      factors[i + 2 * words] = Plain(own[2 * i + 1]);
      factors[i + 3 * words] = Plain(partner[2 * i + 1]);
    }
  }

  // As Coefficients::Apply.
  void Apply(const BFloat16* in, BFloat16* out, UnitStep, UnitStep) const {
    const auto read = [&](int64_t i) {
      uint32_t word;
      std::memcpy(&word, in + 2 * i, sizeof(word));
      return word;
    };
    const float* const factors = factors_.data();
    const int64_t words = words_;
    const auto rotate = [&](int64_t i, uint32_t word, float partner_of_low, float partner_of_high) {
      const float low = Low(word) * factors[i] + partner_of_low * factors[i + words];
      const float high =
          High(word) * factors[i + 2 * words] + partner_of_high * factors[i + 3 * words];
      word = InHighHalf(low) >> 16 | (InHighHalf(high) & kHighHalf);
      std::memcpy(static_cast<void*>(out + 2 * i), &word, sizeof(word));
    };
    if (pairing_ == Pairing::kAdjacent) {
#pragma GCC ivdep
      for (int64_t i = 0; i < words; ++i) rotate(i, read(i), High(read(i)), Low(read(i)));
    } else {
#pragma GCC ivdep
      for (int64_t i = 0, half = words / 2; i < half; ++i) {
        const uint32_t a = read(i), b = read(i + half);
        rotate(i, a, Low(b), High(b));
        rotate(i + half, b, Low(a), High(a));
      }
    }
  }

 private:
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  static constexpr uint32_t kHighHalf = 0xffff0000;

  static float Low(uint32_t word) { return BitCast<float>(word << 16); }
  static float High(uint32_t word) { return BitCast<float>(word & kHighHalf); }

  // Rounds to nearest and ties to even. It needs no case for NaN, which could carry into the sign,
  // because no NaN here has bits in its low half: the data is bfloat16, and Plain clears a
  // factor's.
  static uint32_t InHighHalf(float value) {
    const auto bits = BitCast<uint32_t>(value);
    return bits + 0x7fff + (bits >> 16 & 1);
  }
  static float Plain(float factor) { return factor != factor ? NAN : factor; }

  const Pairing pairing_;
  const int64_t words_;
  std::vector<float> factors_;  // Own and partner for the low elements, then for the high ones.
};

}  // namespace fused_rope::cpu
