#include "custom_ops/kernels/cuda/softmax.cuh"

namespace fused_rope::cuda {
namespace {

template <typename T, typename Tile, bool kOneSpan>
__global__ void __launch_bounds__(kMaxBlockThreads)  // Which leaves each 64 registers.
    SoftmaxKernel(const __grid_constant__ SoftmaxParams params,
                  const __grid_constant__ RowTiling tiling) {
  const uint32_t number = tiling.OwnNumber();
  const RowIndex index = tiling.rows.Locate(min(number, tiling.rows.count - 1));
  AwaitEarlierKernels();
  if (params.saved_seed && number == 0 && threadIdx.x == 0) *params.saved_seed = params.seed;
  const Row row = Row::At(params, index, number < tiling.rows.count);

  if (kOneSpan) tiling.Prefetch<T>(params);

  Exponentials<T, Tile> exponentials;
  Sums<1> sums;
  uint32_t kept;
  tiling.Walk<kOneSpan>(
      [&](uint32_t span, int step) {
        const Tile tile(span, row.start);
        const auto scores = ReadVisible<T>(params, params.scores, row, tile);
        // While the scores arrive, and only for those that are about to be written.
        if (step >= 0) kept = tile.Kept(params.dropout, params.seed, row.place);
        exponentials.Compute(params, row, tile, scores);
      },
      [&] {
        Sums<1> own{exponentials.max()};
#pragma unroll
        for (int i = 0; i < Tile::kKeys; ++i) own.values[0] += exponentials[i];
        kOneSpan ? void(sums = own) : sums.Add(own);
      },
      [&] { sums.AddOverRow(); },
      [&](uint32_t span) {
        const float factor =
            Exp(exponentials.max() - sums.max) * sums.InverseOfFirst() * params.dropout.boost;
        Tile(span, row.start).template Write<T>(params.out, row.start, row.keys, [&](int i) {
          return kept >> i & 1 ? exponentials[i] * factor : 0;
        });
      });
}

}  // namespace

void Softmax(const SoftmaxParams& params, cudaStream_t stream) {
  WithSoftmaxKernel(params, [&](auto tag, auto tile) {
    using T = typename decltype(tag)::Type;
    using Tile = typename decltype(tile)::Type;
    const auto [tiling, shape] = SoftmaxLaunch::Of<Tile>(params, kMaxBlockThreads);
    const auto kernel =
        tiling.spans == 1 ? SoftmaxKernel<T, Tile, true> : SoftmaxKernel<T, Tile, false>;
    LaunchKernel(kernel, shape, stream, params, tiling);
  });
}

}  // namespace fused_rope::cuda
