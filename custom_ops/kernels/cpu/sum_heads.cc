// x is [batch, seq, heads, width], and y is [batch, seq, 1, width]:
//
//   y[b, s, 0] = the transposed rotation of (the sum over h of x[b, s, h])
//
// Threads take ranges of tokens.
#include "custom_ops/kernels/cpu/coefficients.h"
#include "custom_ops/kernels/cpu/floats.h"
#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

template <typename T>
void SumAll(const Work& work) {
  const View &x = work.parts[0].x, &y = work.parts[0].y;
  const int heads = work.parts[0].heads, width = work.rotary_dim;
  const std::vector<double> no_frequencies;
  const int64_t token_bytes = int64_t{heads} * width * sizeof(T);
  ParallelFor(work.batch * work.seq, token_bytes, [&](int64_t begin, int64_t end) {
    Coefficients<float> coefficients(work, no_frequencies, /*transposed=*/true);
    Floats sums(width), row(width);
    for (int64_t index = begin; index < end; ++index) {
      const Token token = TokenAt(work, index);
      // Add up the heads.
      std::fill(sums.begin(), sums.end(), 0);
      for (int head = 0; head < heads; ++head) {
        Widen<T>(x.data, x.strides.Offset(token, head), row.data(), width, x.strides.element);
        for (int i = 0; i < width; ++i) sums[i] += row[i];
      }
      // Rotate the sum, and store it.
      coefficients.MoveTo(token);
      coefficients.Apply(sums.data(), row.data());
      Narrow<T>(row.data(), width, y.data, y.strides.OfToken(token), y.strides.element);
    }
  });
}

}  // namespace

void SumHeads(const Work& work) {
  DispatchUpToFloat32<Float16, BFloat16>(
      work.dtype, [&](auto tag) { SumAll<typename decltype(tag)::Type>(work); });
}

}  // namespace fused_rope::cpu
