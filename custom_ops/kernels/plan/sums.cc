#include "custom_ops/kernels/plan/sums.h"

#include <stdexcept>

#include "custom_ops/kernels/plan/tuning.h"
#include "custom_ops/kernels/table_gradients.h"

namespace fused_rope::plan {

using namespace tuning::sums;
using tuning::rotate::kBlockThreads;

SumRowsPlan PlanSumRows(DType data, const RowSum& first, const RowSum& second) {
  const uint32_t rows = std::max(first.rows, second.rows);
  Dim3 block{kRowsBlockThreads};
  while (block.y * kRowsPerThread < rows && block.x > kLeastBlockElements) {
    block = {block.x / 2, block.y * 2};
  }
  const int64_t groups = CeilDiv<int64_t>(std::max(first.size, second.size), block.x);
  const Instance instance{{}, Kernel::kSumRows, data == DType::kFloat64 ? data : DType::kFloat32};
  return {{instance, {CheckedCount(groups), second.rows > 0 ? 2u : 1u}, block}, {first, second}};
}

SumHeadsPlan PlanSumHeads(const Work& work) {
  const Instance instance = WidestInstance(Kernel::kSumHeads, work);
  const TokenOrder tokens = TokenOrder::InStretches(work, work.SeqIsOutermost() ? 1 : work.seq);
  const SlotMap slots = SlotMap::Of(0, work.rotary_dim, 0, instance.width);
  const uint32_t x = std::min<uint32_t>(slots.count, kWarpThreads);
  const uint32_t y = std::clamp<int>(work.parts[0].heads / kHeadsPerThread, 1, kBlockThreads / x);
  const uint32_t z = std::min<uint32_t>(kBlockThreads / (x * y), kMaxBlockZ);
  return {
      {instance, {CeilDiv(tokens.count, z), CeilDiv(slots.count, x)}, {x, y, z}}, tokens, slots};
}

TableGradientPlan PlanTableGradients(const Work& work) {
  const Instance instance = WidestInstance(Kernel::kTableGradients, work);
  const Token rows = TableRows(work), tokens = RowSharers(work);
  const int64_t sharers = int64_t{tokens.batch} * tokens.seq * work.Heads();
  if (sharers > INT32_MAX) throw std::length_error("too many heads share a row of the tables");
  const TableGradientTiling tiling{SlotMap::Of(work.rotary_start, work.rotary_dim,
                                               work.head_dim - work.rotary_dim, instance.width),
                                   rows.batch * rows.seq,
                                   Divider(rows.seq),
                                   static_cast<uint32_t>(sharers),
                                   Divider(work.Heads()),
                                   Divider(tokens.seq)};

  const uint32_t slot_groups = CeilDiv<uint32_t>(tiling.slots.count, kMostBlockSlots);
  const uint32_t x = CeilDiv(tiling.slots.count, slot_groups);
  const uint32_t splitters = std::max<int64_t>(sharers / kHeadsPerThread, 1);
  uint32_t y = 1;  // A power of two, which leaves no threads over for the rows.
  while (2 * y <= std::min(splitters, kBlockThreads / x)) y *= 2;
  const uint32_t z = std::min<uint32_t>(kBlockThreads / (x * y), kMaxBlockZ);
  const uint32_t row_groups = CeilDiv(tiling.rows, z);
  const uint32_t splits =
      std::clamp<int64_t>(kEnoughBlocks / (int64_t{row_groups} * slot_groups), 1, splitters / y);
  TableGradientPlan plan{{instance, {row_groups, slot_groups, splits}, {x, y, z}}, tiling, {}};
  if (splits == 1) return plan;

  // Where heads share rows, one launch has the whole of the gradients, which are contiguous.
  const int64_t size = int64_t{tiling.rows} * (work.rotary_dim >> work.angles.per_pair);
  const DType dtype = instance.tables == Tables::kFloat32 ? DType::kFloat32 : work.dtype;
  plan.sum = PlanSumRows(work.dtype, {splits, size, work.cos_gradient.data, dtype},
                         {splits, size, work.sin_gradient.data, dtype});
  return plan;
}

std::ostream& operator<<(std::ostream& out, const SumRowsPlan& plan) {
  if (plan.Floats() == 0) return out;
  return out << ", then " << plan.launch << " rows " << plan.sums[0].rows << '+'
             << plan.sums[1].rows;
}

std::ostream& operator<<(std::ostream& out, const SumHeadsPlan& plan) { return out << plan.launch; }

std::ostream& operator<<(std::ostream& out, const TableGradientPlan& plan) {
  return out << plan.launch << plan.sum;
}

}  // namespace fused_rope::plan
