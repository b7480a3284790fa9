// One token's rotation, from any angle source, as two factors per element of the window:
// out[i] = x[i] * own[i] + x[the other element of i's pair] * partner[i].
#pragma once

#include <cmath>
#include <vector>

#include "custom_ops/kernels/angles.h"
#include "custom_ops/kernels/cpu/elements.h"

namespace fused_rope::cpu {

using UnitStep = std::integral_constant<int64_t, 1>;  // Known when compiling, so loops vectorise.

// Tokens are numbered in the order of memory.
template <typename Params>
Token TokenAt(const Params& params, uint32_t index) {
  const uint32_t batch = params.batch, seq = params.seq;
  return params.SeqIsOutermost() ? Token{index % batch, index / batch}
                                 : Token{index / seq, index % seq};
}

// In radians per position: [axes, pairs]. Empty when the angles come from tables.
inline std::vector<double> FrequenciesOf(const Angles& angles, int pairs) {
  if (angles.ReadsTables()) return {};
  if (angles.source == AngleSource::kFrequencies) {
    return {angles.frequencies, angles.frequencies + int64_t{angles.positions.axes} * pairs};
  }
  std::vector<double> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::exp2(i * angles.log2_ratio);
  return frequencies;
}

// Taylor series of the half angle, then doubling. Unlike libm's sincos, this vectorises.
template <typename Real>
void CosSin(double radians, double amplitude, Real& cos, Real& sin) {
  constexpr int kTerms = sizeof(Real) == sizeof(float) ? 7 : 11;  // To Real's precision at pi / 2.
  const double turns = radians * kTurnsPerRadian;
  const double x = M_PI * (turns - std::rint(turns));
  double half_cos = 1, half_sin = 1;
#pragma GCC unroll 16
  for (int n = 2 * kTerms; n > 0; n -= 2) {
    half_cos = 1 - half_cos * (x * x * (1.0 / (n * (n - 1))));
    half_sin = 1 - half_sin * (x * x * (1.0 / (n * (n + 1))));
  }
  half_sin *= x;
  cos = amplitude * (1 - 2 * half_sin * half_sin);
  sin = amplitude * 2 * half_sin * half_cos;
}

template <Pairing kPairing>
struct PairLayout {
  static int64_t A(int64_t pair) { return kPairing == Pairing::kHalf ? pair : 2 * pair; }
  static int64_t B(int64_t pair, int64_t pairs) {
    return kPairing == Pairing::kHalf ? pair + pairs : 2 * pair + 1;
  }
};

// T is the data's type. One object serves one thread.
template <typename T, Pairing kPairing>
class Coefficients {
 public:
  using Real = RealFor<T>;
  using Layout = PairLayout<kPairing>;

  Coefficients(const Angles& angles, const std::vector<double>& frequencies, int pairs)
      : angles_(angles),
        frequencies_(frequencies),
        pairs_(pairs),
        radians_(pairs),
        own_(2 * pairs),
        partner_(2 * pairs) {}

  void MoveTo(Token token, bool transposed) {
    if (angles_.source == AngleSource::kCosSin) {
      Read(angles_.cos, token, own_.data());
      Read(angles_.sin, token, partner_.data());
    } else if (angles_.source == AngleSource::kRadians) {
      Read(angles_.radians, token, own_.data());
      for (int i = 0; i < 2 * pairs_; ++i) CosSin(own_[i], 1, own_[i], partner_[i]);
    } else {
      Compute(token);
    }
    for (int i = 0; i < pairs_; ++i) {
      Real &a = partner_[Layout::A(i)], &b = partner_[Layout::B(i, pairs_)];
      angles_.negates_sin ? b = -b : a = -a;
      if (transposed) std::swap(a, b);
    }
  }

  const Real* own() const { return own_.data(); }
  const Real* partner() const { return partner_.data(); }

  // `in` and `out` point at the window, and may be the same.
  // Their pairs may lie otherwise than those of the factors, but then they must not be the same.
  template <Pairing kIn = kPairing, Pairing kOut = kPairing, typename Element, typename Step>
  void Apply(const Element* in, Step in_step, Element* out, Step out_step) const {
    const Real *own = own_.data(), *partner = partner_.data();
#pragma GCC ivdep  // Also in place, a pair depends on no other.
    for (int64_t pair = 0, pairs = pairs_; pair < pairs; ++pair) {
      const int64_t i = Layout::A(pair), j = Layout::B(pair, pairs);
      const auto a = static_cast<Real>(in[PairLayout<kIn>::A(pair) * in_step]);
      const auto b = static_cast<Real>(in[PairLayout<kIn>::B(pair, pairs) * in_step]);
      Assign(out[PairLayout<kOut>::A(pair) * out_step], a * own[i] + b * partner[i]);
      Assign(out[PairLayout<kOut>::B(pair, pairs) * out_step], b * own[j] + a * partner[j]);
    }
  }

  // From one contiguous window to another, with RotateParams::from_adjacent.
  void Apply(const Real* in, Real* out, bool from_adjacent, bool transposed) const {
    if (!from_adjacent) return Apply(in, UnitStep{}, out, UnitStep{});
    transposed ? Apply<kPairing, Pairing::kAdjacent>(in, UnitStep{}, out, UnitStep{})
               : Apply<Pairing::kAdjacent, kPairing>(in, UnitStep{}, out, UnitStep{});
  }

 private:
  void Read(const Table& table, Token token, Real* to) const {
    const int64_t offset = table.RowOffset(token, angles_.positions.At(token));
    const auto widen = [&](const auto* row) {
      const auto each = [&](auto step) {
        if (angles_.per_pair) {
          for (int i = 0; i < pairs_; ++i) {
            to[Layout::A(i)] = to[Layout::B(i, pairs_)] = static_cast<Real>(row[i * step]);
          }
        } else {
          for (int i = 0; i < 2 * pairs_; ++i) to[i] = static_cast<Real>(row[i * step]);
        }
      };
      table.column_stride == 1 ? each(UnitStep{}) : each(table.column_stride);
    };
    if (angles_.tables_are_wide) {
      widen(static_cast<const Real*>(table.data) + offset);
    } else {
      widen(static_cast<const T*>(table.data) + offset);
    }
  }

  void Compute(Token token) {
    double* const radians = radians_.data();
    for (int axis = 0; axis < angles_.positions.axes; ++axis) {
      const double position = angles_.positions.RealAt(token, axis);
      const double* frequencies = frequencies_.data() + int64_t{axis} * pairs_;
      for (int i = 0; i < pairs_; ++i) {
        radians[i] = (axis == 0 ? 0 : radians[i]) + position * frequencies[i];
      }
    }
    Real *const cos = own_.data(), *const sin = partner_.data();
    const double amplitude = angles_.amplitude;
#pragma GCC ivdep
    for (int64_t i = 0, pairs = pairs_; i < pairs; ++i) {
      Real pair_cos, pair_sin;
      CosSin(radians[i], amplitude, pair_cos, pair_sin);
      cos[Layout::A(i)] = cos[Layout::B(i, pairs)] = pair_cos;
      sin[Layout::A(i)] = sin[Layout::B(i, pairs)] = pair_sin;
    }
  }

  const Angles& angles_;
  const std::vector<double>& frequencies_;
  const int pairs_;
  std::vector<double> radians_;
  std::vector<Real> own_, partner_;
};

}  // namespace fused_rope::cpu
