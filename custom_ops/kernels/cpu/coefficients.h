// One token's rotation, from any angle source, as two factors per element of the window:
// out[i] = x[i] * own[i] + x[the other element of i's pair] * partner[i].
#pragma once

#include <vector>

#include "custom_ops/kernels/cpu/elements.h"
#include "custom_ops/kernels/work.h"

namespace fused_rope::cpu {

// Tokens are numbered in the order of memory.
inline Token TokenAt(const Work& work, uint32_t index) {
  const uint32_t batch = work.batch, seq = work.seq;
  return work.SeqIsOutermost() ? Token{index % batch, index / batch}
                               : Token{index / seq, index % seq};
}

// In radians per position: [axes, pairs]. Empty when the angles come from tables.
std::vector<double> FrequenciesOf(const Work& work);

// Where a pair's two elements, a and b, lie in the window.
template <Pairing kPairing>
struct PairLayout {
  static int64_t A(int64_t pair) { return kPairing == Pairing::kHalf ? pair : 2 * pair; }
  static int64_t B(int64_t pair, int64_t pairs) {
    return kPairing == Pairing::kHalf ? pair + pairs : 2 * pair + 1;
  }
};

// Real is the type of the arithmetic. One object serves one thread.
template <typename Real>
class Coefficients {
 public:
  Coefficients(const Work& work, const std::vector<double>& frequencies, bool transposed);

  // Computes the factors of this token.
  void MoveTo(Token token) { fill_(Filler{*this}, token); }

  const Real* own() const { return own_.data(); }
  const Real* partner() const { return partner_.data(); }

  // Rotates a window whose elements lie a step apart. `in` may be `out`, unless from_adjacent.
  template <typename T, typename Step = UnitStep>
  void Apply(const T* in, T* out, Step in_step = {}, Step out_step = {}) const {
    constexpr Pairing kHalf = Pairing::kHalf, kAdjacent = Pairing::kAdjacent;
    if (pairing_ == kAdjacent) return Turn<kAdjacent>(in, out, in_step, out_step);
    if (!from_adjacent_) return Turn<kHalf>(in, out, in_step, out_step);
    transposed_ ? Turn<kHalf, kHalf, kAdjacent>(in, out, in_step, out_step)
                : Turn<kHalf, kAdjacent, kHalf>(in, out, in_step, out_step);
  }

 private:
  // The factors, `in` and `out` each have their pairs in the order of their own Pairing.
  template <Pairing kFactors, Pairing kIn = kFactors, Pairing kOut = kFactors, typename T,
            typename Step>
  void Turn(const T* in, T* out, Step in_step, Step out_step) const {
    const Real *own = own_.data(), *partner = partner_.data();
#pragma GCC ivdep  // Also in place, a pair depends on no other.
    for (int64_t pair = 0, pairs = pairs_; pair < pairs; ++pair) {
      const int64_t i = PairLayout<kFactors>::A(pair), j = PairLayout<kFactors>::B(pair, pairs);
      const auto a = static_cast<Real>(in[PairLayout<kIn>::A(pair) * in_step]);
      const auto b = static_cast<Real>(in[PairLayout<kIn>::B(pair, pairs) * in_step]);
      Assign(out[PairLayout<kOut>::A(pair) * out_step], a * own[i] + b * partner[i]);
      Assign(out[PairLayout<kOut>::B(pair, pairs) * out_step], b * own[j] + a * partner[j]);
    }
  }

  // All kernels share one copy of this for each instruction set, which saves much time to compile.
  struct Filler {
    Coefficients& self;
    void operator()(Token token) const;
  };
  template <typename Layout>
  void Fill(Token token);
  template <typename Layout>
  void ReadRow(const Table& table, Token token, Real* to) const;
  template <typename Layout>
  void ComputeCosSin(Token token);

  void (*const fill_)(const Filler&, Token);
  const Angles& angles_;
  const std::vector<double>& frequencies_;
  const DType table_dtype_;
  const Pairing pairing_;
  const bool from_adjacent_, transposed_;
  const int pairs_;
  std::vector<double> radians_;
  std::vector<Real> own_, partner_;
};

}  // namespace fused_rope::cpu
