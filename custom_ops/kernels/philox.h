// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
// It has no state: random bits are a function of a key and a counter.
#pragma once

#include "custom_ops/kernels/types.h"

namespace fused_rope {

struct PhiloxBlock {
  uint32_t x, y, z, w;
};

FUSED_ROPE_INLINE uint32_t MultiplyHigh(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return uint64_t{a} * b >> 32;
#endif
}

FUSED_ROPE_INLINE PhiloxBlock Philox(PhiloxBlock block, uint64_t key) {
  constexpr uint32_t kForX = 0xD2511F53, kForZ = 0xCD9E8D57;
  uint32_t low_key = key, high_key = key >> 32;
  FUSED_ROPE_UNROLL
  for (int round = 0; round < 10; ++round) {
    block = {MultiplyHigh(kForZ, block.z) ^ block.y ^ low_key, kForZ * block.z,
             MultiplyHigh(kForX, block.x) ^ block.w ^ high_key, kForX * block.x};
    low_key += 0x9E3779B9;
    high_key += 0xBB67AE85;
  }
  return block;
}

}  // namespace fused_rope
