#include "custom_ops/kernels/plan/softmax.h"

namespace fused_rope::plan {
namespace {

using namespace tuning::softmax;

bool IsRagged(const SoftmaxParams& params) {
  const auto addresses = {params.scores, params.mask.data, params.gradient};
  const bool aligned = std::all_of(addresses.begin(), addresses.end(), [](const void* address) {
    return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
  });
  return !aligned || params.keys % WidestOf(params.dtype) != 0 || params.mask.keys != params.keys;
}

Dim3 BlockFor(uint32_t row_threads, uint32_t max_threads) {
  const uint32_t x = TeamSizeFor(row_threads, kLeastBusyPercent);
  if (FitOf(x) != Fit::kAnywhere) return {x, std::max(kBlockThreads / x, 1u)};

  // Else the fewest rows that are worth a launch and nearly fill their last warp.
  uint32_t y = std::max(kLeastBlockThreads / x, 1u);
  const auto is_full = [&] {
    return 100 * x * y >= kLeastFullPercent * CeilDiv<uint32_t>(x * y, kWarpThreads) * kWarpThreads;
  };
  while (!is_full() && x * (y + 1) <= max_threads) ++y;
  return {x, y};
}

SoftmaxPlan PlanRows(Kernel kernel, const SoftmaxParams& params, RowIndex extents,
                     uint32_t max_threads) {
  const bool is_ragged = IsRagged(params);
  const int width = WidestOf(params.dtype);
  const uint32_t overhang = is_ragged ? width - 1 : 0;
  const uint32_t tiles = CeilDiv<uint32_t>(params.keys + overhang, kTileVectors * width);
  const Dim3 block = BlockFor(CeilDiv(tiles, CeilDiv(tiles, max_threads)), max_threads);
  Instance instance{{}, kernel, params.dtype, width};
  instance.is_ragged = is_ragged;
  return {{instance, {CeilDiv(extents.Product(), block.y)}, block},
          {RowOrder::Of(extents), CeilDiv(tiles, block.x), 0}};
}

}  // namespace

SoftmaxPlan PlanSoftmax(Kernel kernel, const SoftmaxParams& params) {
  const uint32_t max_threads = kernel == Kernel::kSoftmax ? kMaxBlockThreads : kMostBackwardThreads;
  SoftmaxPlan plan = PlanRows(kernel, params, params.extents, max_threads);
  Instance& instance = plan.launch.instance;
  instance.has_spans = plan.tiling.spans > 1;

  // No prefetch for rows that are only partly read, or that keep L2 busy already.
  if (params.causal || (instance.is_ragged && params.keys < kPrefetchLeastRaggedKeys)) return plan;
  const bool has_large_mask = params.mask.kind != MaskKind::kNone && params.mask.extents.query > 1;
  const uint32_t inputs = 1 + (params.gradient != nullptr) + has_large_mask;
  plan.tiling.rows_ahead = tuning::kThreadsAhead / inputs / plan.launch.block.x;
  return plan;
}

MaskGradientPlan PlanMaskGradient(const SoftmaxParams& params) {
  auto [launch, own] = PlanRows(Kernel::kMaskGradient, params, params.mask.extents, kBlockThreads);
  const RowOrder sharers = RowOrder::Of(params.Sharing());
  launch.grid.x = CheckedCount(int64_t{launch.grid.x} * own.spans);
  const uint32_t run_length =
      CeilDiv(sharers.count, std::min(CeilDiv(kEnoughMaskBlocks, launch.grid.x), kMostMaskRuns));
  const uint32_t runs = launch.grid.y = CeilDiv(sharers.count, run_length);
  MaskGradientPlan plan{launch, {own.rows, sharers, Divider(own.spans), run_length}, {}};
  if (runs == 1) return plan;
  const DType dtype = params.mask.kind == MaskKind::kWide ? DType::kFloat32 : params.dtype;
  const int64_t size = int64_t{own.rows.count} * params.keys;
  plan.sum = PlanSumRows(params.dtype, {runs, size, params.mask_gradient, dtype});
  return plan;
}

std::ostream& operator<<(std::ostream& out, const SoftmaxPlan& plan) {
  return out << "rows " << plan.tiling.rows.count << ": " << plan.launch << " spans "
             << plan.tiling.spans << " prefetch " << plan.tiling.rows_ahead;
}

std::ostream& operator<<(std::ostream& out, const MaskGradientPlan& plan) {
  return out << "rows " << plan.tiling.rows.count << ": " << plan.launch << plan.sum;
}

}  // namespace fused_rope::plan
