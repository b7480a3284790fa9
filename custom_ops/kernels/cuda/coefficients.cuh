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

// As WithComputedAngles, for tables of cos and sin that are read a pair at a time.
template <typename Entry, Pairing kPairing, bool kAreStrided = false, typename Use>
__device__ void WithTables(const Angles& angles, Token token, uint32_t pairs, const Use& use) {
  using Pair = PairCoefficients<float>;
  const int64_t row = angles.positions.At(token);
  if (!angles.HasRow(row)) return use([](uint32_t) { return Pair{NAN, NAN, NAN, NAN}; });
  const Entry* const cos_row = RowOf<Entry>(angles.cos, token, row);
  const Entry* const sin_row = RowOf<Entry>(angles.sin, token, row);
  const float sign = angles.negates_sin ? -1 : 1;
  use([&](uint32_t pair) {
    const Starts at =
        angles.per_pair ? Starts{pair, pair} : SlotLayout<1, kPairing>::Columns(pair, pairs);
    const auto cos = Slot<Entry, 1>::Read(cos_row, at, kAreStrided ? angles.cos.column_stride : 1);
    const auto sin = Slot<Entry, 1>::Read(sin_row, at, kAreStrided ? angles.sin.column_stride : 1);
    return Pair{cos[0], sign * sin[0], cos[1], sign * sin[1]};
  });
}

// Each thread reads its own entries. Other heads find them in L1, and no barrier is needed.
template <typename TableEntry, typename Layout>
class TableCoefficients {
 public:
  using Entry = TableEntry;
  using Real = RealFor<Entry>;
  static constexpr bool kReadsTables = true;

  __device__ void Fetch(const Angles& angles, Token token, uint32_t slot, uint32_t pairs) {
    const int64_t row = angles.positions.At(token);
    if (angles.HasRow(row)) {
      Read(angles, RowOf<Entry>(angles.cos, token, row), RowOf<Entry>(angles.sin, token, row),
           Layout::Columns(slot, pairs));
    } else {
      Real nans[2 * Layout::kWidth];
      for (Real& value : nans) value = NAN;
      cos_ = sin_ = Entries::Rounded(nans);
    }
  }

  // Likewise, for a caller that knows where the rows are.
  __device__ void Read(const Angles& angles, const Entry* cos, const Entry* sin, Starts columns) {
    cos_ = ReadSlot(cos, angles.cos.column_stride, columns, angles.per_pair);
    sin_ = ReadSlot(sin, angles.sin.column_stride, columns, angles.per_pair);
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
    IfRarely(rotates && (doubles || angles.negates_sin), [&] {
      if (doubles) {
        for (auto* x : {&cos_.first, &cos_.second, &sin_.first, &sin_.second}) x->DoubleFirstHalf();
      }
      if (angles.negates_sin) {
        sin_.first.Negate();
        sin_.second.Negate();
      }
    });
  }

  __device__ PairCoefficients<Real> operator[](int i) const {
    return {cos_[Layout::A(i)], sin_[Layout::A(i)], cos_[Layout::B(i)], sin_[Layout::B(i)]};
  }

 private:
  using Entries = Slot<Entry, Layout::kWidth>;

  __device__ static Entries ReadSlot(const Entry* entries, int64_t column_stride, Starts columns,
                                     bool per_pair) {
    if constexpr (Layout::kPairsShareVector) {
      constexpr int kPairs = Layout::kWidth / 2;
      if (per_pair) {  // Finish doubles them, so that nothing waits for them here.
        const Vector<Entry, kPairs> halves[] = {Load<kPairs>(entries + columns.first / 2),
                                                {},
                                                Load<kPairs>(entries + columns.second / 2),
                                                {}};
        return BitCast<Entries>(halves);
      }
    } else if (per_pair) {
      columns.first = columns.second =
          Layout::kPairing == Pairing::kHalf ? columns.first : columns.first / 2;
    }
    return Entries::Read(entries, columns, column_stride);
  }

  Entries cos_, sin_;
};

// For a block of [slots, rows of heads, tokens]. The rows split the trigonometry of each slot, and
// meet in its cell of shared memory.
template <typename T, typename Layout>
class ComputedCoefficients {
 public:
  using Pair = PairCoefficients<RealFor<T>>;
  static constexpr bool kReadsTables = false;

  __device__ void Fetch(const Angles& angles, Token token, uint32_t slot, uint32_t pairs) const {
    WithComputedAngles<T, Layout::kPairing>(angles, token, pairs, [&](auto coefficients_of) {
#pragma unroll 1
      for (uint32_t i = threadIdx.y; i < Layout::kWidth; i += blockDim.y) {
        Cell()[i] = coefficients_of(Layout::Pair(slot, i, pairs));
      }
    });
  }

  __device__ static void Prefetch(const Angles&, Token, uint32_t) {}
  __device__ static void Finish(const Angles&, bool) { __syncthreads(); }
  __device__ Pair operator[](int i) const { return Cell()[i]; }

 private:
  __device__ static Pair* Cell() {
    const uint32_t cell = threadIdx.z * blockDim.x + threadIdx.x;
    return SharedMemory<Pair>() + cell * CellPairs(Layout::kWidth);
  }
};

// Those of a listed instance.
template <typename Listed, typename T = typename Listed::T,
          typename Layout = typename Listed::Layout>
using CoefficientsOf = std::conditional_t<
    Listed::kTables == Tables::kNone, ComputedCoefficients<T, Layout>,
    TableCoefficients<std::conditional_t<Listed::kTables == Tables::kFloat32, float, T>, Layout>>;

}  // namespace fused_rope::cuda
