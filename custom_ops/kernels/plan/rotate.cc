#include "custom_ops/kernels/plan/rotate.h"

namespace fused_rope::plan {
namespace {

using namespace tuning::rotate;

bool IsFasterStaged(const Work& work, int width) {
  return width == 1 || (width == 2 && (work.Heads() < kUnstagedLeastHeads ||
                                       work.head_dim > kUnstagedWidestHead));
}

bool IsWorthPrefetching(uint32_t slots) {
  return slots >= (slots % 2 ? kPrefetchLeastOddSlots : kPrefetchLeastSlots);
}

// Returns how many rows there are in all.
int DealHeads(const Work& work, int row_heads, Rows (&rows)[kMaxParts]) {
  uint32_t first = 0;
  for (int i = 0; i < kMaxParts; ++i) {
    const uint32_t heads = work.parts[i].heads, count = CeilDiv<uint32_t>(heads, row_heads);
    rows[i] = count > 0 ? Rows{first, count, heads / count, heads % count} : Rows{first, 0, 0, 0};
    first += count;
  }
  return first;
}

void PlanSlots(const Work& work, Launch& launch, RotateTiling& tiling) {
  const int width = launch.instance.width;
  const int row_heads = HeadsPerRow(2 * width * BytesOf(work.dtype));
  const int rows = DealHeads(work, row_heads, tiling.rows);
  const int copied = work.in_place ? 0 : work.head_dim - work.rotary_dim;
  tiling.slots = SlotMap::Of(work.rotary_start, work.rotary_dim, copied, width);

  // Groups of equal size, so that no block is mostly idle.
  const uint32_t slot_groups = CeilDiv<int>(tiling.slots.count, kBlockThreads);
  const uint32_t x = CeilDiv(tiling.slots.count, slot_groups);
  const bool heads_are_outermost = work.HeadsAreOutermost() && rows <= kMaxGridYZ;
  const int least_groups = heads_are_outermost ? rows / CeilDiv(kStreamedHeads, row_heads) : 1;
  const uint32_t y = CeilDiv(rows, std::max(CeilDiv<int>(rows, kBlockThreads / x), least_groups));
  const uint32_t row_groups = CeilDiv<uint32_t>(rows, y);
  const uint32_t z = std::min<uint32_t>(kBlockThreads / (x * y), kMaxBlockZ);
  const uint32_t inner_groups = heads_are_outermost ? 1 : row_groups;
  tiling.slot_groups = Divider(slot_groups);
  tiling.row_groups = Divider(inner_groups);

  // So many groups of rows pass through the tokens, one after another.
  const uint32_t passes = row_groups / inner_groups;
  const bool takes_turns = BatchesShareTables(work) || (passes > 1 && work.angles.ReadsTables());
  const int64_t stretch = takes_turns ? StretchOf(work, kTurnBytes * passes) : work.seq;
  const uint32_t turns = CeilDiv(work.seq, stretch);
  tiling.tokens = TokenOrder::InStretches(work, work.SeqIsOutermost() ? 1 : stretch);
  tiling.tokens_per_z = stretch * work.batch;

  const uint32_t token_blocks = inner_groups * slot_groups;
  const uint32_t ahead = tuning::kThreadsAhead / (int64_t{x} * y * token_blocks);
  const bool prefetches = IsWorthPrefetching(tiling.slots.rotated) && ahead < tiling.tokens_per_z;
  tiling.tokens_ahead = prefetches ? ahead : 0;
  const int64_t blocks = CeilDiv<int64_t>(tiling.tokens_per_z, z) * token_blocks;
  launch.grid = {CheckedCount(blocks), passes, turns};
  launch.block = {x, y, z};
  if (launch.instance.tables == Tables::kNone) {
    launch.shared_bytes = x * z * CellPairs(width) * 4 * RealBytesOf(work.dtype);
  }
}

}  // namespace

RotatePlan PlanRotate(const Work& given, const Card& card) {
  // The kernel knows no groups of heads, so it is all batches or none.
  const bool all_fit = given.batch <= kMaxHeadExtent;
  RotatePlan plan{WithBatchesAsHeads(given, 1, all_fit ? given.batch : 1), {}, {}, {}};
  plan.launch.instance = WidestInstance(Kernel::kRotate, plan.work);
  const bool stages = card.has_bulk_copies && IsFasterStaged(plan.work, plan.launch.instance.width);
  if (!stages || !TryPlanStaged(plan.work, plan.launch, plan.staged)) {
    PlanSlots(plan.work, plan.launch, plan.tiling);
  }
  return plan;
}

std::ostream& operator<<(std::ostream& out, const RotatePlan& plan) {
  out << plan.work << ": " << plan.launch;
  if (plan.launch.instance.kernel == Kernel::kRotate) {
    return out << " prefetch " << plan.tiling.tokens_ahead;
  }
  return out << " tile " << plan.staged.tile_tokens << 'x' << plan.staged.tile_heads;
}

}  // namespace fused_rope::plan
