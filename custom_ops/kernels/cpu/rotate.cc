// x and y are [batch, seq, heads, head_dim] with any strides. For element i of the window, whose
// pair's other element is j:
//
//   y[b, s, h, i] = x[b, s, h, i] * own[b, s, i] + x[b, s, h, j] * partner[b, s, i]
//
// The elements outside the window are copied. Threads take ranges of tokens.
#include "custom_ops/kernels/cpu/coefficients.h"
#include "custom_ops/kernels/cpu/runtime.h"
#include "custom_ops/kernels/cpu/word_rotation.h"

namespace fused_rope::cpu {
namespace {

template <typename T, typename Rotation, typename Step>
void RotateHeads(const Work& work, const Part& part, Token token, const Rotation& rotation,
                 Step x_step, Step y_step) {
  const int64_t start = work.rotary_start;
  for (int head = 0; head < part.heads; ++head) {
    const T* x = static_cast<const T*>(part.x.data) + part.x.strides.Offset(token, head);
    T* y = static_cast<T*>(part.y.data) + part.y.strides.Offset(token, head);
    rotation.Apply(x + start * x_step, y + start * y_step, x_step, y_step);
    if (work.in_place || work.rotary_dim == work.head_dim) continue;
    const auto copy = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) y[i * y_step] = x[i * x_step];
    };
    copy(0, start);
    copy(start + work.rotary_dim, work.head_dim);
  }
}

// `contiguous` rotates the heads whose elements lie side by side, and `strided` the others.
template <typename T, typename Strided, typename Contiguous>
void RotateToken(const Work& work, Token token, const Strided& strided,
                 const Contiguous& contiguous) {
  for (const Part& part : work.parts) {
    const int64_t x_step = part.x.strides.element, y_step = part.y.strides.element;
    x_step == 1 && y_step == 1
        ? RotateHeads<T>(work, part, token, contiguous, UnitStep{}, UnitStep{})
        : RotateHeads<T>(work, part, token, strided, x_step, y_step);
  }
}

template <typename T>
void RotateAll(const Work& work) {
  const std::vector<double> frequencies = FrequenciesOf(work);
  const int64_t token_bytes = work.Heads() * work.head_dim * sizeof(T);
  ParallelFor(work.batch * work.seq, token_bytes, [&](int64_t begin, int64_t end) {
    Coefficients<RealFor<T>> coefficients(work, frequencies, work.transposed);
    WordRotation words(work);
    for (int64_t index = begin; index < end; ++index) {
      const Token token = TokenAt(work, index);
      coefficients.MoveTo(token);
      if constexpr (std::is_same_v<T, BFloat16>) {
        if (WordRotation::Serves(work)) {
          words.Take(coefficients);
          RotateToken<T>(work, token, coefficients, words);
          continue;
        }
      }
      RotateToken<T>(work, token, coefficients, coefficients);
    }
  });
}

}  // namespace

void Rotate(const Work& work) {
  DispatchDType<Float16, BFloat16>(
      work.dtype, [&](auto tag) { RotateAll<typename decltype(tag)::Type>(work); });
}

}  // namespace fused_rope::cpu
