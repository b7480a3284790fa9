// The norm's choice of an instance, and its steps.
#include "custom_ops/kernels/plan/norm.h"

#include <cmath>
#include <stdexcept>

#include "custom_ops/kernels/plan/norm_blocks.h"

namespace fused_rope::plan {
namespace {

using namespace tuning::norm;

// Groups of one head are one group of heads that lie further apart, which fills the rows.
Work WithLargeGroups(Work work) {
  for (Part& part : work.parts) {
    if (part.heads_per_group > 1 || part.heads == 0) continue;
    part.heads_per_group = part.heads;
    for (View* view : {&part.x, &part.y, &part.x_gradient})
      view->strides.head = view->strides.group;
  }
  return work;
}

// Whether the tables are large beside the data, as with one head or a few.
bool HasHeavyTables(const Work& work) {
  const Angles& angles = work.angles;
  const int entry_bytes = angles.tables_are_wide ? sizeof(float) : BytesOf(work.dtype);
  const int64_t bytes = 2 * (work.rotary_dim >> angles.per_pair) * entry_bytes;
  return angles.ReadsTables() && 100 * bytes >= kHeavyTablePercent * TokenBytes(work);
}

// How full rows of so many heads are, in percent.
int64_t RowPercent(const Work& work, int row_heads) {
  int64_t room = 0;
  for (const Part& x : work.parts) {
    room += x.heads / x.heads_per_group * CeilDiv(x.heads_per_group, row_heads) * row_heads;
  }
  return 100 * work.Heads() / room;
}

// Whether forward's rows have a good length.
bool RowsSuit(const Instance& x, const Work& work, const Card& card) {
  const bool has_wide_tables = x.tables == Tables::kFloat32;
  const int64_t small = has_wide_tables ? kSmallBytesWithWideTables : kSmallBytes;
  if (x.heads <= 2) return x.heads == 1 || DataBytes(work) > small;

  // Long rows are for work that takes many registers, or many instructions for each byte.
  const bool is_dear = has_wide_tables || work.SpansHeads() || work.parts[0].y_is_float8;
  return is_dear && IsFast(card) && DataBytes(work) >= kLargeBytes;
}

// Of an instance, if a multiprocessor holds so many of its threads. 0 is unsuitable.
float MeritOf(const Instance& x, uint32_t threads, const Work& work, const Card& card) {
  if (x.heads > 1 && RowPercent(work, x.heads) < kLeastRowPercent) return 0;
  if (x.width < WidestOf(x.dtype)) return 1;
  if (x.kernel == Kernel::kNorm) return RowsSuit(x, work, card);
  const bool threads_are_scarce = IsFast(card) && DataBytes(work) >= kMediumBytes;
  const auto& worth = threads_are_scarce ? kThreadWorthIfScarce : kThreadWorth;
  return threads * worth[SharedStates(x)];
}

// The first listed of those with the most merit, else the last that fits, and only else one that
// cuts pieces. Returns how many blocks a multiprocessor holds.
uint32_t ChooseInstance(Kernel kernel, const Card& card, NormPlan& plan) {
  const Work& work = plan.work;
  const Instance widest = WidestInstance(kernel, work);
  for (const bool allows_pieces : {false, true}) {
    NormPlan trial = plan;
    float best = 0;
    uint32_t chosen_resident = 0;
    for (const Instance& x : kInstances.Of(kernel)) {
      if (!x.IsLike(widest)) continue;
      if (kernel == Kernel::kNormBackward && StateHeads(x) < x.heads && work.SpansHeads()) continue;
      // Every call is planned, so blocks are laid out only for an instance that could win.
      const auto wins = [&](float merit) { return merit > best || best == 0; };
      if (!wins(MeritOf(x, x.threads, work, card))) continue;
      const uint32_t resident = LayOutBlocks(x, card, allows_pieces, trial);
      const float merit = MeritOf(x, resident * trial.launch.block.x, work, card);
      if (resident > 0 && wins(merit)) best = merit, chosen_resident = resident, plan = trial;
    }
    if (chosen_resident > 0) return chosen_resident;
  }
  throw std::logic_error("no block of the norm fits this GPU");
}

bool LiesLikeOneSequence(const Work& work) {
  const auto is_even = [&](const Table& x) { return x.batch_stride == work.seq * x.row_stride; };
  const Angles& angles = work.angles;
  return !work.SeqIsOutermost() && AreEvenlySpaced(work) && is_even(angles.cos) &&
         is_even(angles.sin) && is_even(angles.radians);
}

// How many of backward's blocks a multiprocessor should get, if it holds `resident` at a time.
uint32_t BlocksOfMultiprocessor(const NormPlan& plan, const Card& card, uint32_t resident) {
  const Launch& x = plan.launch;
  const bool crowds_memory =
      IsStaged(x.instance) && !IsFast(card) && x.block.x >= kLeastThreadsOfTwoWaves;
  return crowds_memory && DataBytes(plan.work) >= kTwoWavesBytes ? 2 * resident : resident;
}

// Cuts `length` into steps of equal size, at most `most`. Returns that size.
uint32_t CutEvenly(int64_t length, double most, NormTiling& tiling) {
  tiling.steps = CeilDiv(length, std::clamp<int64_t>(most, 1, length));
  return CeilDiv<int64_t>(length, tiling.steps);
}

// Where a step grows by so many tokens at a time, one wave of blocks may be a poor fit. Returns the
// multiple of them that ends soonest, with up to a few waves.
int64_t BestAdvance(int64_t length, int64_t across, double wave_tokens) {
  int64_t best = 1;
  double least_time = INFINITY;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t advance = waves * wave_tokens / across;
    const double time = advance > 0 ? waves * (CeilDiv(length, advance) + kStepsPerWave) : INFINITY;
    if (time < least_time) least_time = time, best = advance;
  }
  return best;
}

// Returns how far a thread's token moves with each step. Where the batches lie like one sequence,
// steps follow memory. Else each has a few positions of all the batches, which then read shared
// tables together, or a few whole batches if those are many and short.
Token CutBackwardSteps(const Work& work, double most_tokens, NormTiling& tiling) {
  const bool is_one_sequence = LiesLikeOneSequence(work);
  const bool along_seq = is_one_sequence || work.seq >= work.batch;
  const int64_t across = is_one_sequence ? 1 : std::min(work.seq, work.batch);
  const int64_t length = work.batch * work.seq / across;
  const uint32_t advance = CutEvenly(
      length, is_one_sequence ? most_tokens : BestAdvance(length, across, most_tokens), tiling);
  const int64_t stretch = is_one_sequence || !along_seq ? work.seq
                          : work.SeqIsOutermost()       ? 1
                                                        : advance;
  tiling.tokens = TokenOrder::InStretches(work, stretch);
  tiling.step_tokens = advance * across;
  return along_seq ? Token{0, advance} : Token{advance, 0};
}

void CountStepBlocks(NormTiling& tiling) {
  int64_t blocks = 0;
  for (int i = 0; i < kMaxParts; ++i) {
    const NormSection& s = tiling.sections[i];
    const uint32_t teams = CheckedCount(int64_t{tiling.step_tokens} * s.token_teams.divisor());
    if (s.Units() > 0) blocks += CeilDiv(teams, s.block_teams);
    tiling.first_block[i + 1] = CheckedCount(blocks);
  }
  tiling.step_blocks = Divider(blocks);
}

// None where a prefetch does not pay.
uint32_t StepsAhead(const NormPlan& plan, uint32_t resident) {
  const Instance& instance = plan.launch.instance;
  const bool is_backward = instance.kernel == Kernel::kNormBackward;
  if (IsStaged(instance)) return 1;  // For the tables.
  const bool keeps_memory_busy =
      HasHeavyTables(plan.work) || (is_backward && !plan.tiling.HasBarriers() &&
                                    resident * plan.launch.block.x > kMostThreadsThatPrefetch);
  const bool lacks_instructions = instance.width * BytesOf(instance.dtype) <= kCellsForTablesBytes;
  const int64_t step_bytes = plan.tiling.step_tokens * TokenBytes(plan.work);
  if (keeps_memory_busy || lacks_instructions || step_bytes > kLongestStepAhead) return 0;
  return CeilDiv(kBytesAhead, step_bytes * (is_backward ? 2 : 1));
}

// Whether a row's first vectors, and its second ones, each lie in runs of whole sectors. It assumes
// that heads and windows start with a sector. If they do not, the guess only costs time.
bool HasWholeRuns(const Work& work) {
  const int half_window = work.rotary_dim / 2 * BytesOf(work.dtype);
  return !work.from_adjacent && half_window >= kLeastRunBytes && half_window % kSectorBytes == 0 &&
         work.head_dim * BytesOf(work.dtype) % kSectorBytes == 0;
}

StepBytes BytesOfSteps(const Work& work, const Part& part, Token advance, int64_t steps) {
  const Angles& angles = work.angles;
  const int64_t data = steps * BytesOf(work.dtype),
                entries = angles.tables_are_wide ? steps * 4 : data;
  return {part.x.strides.OfToken(advance) * data, part.y.strides.OfToken(advance) * data,
          part.x_gradient.strides.OfToken(advance) * data,
          angles.cos.RowOffset(advance, advance.seq) * entries};
}

// Each block leaves a row of it, or the pieces of a unit leave one together.
RowSum WeightGradientOf(const NormPlan& plan, int which) {
  const Part& part = plan.work.parts[which];
  for (int i = 0; i < kMaxParts && part.weight; ++i) {
    const NormSection& s = plan.tiling.sections[i];
    if (!s.Has(which)) continue;
    const uint32_t blocks = plan.tiling.first_block[i + 1] - plan.tiling.first_block[i];
    return {blocks / s.pieces.divisor(), part.NormSize(), part.weight_gradient,
            part.weight_is_wide ? DType::kFloat32 : plan.work.dtype};
  }
  return {};
}

}  // namespace

NormPlan PlanNorm(Kernel kernel, const Work& given, const Card& card) {
  NormPlan plan{
      WithBatchesAsHeads(WithLargeGroups(given), kFewHeads, kMostBatchesAsHeads), {}, {}, {}};
  const Work& work = plan.work;
  NormTiling& tiling = plan.tiling;
  const uint32_t resident = ChooseInstance(kernel, card, plan);

  // Blocks that take all the steps should fill whole waves. Each section's last may be partly idle.
  const bool is_backward = kernel == Kernel::kNormBackward;
  const auto is_used = [](const NormSection& s) { return s.Units() > 0; };
  const double blocks = is_backward
                            ? card.multiprocessors * BlocksOfMultiprocessor(plan, card, resident)
                            : std::max(kStepThreads / plan.launch.block.x, kLeastStepBlocks);
  const double spare = std::count_if(tiling.sections, tiling.sections + kMaxParts, is_used) - 1;
  const double most_tokens = (blocks - spare) / BlocksPerToken(tiling);
  Token advance{};
  if (is_backward) {
    advance = CutBackwardSteps(work, most_tokens, tiling);
  } else {
    tiling.tokens = TokenOrder::Of(work, kTurnBytes);
    tiling.step_tokens = CutEvenly(tiling.tokens.count, most_tokens, tiling);
  }
  CountStepBlocks(tiling);
  const int64_t grid_steps = is_backward ? 1 : tiling.steps;
  plan.launch.grid = {CheckedCount(grid_steps * tiling.step_blocks.divisor())};

  tiling.cos_to_sin = reinterpret_cast<intptr_t>(work.angles.sin.data) -
                      reinterpret_cast<intptr_t>(work.angles.cos.data);
  tiling.stages_through_l1 = !HasWholeRuns(work);
  tiling.steps_ahead = StepsAhead(plan, resident);
  if (tiling.steps_ahead > 0 && tiling.steps > tiling.steps_ahead) {
    tiling.prefetching_steps = tiling.steps - tiling.steps_ahead - 1;
  }
  for (int i = 0; i < kMaxParts; ++i) {
    tiling.one_step[i] = BytesOfSteps(work, work.parts[i], advance, 1);
    tiling.to_prefetch[i] =
        BytesOfSteps(work, work.parts[i], advance, int64_t{tiling.steps_ahead} - 1);
  }
  if (is_backward && work.HasWeights()) {
    plan.sum = PlanSumRows(work.dtype, WeightGradientOf(plan, 0), WeightGradientOf(plan, 1));
  }
  return plan;
}

std::ostream& operator<<(std::ostream& out, const NormPlan& plan) {
  const NormTiling& tiling = plan.tiling;
  out << plan.work << ": " << plan.launch << " steps " << tiling.steps << " of "
      << tiling.step_tokens << " tokens, prefetch " << tiling.steps_ahead
      << (tiling.is_in_lockstep ? ", lockstep" : "") << ", teams";
  for (const NormSection& s : tiling.sections) {
    if (s.Units() > 0) out << ' ' << s.block_teams << 'x' << s.team_threads.divisor();
    if (s.IsCut()) out << " in " << s.pieces.divisor() << " pieces";
  }
  return out << plan.sum;
}

}  // namespace fused_rope::plan
