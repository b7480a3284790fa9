// Which elements dropout keeps: a function of a seed and their coordinates, and of nothing else.
// So the CPU and the GPU agree, backward needs no stored mask, and a shard draws its part of the
// mask that the whole tensor would get.
#pragma once

#include <cmath>

#include "custom_ops/kernels/philox.h"

namespace fused_rope {

constexpr int kKeysPerDraw = 8;

// Where a row lies in the whole tensor. Causal masks align to the last query, so it counts from it.
struct RowPlace {
  uint32_t batch;
  uint32_t head;
  uint32_t later_queries;
};

struct Dropout {
  bool active;
  uint32_t last_dropped;  // The highest draw that drops.
  float boost;            // What the kept elements are multiplied by.

  static Dropout Of(double p) {
    if (p == 0) return {false, 0, 1};
    return {true, static_cast<uint32_t>(std::ceil(p * 0x1p32) - 1),
            static_cast<float>(p < 1 ? 1 / (1 - p) : 0)};
  }

  // Shifts kKeysPerDraw bits into `bits`. Bit i says whether key kKeysPerDraw * draw + i is kept.
  // A word serves two keys, the second with its halves swapped: each has 32 bits to meet p with,
  // and those that the other leads with only break ties.
  FUSED_ROPE_INLINE uint32_t Kept(uint64_t seed, RowPlace row, uint32_t draw,
                                  uint32_t bits = 0) const {
    const PhiloxBlock block = Philox({draw, row.later_queries, row.head, row.batch}, seed);
    const uint32_t words[] = {block.w, block.z, block.y, block.x};
    FUSED_ROPE_UNROLL
    for (const uint32_t word : words) bits = ShiftIn(ShiftIn(bits, word << 16 | word >> 16), word);
    return bits;
  }

 private:
  FUSED_ROPE_INLINE uint32_t ShiftIn(uint32_t bits, uint32_t drawn) const {
#ifdef __CUDA_ARCH__  // As a carry: two instructions, where the compiler finds three.
    asm("{ .reg .u32 unused; add.cc.u32 unused, %1, %2; addc.u32 %0, %0, %0; }"
        : "+r"(bits)
        : "r"(drawn), "r"(~last_dropped));
    return bits;
#else
    return 2 * bits + (drawn > last_dropped);
#endif
  }
};

// A call's seed, from the one block of its generator's stream that it has reserved.
constexpr uint64_t kOffsetsPerSeed = 4;
inline uint64_t SeedOfCall(uint64_t generator_seed, uint64_t offset) {
  const uint64_t index = CeilDiv(offset, kOffsetsPerSeed);
  const PhiloxBlock block = Philox(
      {static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32), 0, 0}, generator_seed);
  return uint64_t{block.y} << 32 | block.x;
}

}  // namespace fused_rope
