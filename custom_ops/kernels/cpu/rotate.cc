#include "custom_ops/kernels/rotate.h"

#include "custom_ops/kernels/cpu/coefficients.h"
#include "custom_ops/kernels/cpu/elements.h"
#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

using UnitStep = std::integral_constant<int64_t, 1>;  // Known when compiling, so loops vectorise.

template <typename T, Pairing kPairing, typename Step>
void RotateHead(const RotateParams& params, const Coefficients<T, kPairing>& coefficients,
                const T* in, Step in_step, T* out, Step out_step) {
  using Real = RealFor<T>;
  const int64_t start = params.rotary_start, pairs = params.rotary_dim / 2;
  const Real *own = coefficients.own(), *partner = coefficients.partner();
#pragma GCC ivdep  // Also in place, a pair depends on no other.
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t i = PairLayout<kPairing>::A(pair), j = PairLayout<kPairing>::B(pair, pairs);
    const auto a = static_cast<Real>(in[(start + i) * in_step]);
    const auto b = static_cast<Real>(in[(start + j) * in_step]);
    Assign(out[(start + i) * out_step], a * own[i] + b * partner[i]);
    Assign(out[(start + j) * out_step], b * own[j] + a * partner[j]);
  }
  if (params.in_place) return;
  const auto copy = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i * out_step] = in[i * in_step];
  };
  copy(0, start);
  copy(start + 2 * pairs, params.head_dim);
}

template <typename T, Pairing kPairing>
void RotateToken(const RotateParams& params, const Coefficients<T, kPairing>& coefficients,
                 Token token) {
  for (const Operand& operand : params.operands) {
    const int64_t in_step = operand.in_strides.element, out_step = operand.out_strides.element;
    for (int head = 0; head < operand.heads; ++head) {
      const T* in = static_cast<const T*>(operand.in) + operand.in_strides.Offset(token, head);
      T* out = static_cast<T*>(operand.out) + operand.out_strides.Offset(token, head);
      if (in_step == 1 && out_step == 1) {
        RotateHead(params, coefficients, in, UnitStep{}, out, UnitStep{});
      } else {
        RotateHead(params, coefficients, in, in_step, out, out_step);
      }
    }
  }
}

template <typename T, Pairing kPairing>
void RotateAll(const RotateParams& params) {
  const int pairs = params.rotary_dim / 2;
  const std::vector<double> frequencies = FrequenciesOf(params.angles, pairs);
  const bool seq_is_outermost = params.SeqIsOutermost();
  const uint32_t inner_tokens = seq_is_outermost ? params.batch : params.seq;
  int64_t token_bytes = 0;
  for (const Operand& operand : params.operands) {
    token_bytes += sizeof(T) * operand.heads * params.head_dim;
  }
  ParallelFor(params.batch * params.seq, token_bytes, [&](int64_t begin, int64_t end) {
    Coefficients<T, kPairing> coefficients(params.angles, frequencies, pairs);
    for (uint32_t index = begin; index < end; ++index) {
      const uint32_t outer = index / inner_tokens, inner = index % inner_tokens;
      const Token token = seq_is_outermost ? Token{inner, outer} : Token{outer, inner};
      coefficients.MoveTo(token, params.transposed);
      RotateToken(params, coefficients, token);
    }
  });
}

}  // namespace

void Rotate(const RotateParams& params) {
  DispatchDType<Float16, BFloat16>(params.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    params.pairing == Pairing::kHalf ? RotateAll<T, Pairing::kHalf>(params)
                                     : RotateAll<T, Pairing::kAdjacent>(params);
  });
}

}  // namespace fused_rope::cpu
