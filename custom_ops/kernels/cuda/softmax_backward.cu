// With P[r, k] for the softmax and u[r, k] for the output's gradient after the same dropout, both
// as [rows, keys]:
//
//   d[r, k] = P[r, k] * (u[r, k] - the sum of P[r, :] * u[r, :])
//   the scores' gradient = d * scale,    the mask's = the sum of d over the rows that share its row
//
// The first kernel writes the gradient of the scores. For the mask's, it also leaves a summary of
// each row. From the summaries a second kernel computes d again, and sums it in registers. So there
// are no atomics, and no scratch as large as the scores.
#include "custom_ops/kernels/cuda/softmax.cuh"
#include "custom_ops/kernels/cuda/sum_rows.h"

namespace fused_rope::cuda {
namespace {

using namespace tuning::softmax;

struct RowSummary {
  float max;
  float inverse_sum;
  float mean;  // Of the kept gradients, weighted by the softmax.
};

// What backward needs of a thread's keys.
template <typename T, typename Tile>
class Terms {
 public:
  // `draw` gives the dropout bits, once the loads are in flight.
  template <typename Draw>
  __device__ void Read(const SoftmaxParams& params, const Row& row, const Tile& tile,
                       const Draw& draw) {
    const auto scores = ReadVisible<T>(params, params.scores, row, tile);
    gradient_ = ReadVisible<T>(params, params.gradient, row, tile);
    const uint32_t kept = draw();
    exponentials_.Compute(params, row, tile, scores);
#pragma unroll
    for (int v = 0; v < kTileVectors; ++v) {
      // Infinity at a masked key would spoil the row.
      gradient_.vectors[v].KeepOnly([&](int i) {
        return (kept >> (v * Tile::kWidth + i) & 1) && exponentials_[v * Tile::kWidth + i] != 0;
      });
    }
  }

  __device__ Sums<2> Sum() const {
    Sums<2> sums{exponentials_.max()};
#pragma unroll
    for (int i = 0; i < Tile::kKeys; ++i) {
      sums.values[0] += exponentials_[i];
      sums.values[1] += exponentials_[i] * gradient_[i];
    }
    return sums;
  }

  // A function from a key's index to `factor` times its logit's gradient.
  __device__ auto Gradients(const RowSummary& row, float factor) const {
    factor *= Exp(exponentials_.max() - row.max) * row.inverse_sum;
    return [=](int i) { return factor * exponentials_[i] * (gradient_[i] - row.mean); };
  }

 private:
  Exponentials<T, Tile> exponentials_;
  typename Tile::template Raw<T> gradient_;
};

// The first spans of a long row keep their dropout bits for the way back. A block has one such row.
template <typename Draw>
__device__ uint32_t DrawnOnce(uint32_t span, int step, const Draw& draw) {
  constexpr int kSpans = kSpansWithDrawnBits;
  __shared__ uint32_t drawn[kSpans][kMostBackwardThreads];
  if (span < kSpans && step > 0) return drawn[span][threadIdx.x];
  const uint32_t kept = draw();
  if (span < kSpans) drawn[span][threadIdx.x] = kept;
  return kept;
}

template <typename T, typename Tile, bool kOneSpan>
__global__ void __launch_bounds__(kMostBackwardThreads)
    ScoresKernel(const __grid_constant__ SoftmaxParams params,
                 const __grid_constant__ RowTiling tiling, RowSummary* summaries) {
  const uint32_t number = OwnRowNumber();
  const RowIndex index = tiling.rows.Locate(min(number, tiling.rows.count - 1));
  AwaitEarlierKernels();
  const Row row = Row::At(params, index, number < tiling.rows.count);

  if (kOneSpan) PrefetchLaterRows<T>(params, tiling);

  Terms<T, Tile> terms;
  Sums<2> sums;
  RowSummary summary;
  const auto read = [&](uint32_t span, int step) {
    const Tile tile(span, row.start);
    const uint64_t seed = *params.saved_seed;
    const auto draw = [&] { return tile.Kept(params.dropout, seed, row.place); };
    terms.Read(params, row, tile, [&] { return kOneSpan ? draw() : DrawnOnce(span, step, draw); });
  };
  const auto add = [&] { kOneSpan ? void(sums = terms.Sum()) : sums.Add(terms.Sum()); };
  const auto finish = [&] {
    sums.AddOverRow();
    summary = {sums.max, sums.InverseOfFirst(), sums.values[1] * sums.InverseOfFirst()};
    if (summaries && row.keys > 0 && threadIdx.x == 0) summaries[number] = summary;
  };
  const auto write = [&](uint32_t span) {
    const auto gradients = terms.Gradients(summary, params.scale * params.dropout.boost);
    Tile(span, row.start).template Write<T>(params.out, row.start, row.keys, gradients);
  };
  WalkSpans<kOneSpan>(tiling, read, add, finish, write);
}

template <typename T, typename Tile>
__global__ void __launch_bounds__(kBlockThreads)
    MaskKernel(const __grid_constant__ SoftmaxParams params,
               const __grid_constant__ MaskTiling tiling, RowSummary* summaries, float* partials) {
  const uint32_t number = tiling.spans.Quotient(blockIdx.x) * blockDim.y + threadIdx.y;
  const bool exists = number < tiling.rows.count;
  const RowIndex first = tiling.rows.Locate(exists ? number : 0);
  // Each row of the scores is aligned differently, so the tile is laid out as for an aligned one.
  const Tile tile(tiling.spans.Remainder(blockIdx.x), 0);
  const uint32_t begin = blockIdx.y * tiling.run_length;

  AwaitEarlierKernels();
  const uint64_t seed = *params.saved_seed;
  float sums[Tile::kKeys] = {};
  for (uint32_t n = begin; n < min(begin + tiling.run_length, tiling.sharers.count); ++n) {
    const RowIndex index = first + tiling.sharers.Locate(n);
    const RowSummary summary = summaries[RowNumber(index, params.extents)];
    Terms<T, Tile> terms;
    const Row row = Row::At(params, index, exists);
    terms.Read(params, row, tile, [&] { return tile.Kept(params.dropout, seed, row.place); });
    const auto gradients = terms.Gradients(summary, params.dropout.boost);
#pragma unroll
    for (int i = 0; i < Tile::kKeys; ++i) sums[i] += gradients(i);
  }

  const int64_t start = (int64_t{blockIdx.y} * tiling.rows.count + number) * params.keys;
  const uint32_t keys = exists ? params.keys : 0;
  const auto sum = [&](int i) { return sums[i]; };
  if (partials || params.mask.kind == MaskKind::kWide) {
    tile.template Write<float>(partials ? partials : params.mask_gradient, start, keys, sum);
  } else {
    tile.template Write<T>(params.mask_gradient, start, keys, sum);
  }
}

void LaunchForMask(const SoftmaxParams& params, RowSummary* summaries, const Scratch& scratch,
                   cudaStream_t stream) {
  const MaskGradientPlan plan = PlanMaskGradient(params);
  const auto kernel = KernelFor<Kernel::kMaskGradient>(Printed(plan).launch, [](auto listed) {
    return MaskKernel<typename decltype(listed)::T, TileOf<decltype(listed)>>;
  });
  float* const partials = RowsFor(plan.sum, scratch);
  LaunchKernel(kernel, plan.launch, stream, params, plan.tiling, summaries, partials);
  SumRows(plan.sum, partials, stream);
}

}  // namespace

void SoftmaxBackward(const SoftmaxParams& params, const Scratch& scratch, cudaStream_t stream) {
  const SoftmaxPlan plan = PlanSoftmax(Kernel::kSoftmaxBackward, params);
  const auto kernel = KernelFor<Kernel::kSoftmaxBackward>(Printed(plan).launch, [](auto listed) {
    using Listed = decltype(listed);
    return ScoresKernel<typename Listed::T, TileOf<Listed>, !Listed::kInstance.has_spans>;
  });
  RowSummary* summaries = nullptr;
  if (params.mask_gradient) {
    constexpr int64_t kFloats = sizeof(RowSummary) / sizeof(float);
    summaries = reinterpret_cast<RowSummary*>(scratch(kFloats * plan.tiling.rows.count));
  }
  LaunchKernel(kernel, plan.launch, stream, params, plan.tiling, summaries);
  if (summaries) LaunchForMask(params, summaries, scratch, stream);
}

}  // namespace fused_rope::cuda
