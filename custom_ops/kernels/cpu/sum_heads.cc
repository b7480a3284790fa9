#include "custom_ops/kernels/sum_heads.h"

#include "custom_ops/kernels/cpu/coefficients.h"
#include "custom_ops/kernels/cpu/floats.h"
#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

template <typename T, Pairing kPairing>
void SumAll(const RotateParams& params) {
  const Operand& operand = params.operands[0];
  const int width = params.rotary_dim;
  const std::vector<double> no_frequencies;
  ParallelFor(
      params.batch * params.seq, params.TokenBytes(sizeof(T)), [&](int64_t begin, int64_t end) {
        Coefficients<T, kPairing> coefficients(params.angles, no_frequencies, width / 2);
        Floats sums, row(width);
        for (int64_t index = begin; index < end; ++index) {
          const Token token = TokenAt(params, index);
          sums.assign(width, 0);
          for (int head = 0; head < operand.heads; ++head) {
            WidenStrided<T>(operand.in, operand.in_strides.Offset(token, head),
                            operand.in_strides.element, row.data(), width);
            for (int i = 0; i < width; ++i) sums[i] += row[i];
          }
          coefficients.MoveTo(token, /*transposed=*/true);
          coefficients.Apply(sums.data(), row.data(), params.from_adjacent, /*transposed=*/true);
          NarrowStrided<T>(row.data(), width, operand.out, operand.out_strides.Offset(token, 0),
                           operand.out_strides.element);
        }
      });
}

}  // namespace

void SumHeads(const SumHeadsParams& params) {
  const RotateParams& rotation = params.rotation;
  DispatchUpToFloat32<Float16, BFloat16>(rotation.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    rotation.pairing == Pairing::kHalf ? SumAll<T, Pairing::kHalf>(rotation)
                                       : SumAll<T, Pairing::kAdjacent>(rotation);
  });
}

}  // namespace fused_rope::cpu
