// The cosine and sine of one pair of one token, from the sources that are not tables of them.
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

// Three calls of Positions::RealAt would wait for memory three times, and this waits once.
__device__ inline double3 FirstThreeAxes(const Positions& positions, Token token) {
  const double offset = positions.offset;
  if (positions.ids == nullptr) return {offset + token.seq, offset + token.seq, offset + token.seq};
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

template <typename T>
__device__ PairCoefficients<RealFor<T>> Turning(double turns, const Angles& angles) {
  using Real = RealFor<T>;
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

// A kernel's parameter, to be read as global memory is. As a constant, each address that a warp
// asks for takes a turn. This way they take one together, though behind the data's loads. So it
// suits a kernel that is short of instructions, and not one that waits for memory.
template <typename Parameter>
__device__ const Parameter& ThroughL1(const Parameter& parameter) {
  const Parameter* address = &parameter;
  asm("" : "+l"(address));
  return *address;
}

// Calls `use` with a function from a pair's number to its coefficients, for data of type T.
// Choosing the source outside the caller's loop keeps only one source's state in registers.
template <typename T, Pairing kPairing, bool kListsThroughL1 = false, typename Use>
__device__ void WithComputedAngles(const Angles& angles, Token token, uint32_t pairs,
                                   const Use& use) {
  using Real = RealFor<T>;
  using Pair = PairCoefficients<Real>;
  const Positions& positions = angles.positions;
  if (positions.axes > 1) {
    const double3 at = FirstThreeAxes(positions, token);
    use([&](uint32_t pair) {
      const double* column = angles.frequencies + pair;
      double radians = at.x * column[0] + at.y * column[pairs] +
                       (positions.axes > 2 ? at.z * column[2 * pairs] : 0);
#pragma unroll 1
      for (int axis = 3; axis < positions.axes; ++axis) {
        radians += positions.RealAt(token, axis) * column[int64_t{axis} * pairs];
      }
      return Turning<T>(radians * kTurnsPerRadian, angles);
    });
    return;
  }
  if (!angles.ReadsTables()) {
    const double turns = positions.RealAt(token) * kTurnsPerRadian;  // At a frequency of 1.
    if (angles.source == AngleSource::kFrequencies) {
      use([&](uint32_t pair) { return Turning<T>(turns * angles.frequencies[pair], angles); });
    } else if (pairs > kListedOctets * kOctet) {
      use([&](uint32_t pair) {
        return Turning<T>(turns * exp2(pair * angles.log2_ratio), angles);
      });
    } else {
      const Angles& lists = kListsThroughL1 ? ThroughL1(angles) : angles;
      use([&](uint32_t pair) {
        const double frequency =
            lists.octet_starts[pair / kOctet] * lists.first_octet[pair % kOctet];
        return Turning<T>(turns * frequency, angles);
      });
    }
  } else if (const int64_t position = positions.At(token); !angles.HasRow(position)) {
    use([](uint32_t) { return Pair{NAN, NAN, NAN, NAN}; });
  } else {
    const Table& table = angles.radians;
    const Real* row = static_cast<const Real*>(table.data) + table.RowOffset(token, position);
    use([&](uint32_t pair) {
      const Starts columns = SlotLayout<1, kPairing>::Columns(pair, pairs);
      const auto radians = Slot<Real, 1>::Read(row, columns, table.column_stride);
      const auto turning = [&](int i) { return Turning<T>(radians[i] * kTurnsPerRadian, angles); };
      const Pair a = turning(0), b = radians[1] == radians[0] ? a : turning(1);
      return Pair{a.cos_a, a.sin_a, b.cos_b, b.sin_b};
    });
  }
}

}  // namespace fused_rope::cuda
