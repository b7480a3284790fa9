// How the rotating kernels number their tokens and slots, and which instance of them runs.
#pragma once

#include "custom_ops/kernels/cuda/coefficients.cuh"
#include "custom_ops/kernels/cuda/divider.cuh"
#include "custom_ops/kernels/cuda/slot.cuh"

namespace fused_rope::cuda {

constexpr int kBlockThreads = 128;   // Larger blocks hold an SM's registers while they drain.
constexpr int kMaxBlockTokens = 64;  // CUDA's limit on blockDim.z.

// Tokens in the order of memory.
struct TokenOrder {
  uint32_t count;
  Divider inner;
  bool seq_is_outermost;

  // The first `seq` of each batch.
  template <typename Params>
  static TokenOrder Of(const Params& params, int64_t seq) {
    const bool seq_is_outermost = params.SeqIsOutermost();
    return {static_cast<uint32_t>(params.batch * seq),
            Divider(seq_is_outermost ? params.batch : seq), seq_is_outermost};
  }

  __device__ Token Locate(uint32_t index) const {
    const uint32_t outer = inner.Quotient(index), within = inner.Remainder(index);
    return seq_is_outermost ? Token{within, outer} : Token{outer, within};
  }
};

// If so, batches should take turns with short stretches of the sequence, to find the tables in L2.
template <typename Params>
bool BatchesShareTables(const Params& params) {
  const Angles& angles = params.angles;
  const Table& table = angles.source == AngleSource::kCosSin ? angles.cos : angles.radians;
  return angles.ReadsTables() && table.batch_stride == 0 && params.batch > 1 &&
         !params.SeqIsOutermost();
}

// A head's slots: first those of the rotary window, then those of what lies outside it.
struct SlotMap {
  uint32_t start;
  uint32_t pairs;
  uint32_t outside;
  uint32_t rotated;
  uint32_t count;

  static SlotMap Of(uint32_t start, uint32_t rotary_dim, uint32_t outside, uint32_t width) {
    const uint32_t rotated = CeilDiv(rotary_dim, 2 * width);
    return {start, rotary_dim / 2, outside, rotated, rotated + CeilDiv(outside, 2 * width)};
  }

  // Where in the head the slot's two vectors start. If an odd number of vectors lie outside the
  // window, the last slot holds the same one twice.
  template <typename Layout>
  __device__ uint2 Elements(uint32_t slot) const {
    if (slot < rotated) {
      const uint2 columns = Layout::Columns(slot, pairs);
      return {start + columns.x, start + columns.y};
    }
    const uint32_t first = (slot - rotated) * Layout::kWidth;
    const uint32_t apart = (count - rotated) * Layout::kWidth;
    const uint32_t second = first + apart < outside ? first + apart : first;
    return {first < start ? first : first + 2 * pairs,
            second < start ? second : second + 2 * pairs};
  }

  // Which element the slot prefetches. In order, as half a head may end within a sector of L2.
  template <typename Layout>
  __device__ uint32_t Prefetched(uint32_t slot) const {
    return min(slot * 2 * Layout::kWidth, 2 * pairs + outside - 1) + (outside ? 0 : start);
  }

  // Likewise for a slot of half pairing, in a head that has those same pairs side by side.
  template <typename Layout>
  __device__ uint2 AdjacentElements(uint32_t slot) const {
    const uint32_t first = start + 2 * slot * Layout::kWidth;
    return slot < rotated ? uint2{first, first + Layout::kWidth} : Elements<Layout>(slot);
  }
};

template <typename T, typename Layout, typename Body>
void WithCoefficients(const Angles& angles, Body&& body) {
  if (angles.source != AngleSource::kCosSin) {
    body(Layout{}, TypeTag<ComputedCoefficients<T, Layout>>{});
  } else if (angles.tables_are_wide) {
    body(Layout{}, TypeTag<TableCoefficients<RealFor<T>, Layout>>{});
  } else {
    body(Layout{}, TypeTag<TableCoefficients<T, Layout>>{});
  }
}

// Calls `body` with a SlotLayout and the TypeTag of its coefficients.
template <typename T, int kWidth, typename Params, typename Body>
void WithSlotsOf(const Params& params, Body&& body) {
  if (params.pairing == Pairing::kHalf) {
    WithCoefficients<T, SlotLayout<kWidth, Pairing::kHalf>>(params.angles, body);
  } else {
    WithCoefficients<T, SlotLayout<kWidth, Pairing::kAdjacent>>(params.angles, body);
  }
}

// Likewise with the widest vectors that fit, from 16 bytes down to kLeastBytes, or else with single
// elements. `data_fits` is asked about each width as an integral_constant.
template <typename T, int kLeastBytes, int kWidth = kMaxAccessBytes / sizeof(T), typename Params,
          typename Fits, typename Body>
void WithWidestSlots(const Params& params, Fits&& data_fits, Body&& body) {
  if constexpr (kWidth > 1) {
    constexpr int kNarrower = kWidth * sizeof(T) > kLeastBytes ? kWidth / 2 : 1;
    const int unbroken = params.rotary_dim / (params.pairing == Pairing::kHalf ? 2 : 1);
    if ((params.head_dim | params.rotary_start | unbroken) % kWidth != 0 ||
        !TablesAreAligned<T, kWidth>(params.angles) ||
        !data_fits(std::integral_constant<int, kWidth>{})) {
      return WithWidestSlots<T, kLeastBytes, kNarrower>(params, data_fits, body);
    }
  }
  WithSlotsOf<T, kWidth>(params, body);
}

}  // namespace fused_rope::cuda
