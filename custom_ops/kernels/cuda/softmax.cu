#include "custom_ops/kernels/cuda/softmax.cuh"

namespace fused_rope::cuda {
namespace {

constexpr int kMaxThreads = 1024;  // Which leaves each 64 registers.

template <typename T, int kWidth, bool kOneSpan>
__global__ void __launch_bounds__(kMaxThreads)
    SoftmaxKernel(const __grid_constant__ SoftmaxParams params,
                  const __grid_constant__ RowTiling tiling) {
  const uint32_t number = tiling.OwnNumber();
  const RowIndex index = tiling.rows.Locate(min(number, tiling.rows.count - 1));
  AwaitEarlierKernels();
  if (params.saved_seed && number == 0 && threadIdx.x == 0) *params.saved_seed = params.seed;
  const Row row = Row::At(params, index, number < tiling.rows.count);

  Exponentials<T, kWidth> exponentials;
  Sums<1> sums;
  uint32_t kept;
  tiling.Walk<kOneSpan>(
      [&](uint32_t span) {
        const Tile<kWidth> tile(span);
        const auto scores = tile.template Read<T>(params.scores, row.start, row.visible);
        kept = tile.Kept(params.dropout, params.seed, row);  // While the scores are on their way.
        exponentials.Compute(params, row, tile, scores);
      },
      [&] {
        Sums<1> own{exponentials.max()};
#pragma unroll
        for (int i = 0; i < kTileKeys<kWidth>; ++i) own.values[0] += exponentials[i];
        kOneSpan ? void(sums = own) : sums.Add(own);
      },
      [&] { sums.AddOverRow(); },
      [&](uint32_t span) {
        const float factor =
            Exp(exponentials.max() - sums.max) * sums.InverseOfFirst() * params.dropout.boost;
        Tile<kWidth>(span).template Write<T>(params.out, row.start, row.keys, [&](int i) {
          return kept >> i & 1 ? exponentials[i] * factor : 0;
        });
      });
}

}  // namespace

void Softmax(const SoftmaxParams& params, cudaStream_t stream) {
  WithSoftmaxKernel(params, [&](auto tag, auto width) {
    using T = typename decltype(tag)::Type;
    constexpr int kWidth = decltype(width)::value;
    const auto [tiling, shape] =
        SoftmaxLaunch::Of<kWidth>(params.extents, params.keys, kMaxThreads);
    const auto kernel =
        tiling.spans == 1 ? SoftmaxKernel<T, kWidth, true> : SoftmaxKernel<T, kWidth, false>;
    LaunchKernel(kernel, shape, stream, params, tiling);
  });
}

}  // namespace fused_rope::cuda
