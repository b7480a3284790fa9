// For each row r and key k, with scores and out as [rows, keys]:
//
//   logit[r, k] = scores[r, k] * scale + mask[r, k]
//   out[r, k] = exp(logit[r, k]) / (the sum of exp(logit[r, :])) * (kept[r, k] ? boost : 0)
#include "custom_ops/kernels/cuda/softmax.cuh"

namespace fused_rope::cuda {
namespace {

template <typename T, typename Tile, bool kOneSpan>
__global__ void __launch_bounds__(kMaxBlockThreads)  // Which leaves each 64 registers.
    SoftmaxKernel(const __grid_constant__ SoftmaxParams params,
                  const __grid_constant__ RowTiling tiling) {
  const uint32_t number = OwnRowNumber();
  const RowIndex index = tiling.rows.Locate(min(number, tiling.rows.count - 1));
  AwaitEarlierKernels();
  if (params.saved_seed && number == 0 && threadIdx.x == 0) *params.saved_seed = params.seed;
  const Row row = Row::At(params, index, number < tiling.rows.count);

  if (kOneSpan) PrefetchLaterRows<T>(params, tiling);

  Exponentials<T, Tile> exponentials;
  Sums<1> sums;
  uint32_t kept;
  const auto read = [&](uint32_t span, int step) {
    const Tile tile(span, row.start);
    const auto scores = ReadVisible<T>(params, params.scores, row, tile);
    // Drawn while the scores arrive, and only for a span that is about to be written.
    if (step >= 0) kept = tile.Kept(params.dropout, params.seed, row.place);
    exponentials.Compute(params, row, tile, scores);
  };
  const auto add = [&] {
    Sums<1> own{exponentials.max()};
#pragma unroll
    for (int i = 0; i < Tile::kKeys; ++i) own.values[0] += exponentials[i];
    kOneSpan ? void(sums = own) : sums.Add(own);
  };
  const auto finish = [&] { sums.AddOverRow(); };
  const auto write = [&](uint32_t span) {
    const float factor =
        Exp(exponentials.max() - sums.max) * sums.InverseOfFirst() * params.dropout.boost;
    Tile(span, row.start).template Write<T>(params.out, row.start, row.keys, [&](int i) {
      return kept >> i & 1 ? exponentials[i] * factor : 0;
    });
  };
  WalkSpans<kOneSpan>(tiling, read, add, finish, write);
}

}  // namespace

void Softmax(const SoftmaxParams& params, cudaStream_t stream) {
  const SoftmaxPlan plan = PlanSoftmax(Kernel::kSoftmax, params);
  const auto kernel = KernelFor<Kernel::kSoftmax>(Printed(plan).launch, [](auto listed) {
    using Listed = decltype(listed);
    return SoftmaxKernel<typename Listed::T, TileOf<Listed>, !Listed::kInstance.has_spans>;
  });
  LaunchKernel(kernel, plan.launch, stream, params, plan.tiling);
}

}  // namespace fused_rope::cuda
