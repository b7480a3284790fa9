// What a thread of the norm kernels does alike in forward and backward. plan/norm.h has the terms.
#pragma once

#include "custom_ops/kernels/cuda/reduce.cuh"
#include "custom_ops/kernels/cuda/slot.cuh"
#include "custom_ops/kernels/plan/norm.h"

namespace fused_rope::cuda {

// For units that are cut into pieces, which the kernel then runs twice for.
struct PieceSums {
  float2* sums;  // [tokens, NormTiling::token_sums]
  bool is_first_pass;
};

// Runs a norm kernel, which takes `more` after the usual arguments.
template <typename Kernel, typename... More>
void LaunchNormPasses(Kernel kernel, const NormPlan& plan, const Scratch& scratch,
                      cudaStream_t stream, const More&... more) {
  const auto launch = [&](const PieceSums& pieces) {
    LaunchKernel(kernel, plan.launch, stream, plan.work, plan.tiling, pieces, more...);
  };
  if (plan.PieceFloats() == 0) return launch({nullptr, false});
  float2* const sums = reinterpret_cast<float2*>(scratch(plan.PieceFloats()));
  launch({sums, true});
  launch({sums, false});
}

template <typename T>
__device__ T* Moved(T* address, int64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

template <typename Listed>
class NormThread {
 public:
  using T = typename Listed::T;
  using Layout = typename Listed::Layout;
  static constexpr Instance kInstance = Listed::kInstance;
  static constexpr int kHeads = kInstance.heads, kWidth = Layout::kWidth, kCount = 2 * kWidth;
  using Data = Slot<T, kWidth>;
  using Values = float[kCount];

  static constexpr bool kHasCells = Listed::kTables == Tables::kNone;
  static constexpr bool kReadsTables =
      !kHasCells || kWidth * sizeof(T) <= tuning::norm::kCellsForTablesBytes;
  static constexpr bool kMayReorder = kReadsTables && Layout::kPairing == Pairing::kHalf;

  const Work& work;
  const NormTiling& tiling;
  const NormPlace at;
  const NormSection& section;
  const Part& part;
  const bool normalises, rotates;
  Starts in_x, in_y;  // Where the slot lies in a head of either.

  // In the block's first step. A thread without one reads its row of the first token: that is
  // cheaper than a condition on every load.
  Token token;
  bool has_token;

  __device__ NormThread(const Work& all_work, const NormTiling& all, uint32_t thread = threadIdx.x)
      : work(all_work),
        tiling(all),
        at(all.PlaceOf(kInstance.kernel, blockIdx.x, thread)),
        section(all.sections[at.section]),
        part(work.parts[at.part]),
        normalises(part.norm != Norm::kNone),
        rotates(part.rotates && at.slot < section.slots.rotated) {
    in_y = section.slots.Elements<Layout>(at.slot);
    in_x = in_y;
    IfReorders([&] { in_x = section.slots.AdjacentElements<Layout>(at.slot); });
    has_token = Locate(0, token) & at.has_token & (at.heads > 0);
    if (!has_token) token = {};
  }

  // Calls `body` if x has the slot's pairs side by side, and y has them apart.
  template <typename Body>
  __device__ void IfReorders(const Body& body) const {
    IfRarely(kMayReorder && work.from_adjacent, [&] {
      if (rotates) body();
    });
  }

  // The token so many steps after the block's first. Returns whether there is one.
  __device__ bool Locate(uint32_t steps, Token& found) const {
    return tiling.tokens.Locate((at.step + steps) * tiling.step_tokens + at.token, found);
  }

  __device__ bool HasNothingToSum() const { return !(section.IsCut() && section.normalises); }

  // In elements: from a token to the row's first head, and from one of its heads to the next.
  __device__ int64_t RowStart(const Strides& x) const {
    return at.group * x.group + at.first_head * x.head;
  }
  __device__ int64_t HeadStep(const Strides& x) const {
    return tiling.rows[at.part].of_group.divisor() * x.head;
  }
  __device__ T* RowIn(const View& view, Token of) const {
    return static_cast<T*>(view.data) + (RowStart(view.strides) + view.strides.OfToken(of));
  }

  // Calls body(h, address) for each of the row's heads. Padding has the first.
  template <typename Element, typename Body>
  __device__ void ForEachHead(Element* row, int64_t head_step, const Body& body) const {
#pragma unroll
    for (int h = 0; h < kHeads; ++h, row += head_step) {
      if (h == 0 || h < at.heads) body(h, Settled(row));
    }
  }

  __device__ void Read(Data (&to)[kHeads], const T* row, const Strides& strides,
                       Starts starts) const {
    ForEachHead(row, HeadStep(strides),
                [&](int h, const T* head) { to[h] = Data::Read(head, starts, strides.element); });
  }

  // Asks L2 for a row. Slots ask in the order of memory, as half a head may end within a sector.
  __device__ void Prefetch(const T* row, const Strides& strides) const {
    row += min(at.slot * kCount, part.width - 1) * (kWidth > 1 ? 1 : strides.element);
    ForEachHead(row, HeadStep(strides), [](int, const T* head) { cuda::Prefetch(head); });
  }

  // Where the row's h-th head starts in the weight.
  __device__ uint32_t WeightStart(int h) const {
    const uint32_t head = at.group * part.heads_per_group + at.first_head +
                          h * tiling.rows[at.part].of_group.divisor();
    return section.spans_heads ? head * part.width : 0;
  }

  // With their offset, in the order of x. They are ones where the part has none.
  __device__ void ReadWeights(Values& weights, int h) const {
    const auto read = [&](const auto* weight) {
      using Weights = Slot<std::decay_t<decltype(*weight)>, kWidth>;
      Weights::Read(Settled(weight + WeightStart(h)), in_x, 1).Widen(weights);
    };
    if (part.weight == nullptr) {
      for (float& weight : weights) weight = 1;
      return;
    }
    sizeof(T) < sizeof(float) && part.weight_is_wide ? read(static_cast<const float*>(part.weight))
                                                     : read(static_cast<const T*>(part.weight));
    IfRarely(work.weight_offset != 0, [&] {
      for (float& weight : weights) weight += work.weight_offset;
    });
  }

  // The sum of `term(index)` over a slot, counting once a vector that it holds twice.
  template <typename Term>
  __device__ float SumOf(const Term& term) const {
    float first = term(0), second = term(kWidth);
#pragma unroll
    for (int i = 1; i < kWidth; ++i) {
      first += term(i);
      second += term(kWidth + i);
    }
    return in_x.first == in_x.second ? first : first + second;
  }

  // From the thread's terms, kEach for one head after another, to the sums over what is normalised
  // together. Every thread of the block must call it in every step.
  template <int kAll, int kEach = kAll / kHeads>
  __device__ void Sum(float (&sums)[kAll], uint32_t step, const PieceSums& pieces) const {
    if (!section.normalises) return;
    const Team team{section.team_threads.divisor(), at.team, at.rank};
    if (kHeads > 1 && !section.spans_heads && !section.IsCut()) return team.Sum(sums, step);
    float of_unit[kEach] = {};
    for (int i = 0; i < kAll; ++i) of_unit[i % kEach] += sums[i];
    team.Sum(of_unit, step);
    if (pieces.sums && section.IsCut()) SumOverPieces(of_unit, step, pieces);
    for (int i = 0; i < kAll; ++i) sums[i] = of_unit[i % kEach];
  }

  __device__ float InverseRms(float squares) const {
    return rsqrtf(squares * section.inverse_size + work.eps);
  }

 private:
  // The first pass leaves each piece's sums, and the second adds up those of the unit. The block
  // finds its place again, so that this rare work takes no registers in backward's loop.
  template <int kEach>
  __device__ void SumOverPieces(float (&sums)[kEach], uint32_t step,
                                const PieceSums& pieces) const {
    const NormPlace piece = tiling.PlaceOf(kInstance.kernel, Pinned(blockIdx.x), 0);
    const NormSection& section = tiling.sections[piece.section];
    const uint32_t token = (piece.step + step) * tiling.step_tokens + piece.token;
    if (token >= tiling.tokens.count) return;
    float2* own = pieces.sums + int64_t{token} * tiling.token_sums + section.first_sum +
                  section.token_teams.Remainder(piece.block);
    if (pieces.is_first_pass) {
      if (threadIdx.x == 0) *own = {sums[0], sums[kEach - 1]};
      return;
    }
    own -= section.pieces.Remainder(piece.block);
    float2 total{};
#pragma unroll 1
    for (uint32_t i = 0; i < section.pieces.divisor(); ++i) {
      total = {total.x + own[i].x, total.y + own[i].y};
    }
    sums[0] = total.x;
    sums[kEach - 1] = total.y;
  }
};

}  // namespace fused_rope::cuda
