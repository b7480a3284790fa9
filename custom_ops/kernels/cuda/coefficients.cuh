// The cosines and sines of one slot of one token, from any angle source.
//
// A thread calls Fetch if its slot rotates, then Finish, and reads pairs by index. Fetch only
// starts loads or computes, so it can hide behind the wait for the data.
#pragma once

#include <cmath>

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/cuda/slot.cuh"
#include "custom_ops/kernels/cuda/trigonometry.cuh"

namespace fused_rope::cuda {

template <typename Entry>
__device__ const Entry* RowOf(const Table& table, Token token, int64_t row) {
  return Settled(static_cast<const Entry*>(table.data) + table.RowOffset(token, row));
}

// Each thread reads its own entries. Other heads find them in L1, and no barrier is needed.
template <typename TableEntry, typename Layout>
class TableCoefficients {
 public:
  using Entry = TableEntry;
  using Real = RealFor<Entry>;
  static constexpr bool kReadsTables = true;
  static constexpr int kSharedBytesPerSlot = 0;

  __device__ void Fetch(const Angles& angles, Token token, uint32_t slot, uint32_t pairs) {
    const int64_t row = angles.positions.At(token);
    if (angles.HasRow(row)) {
      const uint2 columns = Layout::Columns(slot, pairs);
      cos_ = Read(angles.cos, token, row, columns, angles.per_pair);
      sin_ = Read(angles.sin, token, row, columns, angles.per_pair);
    } else {
      Real nans[2 * Layout::kWidth];
      for (Real& value : nans) value = NAN;
      cos_ = sin_ = Entries::Rounded(nans);
    }
  }

  // For a later Fetch, which would otherwise queue behind the data's prefetches.
  __device__ static void Prefetch(const Angles& angles, Token token, uint32_t slot) {
    const int64_t row = angles.positions.At(token);
    if (!angles.HasRow(row)) return;
    const uint32_t column = slot * 2 * Layout::kWidth >> angles.per_pair;
    for (const Table* table : {&angles.cos, &angles.sin}) {
      cuda::Prefetch(RowOf<Entry>(*table, token, row) +
                     column * (Layout::kWidth > 1 ? 1 : table->column_stride));
    }
  }

  __device__ void Finish(const Angles& angles, bool rotates) {
    const bool doubles = Layout::kPairsShareVector && angles.per_pair;
    if (!rotates || !(doubles || angles.negates_sin)) return;  // One branch skips both.
    if (doubles) {
      for (auto* x : {&cos_.first, &cos_.second, &sin_.first, &sin_.second}) x->DoubleFirstHalf();
    }
    if (angles.negates_sin) {
      sin_.first.Negate();
      sin_.second.Negate();
    }
  }

  __device__ PairCoefficients<Real> operator[](int i) const {
    return {cos_[Layout::A(i)], sin_[Layout::A(i)], cos_[Layout::B(i)], sin_[Layout::B(i)]};
  }

 private:
  using Entries = Slot<Entry, Layout::kWidth>;

  __device__ static Entries Read(const Table& table, Token token, int64_t row, uint2 columns,
                                 bool per_pair) {
    const Entry* entries = RowOf<Entry>(table, token, row);
    if constexpr (Layout::kPairsShareVector) {
      constexpr int kPairs = Layout::kWidth / 2;
      if (per_pair) {  // Finish doubles them, so that nothing waits for them here.
        const Vector<Entry, kPairs> halves[] = {
            Load<kPairs>(entries + columns.x / 2), {}, Load<kPairs>(entries + columns.y / 2), {}};
        return BitCast<Entries>(halves);
      }
    } else if (per_pair) {
      columns.x = columns.y = Layout::kPairing == Pairing::kHalf ? columns.x : columns.x / 2;
    }
    return Entries::Read(entries, columns, table.column_stride);
  }

  Entries cos_, sin_;
};

template <typename T, int kWidth>
bool TablesAreAligned(const Angles& angles) {
  const auto aligned = [&](const Table& table) {
    const Strides strides{table.batch_stride, table.row_stride, 0, table.column_stride};
    return angles.tables_are_wide ? IsAligned<RealFor<T>, kWidth>(table.data, strides)
                                  : IsAligned<T, kWidth>(table.data, strides);
  };
  return angles.source != AngleSource::kCosSin || (aligned(angles.cos) && aligned(angles.sin));
}

// Threads split the trigonometry, and meet in shared memory. That has a cell for each slot of each
// of the block's tokens.
template <typename T, typename Layout>
class ComputedCoefficients {
 public:
  using Real = RealFor<T>;
  using Pair = PairCoefficients<Real>;
  static constexpr bool kReadsTables = false;
  static constexpr int kCellPairs = Layout::kWidth | 1;  // Odd, which avoids bank conflicts.
  static constexpr int kSharedBytesPerSlot = kCellPairs * sizeof(Pair);

  // By default, for a block that is shaped [slots, rows of heads, tokens].
  __device__ explicit ComputedCoefficients(uint32_t cell = threadIdx.z * blockDim.x + threadIdx.x)
      : cell_(cell) {}

  // In such a block, the rows split each slot.
  __device__ void Fetch(const Angles& angles, Token token, uint32_t slot, uint32_t pairs) const {
    Fill(angles, token, slot, 1, pairs, threadIdx.y, blockDim.y);
  }

  // The share of thread `rank` of `count` in so many `slots`, from this cell and `slot` on.
  template <bool kListsThroughL1 = false>
  __device__ void Fill(const Angles& angles, Token token, uint32_t slot, uint32_t slots,
                       uint32_t pairs, uint32_t rank, uint32_t count) const {
    const auto fill = [&](auto coefficients_of) {
#pragma unroll 1
      for (uint32_t n = rank; n < slots * Layout::kWidth; n += count) {
        const uint32_t later = n / Layout::kWidth, i = n % Layout::kWidth;
        Shared(later * kCellPairs + i) = coefficients_of(Layout::Pair(slot + later, i, pairs));
      }
    };
    WithComputedAngles<T, Layout::kPairing, kListsThroughL1>(angles, token, pairs, fill);
  }

  __device__ static void Prefetch(const Angles&, Token, uint32_t) {}
  __device__ static void Finish(const Angles&, bool) { __syncthreads(); }
  __device__ Pair operator[](int i) const { return Shared(i); }

 private:
  __device__ Pair& Shared(uint32_t i) const {
    extern __shared__ uint4 shared_memory[];
    return (reinterpret_cast<Pair*>(shared_memory) + cell_ * kCellPairs)[i];
  }

  uint32_t cell_;
};

}  // namespace fused_rope::cuda
