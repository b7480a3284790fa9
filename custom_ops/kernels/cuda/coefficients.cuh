// The cosines and sines of one slot of one token, from any angle source.
//
// A thread calls Fetch if its slot rotates, then Finish, and reads pairs by index. Fetch only
// starts loads and Finish computes, so both can hide behind the wait for the data. Blocks are
// shaped [slots, rows of heads, tokens].
#pragma once

#include <cmath>

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/cuda/slot.cuh"

namespace fused_rope::cuda {

// Four numbers and not two, because callers pass tables whose entries differ within a pair.
template <typename Real>
struct alignas(16) PairCoefficients {
  Real cos_a, sin_a, cos_b, sin_b;

  template <bool kTransposed>
  __device__ void Rotate(Real a, Real b, Real& out_a, Real& out_b) const {
    out_a = fma(a, cos_a, b * (kTransposed ? sin_b : -sin_a));
    out_b = fma(b, cos_b, a * (kTransposed ? -sin_a : sin_b));
  }
};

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
  __device__ static void Prefetch(const Angles& angles, Token token, uint32_t slot,
                                  uint32_t pairs) {
    const int64_t row = angles.positions.At(token);
    if (!angles.HasRow(row)) return;
    const uint2 columns = Layout::Columns(slot, pairs);
    const uint2 at{columns.x >> angles.per_pair, columns.y >> angles.per_pair};
    Entries::Prefetch(RowOf(angles.cos, token, row), at, angles.cos.column_stride);
    Entries::Prefetch(RowOf(angles.sin, token, row), at, angles.sin.column_stride);
  }

  __device__ void Finish(const Angles& angles, Token, uint32_t, uint32_t, bool rotates) {
    if (!rotates || !angles.negates_sin) return;
    sin_.first.Negate();
    sin_.second.Negate();
  }

  __device__ PairCoefficients<Real> operator[](int i) const {
    return {cos_[Layout::A(i)], sin_[Layout::A(i)], cos_[Layout::B(i)], sin_[Layout::B(i)]};
  }

 private:
  using Entries = Slot<Entry, Layout::kWidth>;

  __device__ static const Entry* RowOf(const Table& table, Token token, int64_t row) {
    return Settled(static_cast<const Entry*>(table.data) + table.RowOffset(token, row));
  }

  __device__ static Entries Read(const Table& table, Token token, int64_t row, uint2 columns,
                                 bool per_pair) {
    const Entry* entries = RowOf(table, token, row);
    if constexpr (Layout::kPairsShareVector) {
      using Whole = Vector<Entry, Layout::kWidth>;
      constexpr int kPairs = Layout::kWidth / 2;
      if (per_pair) {
        return {Whole::Doubled(Load<kPairs>(entries + columns.x / 2)),
                Whole::Doubled(Load<kPairs>(entries + columns.y / 2))};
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

// The threads that hold a slot of a token split its trigonometry and meet in shared memory.
template <typename T, typename Layout>
class ComputedCoefficients {
 public:
  using Real = RealFor<T>;
  using Pair = PairCoefficients<Real>;
  static constexpr bool kReadsTables = false;
  static constexpr int kSharedBytesPerSlot = Layout::kWidth * sizeof(Pair);

  __device__ void Fetch(const Angles&, Token, uint32_t, uint32_t) const {}
  __device__ static void Prefetch(const Angles&, Token, uint32_t, uint32_t) {}

  __device__ void Finish(const Angles& angles, Token token, uint32_t slot, uint32_t pairs,
                         bool rotates) const {
    if (rotates) Compute(angles, token, slot, pairs);
    __syncthreads();
  }

  __device__ Pair operator[](int i) const { return Shared(i); }

 private:
  // Choosing the source outside the loop keeps only one source's state in registers.
  __device__ static void Compute(const Angles& angles, Token token, uint32_t slot, uint32_t pairs) {
    const auto fill = [&](auto coefficients_of) {
#pragma unroll 1
      for (uint32_t i = threadIdx.y; i < Layout::kWidth; i += blockDim.y) {
        Shared(i) = coefficients_of(Layout::Pair(slot, i, pairs));
      }
    };
    const Positions& positions = angles.positions;
    if (positions.axes > 1) {
      const double3 at = FirstThreeAxes(positions, token);
      fill([&](uint32_t pair) {
        const double* column = angles.frequencies + pair;
        double radians = at.x * column[0] + at.y * column[pairs] +
                         (positions.axes > 2 ? at.z * column[2 * pairs] : 0);
#pragma unroll 1
        for (int axis = 3; axis < positions.axes; ++axis) {
          radians += positions.RealAt(token, axis) * column[int64_t{axis} * pairs];
        }
        return Turning(radians, angles);
      });
      return;
    }
    if (angles.source == AngleSource::kBase) {
      const double position = positions.RealAt(token);
      uint32_t known = ~0u;  // A float64 exp2 costs more than all the rest, so pairs share one.
      double radians;
      fill([&](uint32_t pair) {
        const uint32_t within = pair % kFirstFrequencies, first = pair - within;
        if (first != known) radians = position * exp2(first * angles.log2_ratio);
        known = first;
        return Turning(radians * angles.first_frequencies[within], angles);
      });
    } else if (angles.source == AngleSource::kFrequencies) {
      const double position = positions.RealAt(token);
      fill([&](uint32_t pair) { return Turning(position * angles.frequencies[pair], angles); });
    } else if (const int64_t position = positions.At(token); !angles.HasRow(position)) {
      fill([](uint32_t) { return Pair{NAN, NAN, NAN, NAN}; });
    } else {
      const Table& table = angles.radians;
      const Real* row = static_cast<const Real*>(table.data) + table.RowOffset(token, position);
      fill([&](uint32_t pair) {
        const uint2 columns = SlotLayout<1, Layout::kPairing>::Columns(pair, pairs);
        const auto radians = Slot<Real, 1>::Read(row, columns, table.column_stride);
        const Pair a = Turning(radians[0], angles);
        const Pair b = radians[1] == radians[0] ? a : Turning(radians[1], angles);
        return Pair{a.cos_a, a.sin_a, b.cos_b, b.sin_b};
      });
    }
  }

  // Three calls of Positions::RealAt would wait for memory three times, and this waits once.
  __device__ static double3 FirstThreeAxes(const Positions& positions, Token token) {
    const double offset = positions.offset;
    if (positions.ids == nullptr)
      return {offset + token.seq, offset + token.seq, offset + token.seq};
    const auto read = [&](const auto* x) {
      x += positions.IndexOf(token);
      const auto* y = x + positions.axis_stride;
      const auto* z = positions.axes > 2 ? y + positions.axis_stride : y;
      return double3{offset + *x, offset + *y, offset + *z};
    };
    if (positions.ids_are_floating) {
      return positions.ids_are_64_bit ? read(static_cast<const double*>(positions.ids))
                                      : read(static_cast<const float*>(positions.ids));
    }
    return positions.ids_are_64_bit ? read(static_cast<const int64_t*>(positions.ids))
                                    : read(static_cast<const int32_t*>(positions.ids));
  }

  // Slots vary fastest, so neither writing nor reading has bank conflicts.
  __device__ static Pair& Shared(uint32_t i) {
    extern __shared__ uint4 shared_memory[];
    const uint32_t row = threadIdx.z * Layout::kWidth + i;
    return reinterpret_cast<Pair*>(shared_memory)[row * blockDim.x + threadIdx.x];
  }

  __device__ static Pair Turning(double radians, const Angles& angles) {
    const double turns = radians * kTurnsPerRadian;
    const Real fraction = turns - rint(turns);
    Real cos, sin;
    if constexpr (sizeof(T) == 2) {  // Off by 5e-7 at most: a thousandth of the data's rounding.
      __sincosf(fraction * static_cast<float>(2 * M_PI), &sin, &cos);
    } else if constexpr (sizeof(T) == 4) {
      sincospif(2 * fraction, &sin, &cos);
    } else {
      sincospi(2 * fraction, &sin, &cos);
    }
    const Real amplitude = angles.amplitude;
    cos *= amplitude;
    sin *= angles.negates_sin ? -amplitude : amplitude;
    return {cos, sin, cos, sin};
  }
};

}  // namespace fused_rope::cuda
