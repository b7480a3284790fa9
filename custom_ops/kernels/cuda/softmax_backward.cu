// The first kernel writes the gradient of the scores. For the mask's, it also leaves three numbers
// for each row. With those a second kernel walks the rows that share a row of the mask, and sums in
// registers. So there are no atomics, and no scratch as large as the scores.
#include "custom_ops/kernels/cuda/softmax.cuh"

namespace fused_rope::cuda {
namespace {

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

constexpr int kMaxThreads = 768;  // Which leaves each 80 registers.

// The first spans of a long row keep their dropout bits for the way back. A block has one such row.
template <typename Draw>
__device__ uint32_t DrawnOnce(uint32_t span, int step, const Draw& draw) {
  constexpr int kSpans = 8;
  __shared__ uint32_t drawn[kSpans][kMaxThreads];
  if (span < kSpans && step > 0) return drawn[span][threadIdx.x];
  const uint32_t kept = draw();
  if (span < kSpans) drawn[span][threadIdx.x] = kept;
  return kept;
}

template <typename T, typename Tile, bool kOneSpan>
__global__ void __launch_bounds__(kMaxThreads)
    ScoresKernel(const __grid_constant__ SoftmaxParams params,
                 const __grid_constant__ RowTiling tiling, RowSummary* summaries) {
  const uint32_t number = tiling.OwnNumber();
  const RowIndex index = tiling.rows.Locate(min(number, tiling.rows.count - 1));
  AwaitEarlierKernels();
  const Row row = Row::At(params, index, number < tiling.rows.count);

  if (kOneSpan) tiling.Prefetch<T>(params);

  Terms<T, Tile> terms;
  Sums<2> sums;
  RowSummary summary;
  tiling.Walk<kOneSpan>(
      [&](uint32_t span, int step) {
        const Tile tile(span, row.start);
        const uint64_t seed = *params.saved_seed;
        const auto draw = [&] { return tile.Kept(params.dropout, seed, row.place); };
        terms.Read(params, row, tile,
                   [&] { return kOneSpan ? draw() : DrawnOnce(span, step, draw); });
      },
      [&] { kOneSpan ? void(sums = terms.Sum()) : sums.Add(terms.Sum()); },
      [&] {
        sums.AddOverRow();
        summary = {sums.max, sums.InverseOfFirst(), sums.values[1] * sums.InverseOfFirst()};
        if (summaries && row.keys > 0 && threadIdx.x == 0) summaries[number] = summary;
      },
      [&](uint32_t span) {
        Tile(span, row.start)
            .template Write<T>(params.out, row.start, row.keys,
                               terms.Gradients(summary, params.scale * params.dropout.boost));
      });
}

constexpr int kMaskThreads = 128;
constexpr uint32_t kEnoughBlocks = 2048;  // Several waves, on any card.
constexpr uint32_t kMaxRuns = 256;

// A mask with few rows has those that share one cut into runs, which the grid's y numbers.
struct MaskTiling {
  RowOrder rows;
  RowOrder sharers;
  Divider spans;
  uint32_t run_length;
};

template <typename T, typename Tile>
__global__ void __launch_bounds__(kMaskThreads)
    MaskKernel(const __grid_constant__ SoftmaxParams params,
               const __grid_constant__ MaskTiling tiling, RowSummary* summaries, float* partials) {
  const uint32_t number = tiling.spans.Quotient(blockIdx.x) * blockDim.y + threadIdx.y;
  const bool exists = number < tiling.rows.count;
  const RowIndex first = tiling.rows.Locate(exists ? number : 0);
  // Each of the rows lies differently in memory, so this follows the first of all.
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

template <typename T>
__global__ void SumRunsKernel(float* partials, uint32_t runs, int64_t count, void* out) {
  const int64_t i = int64_t{blockIdx.x} * kMaskThreads + threadIdx.x;
  AwaitEarlierKernels();
  if (i >= count) return;
  float sum = 0;
#pragma unroll 8
  for (uint32_t run = 0; run < runs; ++run) sum += partials[run * count + i];
  static_cast<T*>(out)[i] = static_cast<T>(sum);
}

template <typename T, typename Tile>
void LaunchForMask(const SoftmaxParams& params, RowSummary* summaries, const Scratch& scratch,
                   cudaStream_t stream) {
  auto [own, shape] = SoftmaxLaunch::Of<Tile>(params.mask.extents, params.keys, kMaskThreads);
  const RowOrder sharers = RowOrder::Of(params.Sharing());
  shape.grid.x *= own.spans;
  const uint32_t run_length =
      CeilDiv(sharers.count, std::min(CeilDiv(kEnoughBlocks, shape.grid.x), kMaxRuns));
  const uint32_t runs = shape.grid.y = CeilDiv(sharers.count, run_length);
  const int64_t count = int64_t{own.rows.count} * params.keys;
  float* partials = runs > 1 ? scratch(runs * count) : nullptr;
  const MaskTiling tiling{own.rows, sharers, Divider(own.spans), run_length};
  LaunchKernel(MaskKernel<T, Tile>, shape, stream, params, tiling, summaries, partials);
  if (!partials) return;
  LaunchKernel(params.mask.kind == MaskKind::kWide ? SumRunsKernel<float> : SumRunsKernel<T>,
               {dim3(CeilDiv<int64_t>(count, kMaskThreads)), dim3(kMaskThreads), 0}, stream,
               partials, runs, count, params.mask_gradient);
}

}  // namespace

void SoftmaxBackward(const SoftmaxParams& params, const Scratch& scratch, cudaStream_t stream) {
  WithSoftmaxKernel(params, [&](auto tag, auto tile) {
    using T = typename decltype(tag)::Type;
    using Tile = typename decltype(tile)::Type;
    const auto [tiling, shape] = SoftmaxLaunch::Of<Tile>(params, kMaxThreads);
    RowSummary* summaries = nullptr;
    if (params.mask_gradient) {
      constexpr int64_t kFloats = sizeof(RowSummary) / sizeof(float);
      summaries = reinterpret_cast<RowSummary*>(scratch(kFloats * tiling.rows.count));
    }
    const auto kernel =
        tiling.spans == 1 ? ScoresKernel<T, Tile, true> : ScoresKernel<T, Tile, false>;
    LaunchKernel(kernel, shape, stream, params, tiling, summaries);
    if (summaries) LaunchForMask<T, Tile>(params, summaries, scratch, stream);
  });
}

}  // namespace fused_rope::cuda
