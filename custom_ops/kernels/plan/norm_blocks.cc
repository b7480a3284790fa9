#include "custom_ops/kernels/plan/norm_blocks.h"

#include <cmath>
#include <numeric>

namespace fused_rope::plan {
namespace {

using namespace tuning::norm;

// Shared memory that a block takes besides the dynamic: for its teams' sums, and for the driver.
uint32_t StaticBytes(const Instance& x) {
  const uint32_t sums = (x.kernel == Kernel::kNorm ? 1 : 2) * (x.heads + 1);
  return 2 * (kMaxTeams + kWarpThreads) * sums * sizeof(float) + (1 << 10);
}

// Backward's blocks end by adding up their sums for each weight, in place of all the rest.
uint32_t LayOutSharedMemory(const Instance& x, uint32_t threads, uint32_t cells,
                            NormTiling& tiling) {
  tiling.cell_bytes = cells * CellPairs(x.width) * 4 * sizeof(float);
  if (x.kernel == Kernel::kNorm) return tiling.cell_bytes;
  const uint32_t staged_vectors = IsStaged(x) ? 4 * x.heads : 0;
  tiling.states_start = tiling.cell_bytes + threads * staged_vectors * kVectorBytes;
  return std::max(tiling.states_start + threads * SharedStateBytes(x),
                  threads * kWeightedParts * StateBytes(x));
}

// Parts whose teams are alike share the first section, and so their angles. But in forward, one
// that is only copied would wait for those, which matters unless the work is small.
void FormSections(const Work& work, const Instance& instance, uint32_t most_threads,
                  NormTiling& tiling) {
  const bool are_alike = std::all_of(work.parts, work.parts + kMaxParts, [&](const Part& x) {
    return x.heads == 0 || (x.norm != Norm::kAcrossHeads && x.width == work.head_dim);
  });
  const bool copies_join =
      instance.kernel == Kernel::kNormBackward || DataBytes(work) <= kSmallBytes;
  for (int i = 0; i < kMaxParts; ++i) {
    const Part& part = work.parts[i];
    if (part.heads == 0) continue;
    NormSection& s = tiling.sections[are_alike && (part.rotates || copies_join) ? 0 : i];
    s.spans_heads = part.norm == Norm::kAcrossHeads;
    s.normalises |= part.norm != Norm::kNone;
    s.rotates |= part.rotates;
    s.inverse_size = 1.0f / part.NormSize();
    const int window = part.width == work.head_dim ? work.rotary_dim : 0;
    s.slots = SlotMap::Of(work.rotary_start, window, part.width - window, instance.width);
    s.row_threads = Divider(s.slots.count);

    // A piece leaves the sums of one head only, so a head that is cut has a row to itself.
    const uint32_t row_heads = s.slots.count > most_threads && !s.spans_heads ? 1 : instance.heads;
    const uint32_t heads = part.heads_per_group, group_rows = CeilDiv(heads, row_heads);
    const uint32_t rows = part.heads / heads * group_rows;
    tiling.rows[i] = {Divider(group_rows), heads / group_rows, heads % group_rows};
    s.unit_threads = s.slots.count * (s.spans_heads ? rows : 1);
    for (int later = i + 1; later <= kMaxParts; ++later) {
      s.first_unit[later] += s.spans_heads ? 1 : rows;
    }
  }
}

void FormTeams(uint32_t most_threads, NormTiling& tiling) {
  for (NormSection& s : tiling.sections) {
    if (s.Units() == 0) continue;
    const uint32_t pieces = CeilDiv(s.unit_threads, most_threads);
    const uint32_t threads = CeilDiv(s.unit_threads, pieces);
    s.pieces = Divider(pieces);
    s.team_threads = Divider(s.normalises ? TeamSizeFor(threads, kLeastBusyPercent) : threads);
    s.token_teams = Divider(s.Units() * pieces);
    s.first_sum = tiling.token_sums;
    if (s.IsCut() && s.normalises) tiling.token_sums += s.token_teams.divisor();
  }
}

// Fills blocks of so many threads with teams. Returns how many such blocks a multiprocessor holds.
uint32_t FillBlocks(uint32_t threads, const Card& card, NormPlan& plan) {
  const Instance& instance = plan.launch.instance;
  uint32_t cells = 0;
  for (NormSection& s : plan.tiling.sections) {
    if (s.Units() == 0) continue;
    const uint32_t size = s.team_threads.divisor(), teams = s.token_teams.divisor();
    s.block_teams = s.IsCut() ? 1 : threads / size;
    if (FitOf(size) == Fit::kAnywhere && threads / size >= kMaxTeams) return 0;
    if (!s.rotates || instance.tables != Tables::kNone) continue;
    const uint32_t latest_start = teams - std::gcd(teams, s.block_teams);
    const uint32_t tokens = CeilDiv(latest_start + s.block_teams, teams);
    s.cell_threads = Divider(threads / tokens);
    s.token_cells = s.spans_heads ? s.slots.rotated : std::min(s.slots.rotated, size);
    cells = std::max(cells, tokens * s.token_cells);
  }

  plan.launch.block = {threads};
  plan.launch.shared_bytes = LayOutSharedMemory(instance, threads, cells, plan.tiling);
  return std::min({std::min<uint32_t>(instance.threads, card.max_threads) / threads,
                   card.max_blocks,
                   card.shared_bytes / (plan.launch.shared_bytes + StaticBytes(instance))});
}

bool WantsLockstep(const NormPlan& plan, const Card& card) {
  const Instance& x = plan.launch.instance;
  return IsStaged(x) && x.tables == Tables::kLikeData && !plan.tiling.HasBarriers() &&
         !IsFast(card) && DataBytes(plan.work) >= kLockstepBytes;
}

uint32_t LeastThreads(const NormPlan& plan, const Card& card) {
  const Instance& x = plan.launch.instance;
  const bool is_forward = x.kernel == Kernel::kNorm;
  const bool needs_blocks = IsFast(card) && DataBytes(plan.work) >= kLargeBytes;
  if (plan.tiling.is_in_lockstep || (!is_forward && plan.work.SpansHeads() && !needs_blocks)) {
    return kLeastLoneBlockThreads;
  }
  const bool may_be_small = x.tables != Tables::kNone && (is_forward || plan.tiling.HasBarriers());
  return may_be_small ? kLeastSmallBlockThreads : kLeastBlockThreads;
}

// The size of block that keeps the most threads busy, allowing for what a large one loses. Idle
// threads count for more than absent ones, as they take instructions.
uint32_t FillBestBlocks(uint32_t most_threads, const Card& card, NormPlan& plan) {
  const bool is_forward = plan.launch.instance.kernel == Kernel::kNorm;
  uint32_t least = std::min(LeastThreads(plan, card), most_threads);
  for (const NormSection& s : plan.tiling.sections)
    least = std::max(least, s.team_threads.divisor());
  const float loss = is_forward ? kForwardBlockLoss : kBackwardBlockLoss;
  float best = 0;
  uint32_t chosen = 0;
  for (uint32_t threads = CeilDiv<uint32_t>(least, kWarpThreads) * kWarpThreads;
       threads <= most_threads; threads += kWarpThreads) {
    const uint32_t resident = FillBlocks(threads, card, plan) * threads;
    if (resident == 0) continue;
    const float score = std::sqrt(resident) / (BlocksPerToken(plan.tiling) * threads) *
                        (1 - loss * threads / kMaxBlockThreads);
    if (score > best) best = score, chosen = threads;
  }
  return chosen > 0 ? FillBlocks(chosen, card, plan) : 0;
}

}  // namespace

double BlocksPerToken(const NormTiling& tiling) {
  double blocks = 0;
  for (const NormSection& s : tiling.sections) {
    if (s.Units() > 0) blocks += 1.0 * s.token_teams.divisor() / s.block_teams;
  }
  return blocks;
}

uint32_t LayOutBlocks(const Instance& instance, const Card& card, bool allows_pieces,
                      NormPlan& plan) {
  NormTiling& tiling = plan.tiling;
  plan.launch.instance = instance;
  // Smaller pieces, for as long as the card's shared memory is too small for one.
  for (uint32_t most = allows_pieces ? kPieceThreads : instance.threads; most % kWarpThreads == 0;
       most /= 2) {
    tiling = {};
    FormSections(plan.work, instance, most, tiling);
    FormTeams(most, tiling);
    tiling.is_in_lockstep = WantsLockstep(plan, card);
    const auto is_cut = [](const NormSection& s) { return s.IsCut(); };
    if (!allows_pieces && std::any_of(tiling.sections, tiling.sections + kMaxParts, is_cut)) break;
    if (const uint32_t resident = FillBestBlocks(most, card, plan)) return resident;
  }
  return 0;
}

}  // namespace fused_rope::plan
