// Division by a number known at launch, as a multiplication and a shift.
#pragma once

#include "custom_ops/kernels/types.h"

namespace fused_rope::plan {

// Granlund and Montgomery's round-up method: exact for operands below 2^31.
class alignas(8) Divider {
 public:
  Divider() = default;
  explicit Divider(uint32_t divisor) : negated_(-divisor), divisor_(divisor) {
    while ((1u << shift_) < divisor) ++shift_;
    multiplier_ = (uint64_t{(1u << shift_) - divisor} << 32) / divisor + 1;
  }

  FUSED_ROPE_INLINE uint32_t Quotient(uint32_t n) const {
#ifdef __CUDA_ARCH__
    return (__umulhi(n, multiplier_) + n) >> shift_;
#else
    return (static_cast<uint32_t>(uint64_t{n} * multiplier_ >> 32) + n) >> shift_;
#endif
  }
  FUSED_ROPE_INLINE uint32_t Remainder(uint32_t n) const { return n + Quotient(n) * negated_; }
  FUSED_ROPE_INLINE uint32_t divisor() const { return divisor_; }

 private:
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
  uint32_t negated_ = ~0u;  // Spares each remainder an instruction.
  uint32_t divisor_ = 1;
};

}  // namespace fused_rope::plan
