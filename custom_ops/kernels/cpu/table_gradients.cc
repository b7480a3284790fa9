// x and g, the gradient of y, are [batch, seq, heads, head_dim]. For a row of the tables, and a
// pair of elements a and b, the sums run over every part, head and token that reads that row:
//
//   cos's gradient[row, a] = sum(g[a] * x[a])      sin's gradient[row, a] = -sum(g[a] * x[b])
//   cos's gradient[row, b] = sum(g[b] * x[b])      sin's gradient[row, b] = sum(g[b] * x[a])
//
// x's gradient is the transposed rotation of g. Threads take ranges of rows.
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

  static PairSteps Of(const Work& work, bool is_adjacent, int64_t element_stride) {
    return {work.rotary_start * element_stride, (is_adjacent ? 2 : 1) * element_stride,
            (is_adjacent ? 1 : work.rotary_dim / 2) * element_stride};
  }
};

// One thread adds up a whole row, so the sums are float64.
template <typename T>
void AddToken(const Work& work, Token token, std::vector<PairSums<double>>& sums) {
  const bool is_adjacent = work.pairing == Pairing::kAdjacent;
  const auto real = [](T value) -> double { return static_cast<RealFor<T>>(value); };
  for (const Part& part : work.parts) {
    const auto in_g = PairSteps::Of(work, is_adjacent, part.y.strides.element);
    const auto in_x =
        PairSteps::Of(work, is_adjacent || work.from_adjacent, part.x.strides.element);
    for (int head = 0; head < part.heads; ++head) {
      const T* gs = static_cast<const T*>(part.y.data) + part.y.strides.Offset(token, head);
      const T* xs = static_cast<const T*>(part.x.data) + part.x.strides.Offset(token, head);
      for (int64_t pair = 0; pair < work.rotary_dim / 2; ++pair) {
        const int64_t g = in_g.first + pair * in_g.to_next, x = in_x.first + pair * in_x.to_next;
        sums[pair].Add(real(xs[x]), real(xs[x + in_x.to_partner]), real(gs[g]),
                       real(gs[g + in_g.to_partner]));
      }
    }
  }
}

template <typename T, typename Entry>
void SumRows(const Work& work) {
  const Token rows = TableRows(work), sharers = RowSharers(work);
  const int64_t row_bytes = work.Heads() * work.head_dim * sizeof(T) * sharers.batch * sharers.seq;
  ParallelFor(int64_t{rows.batch} * rows.seq, row_bytes, [&](uint32_t begin, uint32_t end) {
    std::vector<PairSums<double>> sums;
    for (uint32_t index = begin; index < end; ++index) {
      const Token row{index / rows.seq, index % rows.seq};
      sums.assign(work.rotary_dim / 2, {});
      for (uint32_t i = 0; i < sharers.batch * sharers.seq; ++i) {
        AddToken<T>(work, {row.batch + i / sharers.seq, row.seq + i % sharers.seq}, sums);
      }
      for (uint32_t pair = 0; pair < sums.size(); ++pair) {
        ForEachTableEntry(work, row, pair, sums[pair],
                          [&](int64_t at, RealFor<T> cos, RealFor<T> sin) {
                            Assign(static_cast<Entry*>(work.cos_gradient.data)[at], cos);
                            Assign(static_cast<Entry*>(work.sin_gradient.data)[at], sin);
                          });
      }
    }
  });
}

void RotateGradients(Work work) {
  work.transposed = true;
  for (Part& part : work.parts) part = Part::Of(part.y, part.x_gradient, part.heads, part.width);
  Rotate(work);
}

}  // namespace

void TableGradients(const Work& work) {
  RotateGradients(work);
  DispatchDType<Float16, BFloat16>(work.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    work.angles.tables_are_wide ? SumRows<T, RealFor<T>>(work) : SumRows<T, T>(work);
  });
}

}  // namespace fused_rope::cpu
