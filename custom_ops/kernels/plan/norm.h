// How the norm kernels share out their work.
//
//   row      A few heads of one part. A thread holds the same slot of each.
//   unit     The rows whose sums go together: one, or for a norm across heads all of a part's.
//   team     The threads that hold a unit of one token. A unit that outgrows a block is cut into
//            *pieces*, with a team each. The kernel then runs twice, the first time for the sums.
//   section  Parts that share blocks. A block takes as many teams as fit, of whatever tokens.
//   step     So many consecutive tokens, which some blocks of each section cover together.
//
// In forward, the grid has the blocks of one step after those of another. In backward, one step's
// blocks take all the steps, so that each thread can keep its sums for the weights. Backward's
// steps are cut so that a thread's addresses move by a constant from one to the next.
#pragma once

#include "custom_ops/kernels/plan/sums.h"
#include "custom_ops/kernels/plan/teams.h"

namespace fused_rope::plan {

// In backward a thread keeps two *states* from step to step: the weights of its slots, and the sums
// for their gradients. Returns how many are in shared memory: 1 is the weights, and 2 is both.
constexpr int SharedStates(const Instance& x) {
  using namespace tuning::norm;
  if (BytesOf(x.dtype) > 2) return 0;
  return (x.threads > kMostThreadsWithTwoStates) + (x.threads > kMostThreadsWithOneState);
}

// How many of a row's heads keep their own states. If they share them, they cannot span heads.
constexpr int StateHeads(const Instance& x) { return x.heads * x.width <= 8 ? x.heads : 1; }
constexpr uint32_t StateBytes(const Instance& x) {
  return StateHeads(x) * 2 * x.width * sizeof(float);
}

// A thread's, in shared memory. An odd number of vectors has no bank conflicts.
constexpr uint32_t SharedStateBytes(const Instance& x) {
  return SharedStates(x) > 0 ? SharedStates(x) * StateBytes(x) | kVectorBytes : 0;
}

// Whether the data comes through shared memory. That costs narrow vectors more in instructions than
// it saves in waiting, and beside both states it would leave L1 no room for the tables.
constexpr bool IsStaged(const Instance& x) {
  return x.kernel == Kernel::kNormBackward && x.width == WidestOf(x.dtype) && SharedStates(x) < 2;
}

struct NormSection {
  uint32_t first_unit[kMaxParts + 1];  // Of each part. Those outside the section have no units.
  SlotMap slots;
  Divider row_threads;  // slots.count again.
  uint32_t unit_threads;
  Divider pieces;
  Divider team_threads;
  Divider token_teams;
  uint32_t block_teams;
  Divider cell_threads;  // That fill the cells of each of a block's tokens.
  uint32_t token_cells;
  uint32_t first_sum;  // Among those that pieces leave for each token.
  float inverse_size;  // Of what is normalised together.
  bool spans_heads;
  bool normalises, rotates;  // Any of its parts.

  FUSED_ROPE_INLINE uint32_t Units() const { return first_unit[kMaxParts]; }
  FUSED_ROPE_INLINE bool Has(int part) const { return first_unit[part + 1] > first_unit[part]; }
  FUSED_ROPE_INLINE bool IsCut() const { return pieces.divisor() > 1; }
};

// The heads of each group are dealt out to its rows in turn, as in the plain rotation.
struct NormRows {
  Divider of_group;
  uint32_t heads;   // Of the shortest.
  uint32_t longer;  // The first so many have one more.
};

// How far a part's tensors and the tables move in some steps, in bytes.
struct StepBytes {
  int64_t x, y, x_gradient, tables;
};

// Where a thread is in all that.
struct NormPlace {
  uint32_t step;  // The block's first.
  int section;
  uint32_t block;  // Among the section's in a step.
  uint32_t team;   // In the block.
  uint32_t rank;   // Of the thread in the team.
  uint32_t token;  // In the step.
  int part;
  uint32_t row;  // In the part.
  uint32_t group;
  uint32_t first_head;  // In the group. The others follow, NormRows::of_group apart.
  uint32_t heads;       // None if the thread is padding in its team.
  uint32_t slot;
  bool has_token;  // But the last step may still overhang the end.
};

// Shared memory has the cells of cos and sin, and then backward's staged data and states.
struct NormTiling {
  NormSection sections[kMaxParts];
  NormRows rows[kMaxParts];
  uint32_t first_block[kMaxParts + 1];  // Of each section in a step.
  Divider step_blocks;
  TokenOrder tokens;
  uint32_t step_tokens;
  uint32_t steps;
  uint32_t steps_ahead;  // Of the prefetch, if there is one.

  // Backward only.
  uint32_t prefetching_steps;  // Later ones would reach the last, which may overhang the end.
  StepBytes one_step[kMaxParts];
  StepBytes to_prefetch[kMaxParts];  // From the next step, to which the thread has already moved.
  uint32_t states_start;             // In shared memory.
  bool is_in_lockstep;               // See kLockstepBytes.
  bool stages_through_l1;            // See kLeastRunBytes.

  int64_t cos_to_sin;  // In bytes.
  uint32_t cell_bytes;
  uint32_t token_sums;  // How many the pieces of one token leave.

  FUSED_ROPE_INLINE NormPlace PlaceOf(Kernel kernel, uint32_t block, uint32_t thread) const {
    NormPlace at;
    at.step = kernel == Kernel::kNorm ? step_blocks.Quotient(block) : 0;
    const uint32_t in_step = block - at.step * step_blocks.divisor();
    at.section = (in_step >= first_block[1]) + (in_step >= first_block[2]);
    at.block = in_step - first_block[at.section];
    const NormSection& s = sections[at.section];

    at.team = s.team_threads.Quotient(thread);
    at.rank = s.team_threads.Remainder(thread);
    const uint32_t team_in_step = at.block * s.block_teams + at.team;
    at.token = s.token_teams.Quotient(team_in_step);
    at.has_token = (at.team < s.block_teams) & (at.token < step_tokens);

    const uint32_t unit = s.pieces.Quotient(s.token_teams.Remainder(team_in_step)),
                   in_unit = FirstRank(at) + at.rank;
    at.part = (unit >= s.first_unit[1]) + (unit >= s.first_unit[2]);
    const uint32_t within = Min(in_unit, s.unit_threads - 1);  // Padding reads what the last does.
    at.row = unit - s.first_unit[at.part] + s.row_threads.Quotient(within);
    at.slot = s.row_threads.Remainder(within);

    const NormRows& own = rows[at.part];
    at.group = own.of_group.Quotient(at.row);
    at.first_head = own.of_group.Remainder(at.row);
    at.heads = in_unit == within ? own.heads + (at.first_head < own.longer) : 0;
    return at;
  }

  // Whether the first section's teams meet in shared memory.
  bool HasBarriers() const { return FitOf(sections[0].team_threads.divisor()) != Fit::kWithinWarp; }

  // Of the block's piece, in its unit. A piece has a block to itself.
  FUSED_ROPE_INLINE uint32_t FirstRank(const NormPlace& at) const {
    const NormSection& s = sections[at.section];
    return s.pieces.Remainder(at.block) * s.team_threads.divisor();
  }
};

struct NormPlan {
  Work work;  // The same, perhaps with its heads seen otherwise.
  Launch launch;
  NormTiling tiling;
  SumRowsPlan sum;  // Of the weights' gradients, in backward.

  // The scratch in which pieces leave their sums: two each. If any, the kernel runs twice.
  int64_t PieceFloats() const { return int64_t{2} * tiling.tokens.count * tiling.token_sums; }
};

// `kernel` is kNorm or kNormBackward.
NormPlan PlanNorm(Kernel kernel, const Work& work, const Card& card);

std::ostream& operator<<(std::ostream& out, const NormPlan& plan);

}  // namespace fused_rope::plan
