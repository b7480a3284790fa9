// How a thread of the norm kernels gets its cos and sin. Load starts the loads, and Finish must
// come between that and their use. In each step, every thread of the block calls Prepare before
// Finish.
#pragma once

#include "custom_ops/kernels/cuda/norm_thread.cuh"
#include "custom_ops/kernels/cuda/rotate.cuh"

namespace fused_rope::cuda {

// From two tables that lie alike, with a row for each token. Each thread reads its own entries.
template <typename Thread, typename Entries>
class NormTables {
 public:
  using Coefficients = Entries;

  __device__ NormTables(const Thread& thread, Token token) : thread_(thread) {
    const Angles& angles = thread.work.angles;
    const int64_t row = token.seq + angles.positions.offset;
    cos_ = RowOf<Entry>(angles.cos, token, row) + FirstEntry();
  }

  __device__ void Move(const StepBytes& by) { cos_ = Moved(cos_, by.tables); }

  // One row of the token asks L2 for the entries, so far ahead.
  __device__ void Prefetch(const StepBytes& ahead = {}) const {
    if (thread_.at.row + thread_.at.part > 0 || !thread_.rotates) return;
    const uint32_t column =
        (thread_.at.slot * Thread::kCount >> thread_.work.angles.per_pair) - FirstEntry();
    cuda::Prefetch(Moved(cos_ + column, ahead.tables));
    cuda::Prefetch(Moved(Sin() + column, ahead.tables));
  }

  __device__ static void Prepare(uint32_t /*step*/) {}

  __device__ void Load(Coefficients& entries) const {
    const Starts columns = Columns();
    entries.Read(thread_.work.angles, Settled(cos_), Settled(Sin()),
                 {0, columns.second - columns.first});
  }

  __device__ void Finish(Coefficients& entries) const { entries.Finish(thread_.work.angles, true); }

 private:
  using Entry = typename Entries::Entry;
  using Layout = typename Thread::Layout;

  // Those of the window's last slot, for a thread outside it.
  __device__ Starts Columns() const {
    const SlotMap& slots = thread_.section.slots;
    return Layout::Columns(min(thread_.at.slot, slots.rotated - 1), slots.pairs);
  }
  __device__ const Entry* Sin() const { return Moved(cos_, thread_.tiling.cos_to_sin); }
  __device__ uint32_t FirstEntry() const {
    return Columns().first >> (Layout::kPairsShareVector && thread_.work.angles.per_pair);
  }

  const Thread& thread_;
  const Entry* cos_;  // The slot's first entry.
};

// From any other source. The block's threads split its tokens evenly, though it may hold only one
// row of some, and meet in cells of shared memory: [tokens, slots].
template <typename Thread>
class NormCells {
 public:
  using Pair = PairCoefficients<float>;
  using Coefficients = const Pair*;

  __device__ NormCells(const Thread& thread, Token) : thread_(thread), section_(thread.section) {
    const NormPlace& at = thread.at;
    const uint32_t first_team = at.block * section_.block_teams;
    const uint32_t first_token = section_.token_teams.Quotient(first_team);
    const uint32_t last_token =
        section_.token_teams.Quotient(first_team + section_.block_teams - 1);
    const uint32_t number = section_.cell_threads.Quotient(threadIdx.x),
                   rotated = section_.slots.rotated;
    first_slot_ = section_.spans_heads ? 0 : min(thread.tiling.FirstRank(at), rotated);
    filled_pairs_ = first_token + number <= last_token
                        ? min(section_.token_cells, rotated - first_slot_) * kWidth
                        : 0;
    filled_token_ = at.step * thread.tiling.step_tokens + first_token + number;
    filled_ = Cells(number);
    own_ = Cells(at.token - first_token) + (at.slot - first_slot_) * kCellPairs;
  }

  __device__ static void Move(const StepBytes&) {}
  __device__ static void Prefetch(const StepBytes& = {}) {}

  __device__ void Prepare(uint32_t step) const {
    if (!section_.rotates) return;
    if (step > 0) __syncthreads();  // Others may still read the last step's.
    const NormTiling& tiling = thread_.tiling;
    Token token;
    if (tiling.tokens.Locate(filled_token_ + step * tiling.step_tokens, token) && filled_pairs_ > 0)
      Fill(token);
    __syncthreads();
  }

  __device__ void Load(Coefficients& cell) const { cell = own_; }
  __device__ static void Finish(Coefficients&) {}

 private:
  using T = typename Thread::T;
  using Layout = typename Thread::Layout;
  static constexpr int kWidth = Layout::kWidth, kCellPairs = CellPairs(kWidth);

  // L1 answers in order, so in backward the lists would wait there behind the next step's data.
  static constexpr bool kListsThroughL1 = Thread::kInstance.kernel == Kernel::kNorm;

  __device__ Pair* Cells(uint32_t token_in_block) const {
    return SharedMemory<Pair>() + token_in_block * section_.token_cells * kCellPairs;
  }

  __device__ void Fill(Token token) const {
    const Angles& angles = thread_.work.angles;
    const uint32_t pairs = section_.slots.pairs;
    const auto fill = [&](auto coefficients_of) {
      const Divider& threads = section_.cell_threads;
#pragma unroll 1
      for (uint32_t n = threads.Remainder(threadIdx.x); n < filled_pairs_; n += threads.divisor()) {
        const uint32_t cell = n / kWidth, i = n % kWidth;
        filled_[cell * kCellPairs + i] =
            coefficients_of(Layout::Pair(first_slot_ + cell, i, pairs));
      }
    };
    if (!Thread::kReadsTables || angles.source != AngleSource::kCosSin) {
      WithComputedAngles<T, Layout::kPairing, kListsThroughL1>(angles, token, pairs, fill);
    } else if (sizeof(T) < sizeof(float) && angles.tables_are_wide) {
      WithTables<float, Layout::kPairing, /*kAreStrided=*/true>(angles, token, pairs, fill);
    } else {
      WithTables<T, Layout::kPairing, /*kAreStrided=*/true>(angles, token, pairs, fill);
    }
  }

  const Thread& thread_;
  const NormSection& section_;
  uint32_t first_slot_;    // Of the block's cells. Not 0 only in a piece of a head.
  uint32_t filled_pairs_;  // Of the token that this thread helps with.
  uint32_t filled_token_;
  Pair* filled_;
  const Pair* own_;
};

template <typename Listed, typename Thread = NormThread<Listed>>
using NormAngles = std::conditional_t<Thread::kHasCells, NormCells<Thread>,
                                      NormTables<Thread, CoefficientsOf<Listed>>>;

}  // namespace fused_rope::cuda
