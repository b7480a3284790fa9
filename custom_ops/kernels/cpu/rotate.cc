#include "custom_ops/kernels/rotate.h"

#include "custom_ops/kernels/cpu/coefficients.h"
#include "custom_ops/kernels/cpu/elements.h"
#include "custom_ops/kernels/cpu/runtime.h"
#include "custom_ops/kernels/cpu/word_rotation.h"

namespace fused_rope::cpu {
namespace {

template <typename T, typename Rotation, typename Step>
void RotateHead(const RotateParams& params, const Rotation& rotation, const T* in, Step in_step,
                T* out, Step out_step) {
  const int64_t start = params.rotary_start;
  rotation.Apply(in + start * in_step, in_step, out + start * out_step, out_step);
  if (params.in_place || params.rotary_dim == params.head_dim) return;
  const auto copy = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i * out_step] = in[i * in_step];
  };
  copy(0, start);
  copy(start + params.rotary_dim, params.head_dim);
}

// From adjacent pairs to halves or, transposed, back.
template <typename T>
struct Reordering {
  const Coefficients<T, Pairing::kHalf>& coefficients;
  bool transposed;

  template <typename Step>
  void Apply(const T* in, Step in_step, T* out, Step out_step) const {
    constexpr Pairing kHalf = Pairing::kHalf, kAdjacent = Pairing::kAdjacent;
    transposed ? coefficients.template Apply<kHalf, kAdjacent>(in, in_step, out, out_step)
               : coefficients.template Apply<kAdjacent, kHalf>(in, in_step, out, out_step);
  }
};

// `contiguous` rotates the heads whose elements are, and `strided` the others.
template <typename T, typename Strided, typename Contiguous>
void RotateToken(const RotateParams& params, const Strided& strided, const Contiguous& contiguous,
                 Token token) {
  for (const Operand& operand : params.operands) {
    const int64_t in_step = operand.in_strides.element, out_step = operand.out_strides.element;
    for (int head = 0; head < operand.heads; ++head) {
      const T* in = static_cast<const T*>(operand.in) + operand.in_strides.Offset(token, head);
      T* out = static_cast<T*>(operand.out) + operand.out_strides.Offset(token, head);
      if (in_step == 1 && out_step == 1) {
        RotateHead(params, contiguous, in, UnitStep{}, out, UnitStep{});
      } else {
        RotateHead(params, strided, in, in_step, out, out_step);
      }
    }
  }
}

template <typename T, Pairing kPairing>
void RotateAll(const RotateParams& params) {
  const int pairs = params.rotary_dim / 2;
  const std::vector<double> frequencies = FrequenciesOf(params.angles, pairs);
  const int64_t token_bytes = params.TokenBytes(sizeof(T));
  ParallelFor(params.batch * params.seq, token_bytes, [&](int64_t begin, int64_t end) {
    Coefficients<T, kPairing> coefficients(params.angles, frequencies, pairs);
    WordRotation<kPairing> words(pairs);
    for (int64_t index = begin; index < end; ++index) {
      const Token token = TokenAt(params, index);
      coefficients.MoveTo(token, params.transposed);
      if constexpr (kPairing == Pairing::kHalf) {
        if (params.from_adjacent) {
          const Reordering<T> reordering{coefficients, params.transposed};
          RotateToken<T>(params, reordering, reordering, token);
          continue;
        }
      }
      if constexpr (std::is_same_v<T, BFloat16>) {
        if (words.Serves(pairs)) {
          words.Take(coefficients);
          RotateToken<T>(params, coefficients, words, token);
          continue;
        }
      }
      RotateToken<T>(params, coefficients, coefficients, token);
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
