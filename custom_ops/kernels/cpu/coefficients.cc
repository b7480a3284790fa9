#include "custom_ops/kernels/cpu/coefficients.h"

#include <cmath>

#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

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

}  // namespace

std::vector<double> FrequenciesOf(const Work& work) {
  const Angles& angles = work.angles;
  const int pairs = work.rotary_dim / 2;
  if (angles.ReadsTables()) return {};
  if (angles.source == AngleSource::kFrequencies) {
    return {angles.frequencies, angles.frequencies + int64_t{angles.positions.axes} * pairs};
  }
  std::vector<double> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::exp2(i * angles.log2_ratio);
  return frequencies;
}

template <typename Real>
Coefficients<Real>::Coefficients(const Work& work, const std::vector<double>& frequencies,
                                 bool transposed)
    : fill_(Vectorised<Filler, Token>()),
      angles_(work.angles),
      frequencies_(frequencies),
      table_dtype_(work.angles.tables_are_wide ? DType::kFloat32 : work.dtype),
      pairing_(work.pairing),
      from_adjacent_(work.from_adjacent),
      transposed_(transposed),
      pairs_(work.rotary_dim / 2),
      radians_(pairs_),
      own_(2 * pairs_),
      partner_(2 * pairs_) {}

template <typename Real>
void Coefficients<Real>::Filler::operator()(Token token) const {
  self.pairing_ == Pairing::kHalf ? self.template Fill<PairLayout<Pairing::kHalf>>(token)
                                  : self.template Fill<PairLayout<Pairing::kAdjacent>>(token);
}

template <typename Real>
template <typename Layout>
void Coefficients<Real>::Fill(Token token) {
  // Put cos into own_, and sin into partner_.
  if (angles_.ReadsTables()) {
    const bool has_radians = angles_.source == AngleSource::kRadians;
    ReadRow<Layout>(has_radians ? angles_.radians : angles_.cos, token, own_.data());
    if (!has_radians) ReadRow<Layout>(angles_.sin, token, partner_.data());
    for (int i = 0; has_radians && i < 2 * pairs_; ++i) CosSin(own_[i], 1, own_[i], partner_[i]);
  } else {
    ComputeCosSin<Layout>(token);
  }
  // Give each sin its sign, and for the transpose the other element of its pair.
#pragma GCC ivdep
  for (int64_t i = 0; i < pairs_; ++i) {
    Real &a = partner_[Layout::A(i)], &b = partner_[Layout::B(i, pairs_)];
    angles_.negates_sin ? b = -b : a = -a;
    if (transposed_) std::swap(a, b);
  }
}

template <typename Real>
template <typename Layout>
void Coefficients<Real>::ReadRow(const Table& table, Token token, Real* to) const {
  const int64_t offset = table.RowOffset(token, angles_.positions.At(token));
  const auto widen = [&](auto tag) {
    const auto* row = static_cast<const typename decltype(tag)::Type*>(table.data) + offset;
    WithStep(table.column_stride, [&](auto step) {
      if (angles_.per_pair) {
#pragma GCC ivdep
        for (int64_t i = 0; i < pairs_; ++i) {
          to[Layout::A(i)] = to[Layout::B(i, pairs_)] = static_cast<Real>(row[i * step]);
        }
      } else {
#pragma GCC ivdep
        for (int64_t i = 0; i < 2 * pairs_; ++i) to[i] = static_cast<Real>(row[i * step]);
      }
    });
  };
  if constexpr (std::is_same_v<Real, double>) {
    widen(TypeTag<double>{});
  } else {
    DispatchUpToFloat32<Float16, BFloat16>(table_dtype_, widen);
  }
}

template <typename Real>
template <typename Layout>
void Coefficients<Real>::ComputeCosSin(Token token) {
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

template class Coefficients<float>;
template class Coefficients<double>;

}  // namespace fused_rope::cpu
