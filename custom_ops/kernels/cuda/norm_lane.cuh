// What a thread of the normalising rotation does alike in forward and backward.
//
// A thread with nothing to do reads what a neighbour does, and only its sums and stores are left
// out. That is cheaper than a condition on every load.
#pragma once

#include "custom_ops/kernels/cuda/norm_tiling.cuh"
#include "custom_ops/kernels/cuda/rotate.cuh"

namespace fused_rope::cuda {

// The token that a thread has at one stop.
struct Visit {
  Token token;
  bool exists;
};

// The most that an instance's teams take on. Each step up costs registers: the loops of several
// passes a third of them.
enum class Reach { kOneRow, kAcrossHeads, kSeveralPasses };

// An instance of a kernel, and a thread of it. Its limit on the threads of a multiprocessor is the
// portable way to cap its registers.
template <typename Element, typename AnyLayout, typename AnyCoefficients, int kRowHeads,
          int kThreads, Reach kReach = Reach::kAcrossHeads>
class Lane {
 public:
  using T = Element;
  using Layout = AnyLayout;
  using Coefficients = AnyCoefficients;
  static constexpr int kHeads = kRowHeads, kMaxThreads = kThreads;
  static constexpr int kMaxOfBlock = kThreads / CeilDiv(kThreads, kMaxBlockThreads);
  static constexpr bool kOnePass = kReach != Reach::kSeveralPasses;
  static constexpr bool kMaySpanHeads = kReach != Reach::kOneRow;
  static constexpr int kWidth = Layout::kWidth, kCount = 2 * kWidth;
  using Data = Slot<T, kWidth>;
  using Values = float[kHeads][kCount];

  static NormPlan Plan(const NormRotateParams& params, uint32_t own_bytes, bool mixes_parts) {
    return {params,
            {kWidth, kHeads, kMaxThreads, kMaxOfBlock, Coefficients::kSharedBytesPerSlot, own_bytes,
             kOnePass, mixes_parts, kIsWidest<Data>}};
  }

  const NormRotateParams& params;
  const NormTiling& tiling;
  const int section_number;
  const Section& section;
  const uint32_t block;  // Among the section's in the stripe.
  const Team team;
  const int which;
  const Part& part;

  __device__ Lane(const NormRotateParams& all_params, const NormTiling& all)
      : params(all_params),
        tiling(all),
        section_number(Which(InStripe(), all.first_block)),
        section(all.sections[section_number]),
        block(InStripe() - all.first_block[section_number]),
        team{section.team_threads.divisor(), section.team_threads.Quotient(threadIdx.x),
             section.team_threads.Remainder(threadIdx.x)},
        which(Which(FirstRow(), section.first_row)),
        part(params.parts[which]) {
    Enter(0);
  }

  __device__ uint32_t Stripe() const { return tiling.stripe_blocks.Quotient(blockIdx.x); }

  __device__ Visit At(uint32_t stop) const {
    const Visit visit = At(stop, PlaceOf(team.number));
    const bool is_whole = team.number < section.block_teams;
    return {visit.token, visit.exists && is_whole};
  }

  // With several passes, this moves the lane to each in turn.
  template <typename Body>
  __device__ void ForEachPass(const Body& body) {
#pragma unroll 1
    for (uint32_t pass = 0; pass < (kOnePass ? 1 : section.passes); ++pass) {
      if (!kOnePass) Enter(pass);
      body();
    }
  }

  // Back again, so that what `read` got in the last pass need not be read twice.
  template <typename Read, typename Body>
  __device__ void ForEachPassBack(const Read& read, const Body& body) {
#pragma unroll 1
    for (uint32_t pass = kOnePass ? 0 : section.passes - 1;;) {
      body();
      if (pass-- == 0) return;
      Enter(pass);
      read();
    }
  }

  __device__ bool Normalises() const { return part.norm != Norm::kNone; }
  __device__ bool SpansHeads() const { return kMaySpanHeads && section.spans_heads; }
  __device__ bool Holds(int h) const { return h < heads_; }
  __device__ uint2 InX() const { return in_x_; }
  __device__ uint2 InY() const { return kReorders ? in_y_ : in_x_; }

  // Where the row starts in a token, and where its h-th head does in the weight.
  __device__ int64_t Start(const GroupedStrides& strides) const {
    return group_ * strides.group + first_head_ * strides.head;
  }
  __device__ uint32_t WeightStart(int h) const {
    const uint32_t before = group_ * part.heads_per_group + first_head_;
    return SpansHeads() ? (before + (Holds(h) ? h : 0)) * part.width : 0;
  }

  __device__ void Read(Data (&to)[kHeads], const T* row, const GroupedStrides& strides,
                       uint2 elements) const {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h > 0 && Holds(h)) row += strides.head;
      to[h] = Data::Read(Settled(row), elements, strides.element);
    }
  }

  // Without the offset. It leaves `weights` as they are where there are none.
  __device__ void ReadWeights(float (&weights)[kCount], int h) const {
    const auto read = [&](const auto* weight) {
      using Weights = Slot<std::decay_t<decltype(*weight)>, kWidth>;
      Weights::Read(Settled(weight + WeightStart(h)), in_x_, 1).Widen(weights);
    };
    if (part.weight == nullptr) return;
    part.weight_is_wide ? read(static_cast<const float*>(part.weight))
                        : read(static_cast<const T*>(part.weight));
  }
  __device__ float WeightOffset() const { return part.weight ? params.weight_offset : 1; }

  // Asks L2 for a later stop's tables, and has `for_data` do so for the data.
  template <typename ForData>
  __device__ void PrefetchAfter(uint32_t stop, const ForData& for_data) const {
    if (!kOnePass || tiling.stops_ahead == 0 || stop + tiling.stops_ahead >= tiling.stops) return;
    const Token later = At(stop + tiling.stops_ahead).token;
    for_data(later);
    if (row_ == 0 && rotates_) Coefficients::Prefetch(params.angles, later, slot_);
  }
  __device__ void Prefetch(const T* row, const GroupedStrides& strides) const {
    row += section.slots.Prefetched<Layout>(slot_) * (kWidth > 1 ? 1 : strides.element);
#pragma unroll
    for (int h = 0; h < kHeads; ++h, row += strides.head) {
      if (h == 0 || Holds(h)) cuda::Prefetch(row);
    }
  }

  // Every thread of the block must call this, once none still reads the last coefficients.
  __device__ Coefficients Fetch(uint32_t stop, Token token) const {
    const Angles& angles = params.angles;
    const SlotMap& slots = section.slots;
    if constexpr (Coefficients::kReadsTables) {
      Coefficients own{};  // Zeros, or else the last ones would keep their registers.
      if (rotates_) own.Fetch(angles, token, slot_, slots.pairs);
      return own;
    } else if constexpr (!kOnePass) {
      const Coefficients own(threadIdx.x);
      if (rotates_) own.Fill(angles, token, slot_, 1, slots.pairs, 0, 1);
      return own;
    } else {
      // The block's threads split its tokens evenly, though it may hold only one row of some.
      const Divider& threads = section.token_threads;
      const uint32_t first = PlaceOf(0), number = threads.Quotient(threadIdx.x);
      if (section.rotates) {
        if (first + number <= PlaceOf(section.block_teams - 1)) {
          Coefficients(number * slots.rotated)
              .template Fill</*kListsThroughL1=*/true>(
                  angles, At(stop, first + number).token, 0, slots.rotated, slots.pairs,
                  threads.Remainder(threadIdx.x), threads.divisor());
        }
        __syncthreads();
      }
      return Coefficients((PlaceOf(team.number) - first) * slots.rotated + slot_);
    }
  }

  template <bool kTransposed>
  __device__ void Rotate(Values& values, Coefficients& coefficients) const {
    if (!rotates_) return;
    if (Coefficients::kReadsTables) coefficients.Finish(params.angles, true);
    RotateValues<Layout, kTransposed>(values, coefficients, Reorders());
  }

  // The sum of `term(index)` over a slot of the h-th head, counting once a vector held twice.
  template <typename Term>
  __device__ float SumOf(int h, const Term& term) const {
    float first = term(0), second = term(kWidth);
#pragma unroll
    for (int i = 1; i < kWidth; ++i) {
      first += term(i);
      second += term(kWidth + i);
    }
    return !Holds(h) ? 0 : in_x_.x == in_x_.y ? first : first + second;
  }

  // From the thread's terms to sums over what is normalised together. `sums` has those of each
  // head in turn. Every thread of the block must call it.
  template <int kAll>
  __device__ void Sum(float (&sums)[kAll], uint32_t turn = 0) const {
    if (!section.normalises) return;
    if (kHeads > 1 && SpansHeads()) {
      constexpr int kEach = kAll / kHeads;
      float of_row[kEach] = {};
      for (int i = 0; i < kAll; ++i) of_row[i % kEach] += sums[i];
      team.Sum(of_row, turn);
      for (int i = 0; i < kAll; ++i) sums[i] = of_row[i % kEach];
    } else {
      team.Sum(sums, turn);
    }
  }

  __device__ float InverseRms(float squares) const {
    return Normalises() ? rsqrtf(squares * section.inverse_size + params.eps) : 1;
  }

 private:
  static constexpr bool kReorders = kMayReorder<Layout, Coefficients>;

  __device__ static int Which(uint32_t n, const uint32_t* firsts) {
    return (n >= firsts[1]) + (n >= firsts[2]);
  }
  __device__ uint32_t InStripe() const { return tiling.stripe_blocks.Remainder(blockIdx.x); }
  __device__ uint32_t TeamInStripe(uint32_t number) const {
    return block * section.block_teams + min(number, section.block_teams - 1);
  }
  __device__ uint32_t FirstRow() const {
    return section.token_teams.Remainder(TeamInStripe(team.number));
  }
  __device__ bool Reorders() const { return kReorders && params.from_adjacent && part.rotates; }

  // Of a team's token among those of a stop.
  __device__ uint32_t PlaceOf(uint32_t team_number) const {
    return section.token_teams.Quotient(TeamInStripe(team_number));
  }
  __device__ Visit At(uint32_t stop, uint32_t place) const {
    const uint32_t wanted = tiling.segments.Quotient(stop) * tiling.stop_tokens + place;
    const uint32_t number = min(wanted, tiling.segment_tokens - 1);
    const bool is_in_stop = place < tiling.stop_tokens;
    return {tiling.tokens.Locate(tiling.segments.Remainder(stop) * tiling.segment_tokens + number),
            wanted == number && is_in_stop};
  }

  __device__ void Enter(uint32_t pass) {
    const uint32_t wanted = team.rank + pass * team.size;
    const uint32_t number = min(wanted, section.team_lanes - 1);
    row_ = FirstRow() + section.row_lanes.Quotient(number);
    slot_ = section.row_lanes.Remainder(number);
    const uint32_t in_part = row_ - section.first_row[which];
    group_ = tiling.group_rows[which].Quotient(in_part);
    first_head_ = tiling.group_rows[which].Remainder(in_part) * kHeads;
    const int heads = part.heads_per_group - first_head_;
    heads_ = wanted == number ? heads : 0;
    rotates_ = part.rotates & Holds(0) & (slot_ < section.slots.rotated);  // With no branch.
    in_y_ = section.slots.Elements<Layout>(slot_);
    in_x_ = Reorders() ? section.slots.AdjacentElements<Layout>(slot_) : in_y_;
  }

  uint32_t row_, slot_, group_, first_head_;
  int heads_;  // How many of the group's exist from the row's first on, if the lane does.
  bool rotates_;
  uint2 in_x_, in_y_;
};

}  // namespace fused_rope::cuda
