#include "custom_ops/kernels/table_gradients.h"

#include <vector>

#include "custom_ops/kernels/cpu/elements.h"
#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

// Where the window's pairs lie in a head, in elements.
struct PairSteps {
  int64_t first;
  int64_t to_next;
  int64_t to_partner;

  static PairSteps Of(const RotateParams& rotation, bool is_adjacent, int64_t element_stride) {
    return {rotation.rotary_start * element_stride, (is_adjacent ? 2 : 1) * element_stride,
            (is_adjacent ? 1 : rotation.rotary_dim / 2) * element_stride};
  }
};

// One thread adds up a whole row, so the sums are float64.
template <typename T>
void AddToken(const TableGradientParams& params, Token token, std::vector<PairSums<double>>& sums) {
  const RotateParams& rotation = params.rotation;
  const bool is_adjacent = rotation.pairing == Pairing::kAdjacent;
  const auto real = [](T value) -> double { return static_cast<RealFor<T>>(value); };
  for (int i = 0; i < kMaxOperands; ++i) {
    const Operand& operand = rotation.operands[i];
    const auto in_g = PairSteps::Of(rotation, is_adjacent, operand.in_strides.element);
    const auto in_x =
        PairSteps::Of(rotation, is_adjacent || rotation.from_adjacent, params.x_strides[i].element);
    for (int head = 0; head < operand.heads; ++head) {
      const T* gs = static_cast<const T*>(operand.in) + operand.in_strides.Offset(token, head);
      const T* xs = static_cast<const T*>(params.x[i]) + params.x_strides[i].Offset(token, head);
      for (int64_t pair = 0; pair < rotation.rotary_dim / 2; ++pair) {
        const int64_t g = in_g.first + pair * in_g.to_next, x = in_x.first + pair * in_x.to_next;
        sums[pair].Add(real(xs[x]), real(xs[x + in_x.to_partner]), real(gs[g]),
                       real(gs[g + in_g.to_partner]));
      }
    }
  }
}

template <typename T, typename Entry>
void SumRows(const TableGradientParams& params) {
  const RotateParams& rotation = params.rotation;
  const Token rows = params.Rows(), sharers = params.Sharers();
  const int64_t row_bytes = rotation.TokenBytes(sizeof(T)) * sharers.batch * sharers.seq;
  ParallelFor(int64_t{rows.batch} * rows.seq, row_bytes, [&](uint32_t begin, uint32_t end) {
    std::vector<PairSums<double>> sums;
    for (uint32_t index = begin; index < end; ++index) {
      const Token row{index / rows.seq, index % rows.seq};
      sums.assign(rotation.rotary_dim / 2, {});
      for (uint32_t i = 0; i < sharers.batch * sharers.seq; ++i) {
        AddToken<T>(params, {row.batch + i / sharers.seq, row.seq + i % sharers.seq}, sums);
      }
      for (uint32_t pair = 0; pair < sums.size(); ++pair) {
        params.Store<Entry>(row, pair, sums[pair], [](Entry* to, double value) {
          Assign(*to, static_cast<RealFor<T>>(value));
        });
      }
    }
  });
}

}  // namespace

void TableGradients(const TableGradientParams& params) {
  Rotate(params.rotation);
  DispatchDType<Float16, BFloat16>(params.rotation.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    params.rotation.angles.tables_are_wide ? SumRows<T, RealFor<T>>(params) : SumRows<T, T>(params);
  });
}

}  // namespace fused_rope::cpu
