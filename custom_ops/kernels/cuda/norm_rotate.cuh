// What a thread of the normalising rotation does alike in forward and backward.
#pragma once

#include <algorithm>

#include "custom_ops/kernels/cuda/norm_tiling.cuh"
#include "custom_ops/kernels/cuda/rotate.cuh"

namespace fused_rope::cuda {

// What a thread works on in one pass, in every token.
struct Item {
  uint32_t slot;
  uint32_t group;
  uint32_t head;   // The row's first, in the group.
  int heads;       // How many of the group's exist from there on, if the slot does.
  uint2 elements;  // In x.

  // Where the row starts in a token.
  __device__ int64_t Start(const GroupedStrides& strides) const {
    return group * strides.group + head * strides.head;
  }
};

// How many heads give a thread `bytes`, so that narrow vectors spread its fixed work as far.
template <typename T, typename Layout>
constexpr int HeadsFor(int bytes) {
  return std::min<int>(bytes / sizeof(Slot<T, Layout::kWidth>), 4);
}

// An instance of a kernel, and a thread of it. There are instances for one pass, since the loops
// cost a third of the registers. Its limit on threads is the portable way to cap those.
template <typename Element, typename AnyLayout, typename AnyCoefficients, int kRowHeads,
          int kThreads, bool kIsOnePass = true>
struct Lane {
  using T = Element;
  using Layout = AnyLayout;
  using Coefficients = AnyCoefficients;
  static constexpr int kHeads = kRowHeads, kMaxThreads = kThreads;
  static constexpr bool kOnePass = kIsOnePass;
  static constexpr int kWidth = Layout::kWidth, kCount = 2 * kWidth;
  static constexpr int kSharedBytesPerSlot = Coefficients::kSharedBytesPerSlot;
  static_assert(kOnePass || kHeads == 1);

  const NormTiling& tiling;
  const int which;
  const Part& part;
  const bool reorders;

  __device__ Lane(const NormRotateParams& params, const NormTiling& all)
      : tiling(all),
        which(all.PartOf(all.RowOf(threadIdx.y))),
        part(params.parts[which]),
        reorders(kMayReorder<Layout, Coefficients> && params.from_adjacent && part.rotates) {}

  __device__ bool SpansHeads() const { return part.norm == Norm::kAcrossHeads; }
  // The same in the whole block.
  __device__ uint32_t Passes() const { return kOnePass ? 1 : tiling.passes[which]; }
  __device__ uint32_t RowInPart() const {
    return tiling.RowOf(threadIdx.y) - tiling.first_row[which];
  }

  __device__ Item At(uint32_t pass) const {
    const SlotMap& slots = tiling.slots[which];
    const uint32_t slot = threadIdx.x + (SpansHeads() ? 0 : pass * blockDim.x);
    const uint32_t row = RowInPart() + (SpansHeads() ? pass * blockDim.y : 0);
    const uint32_t group = tiling.rows_per_group[which].Quotient(row);
    const int head = tiling.rows_per_group[which].Remainder(row) * kHeads;
    const bool exists = slot < slots.count && row < tiling.rows[which];
    return {slot, group, static_cast<uint32_t>(head), exists ? part.heads_per_group - head : 0,
            reorders ? slots.AdjacentElements<Layout>(slot) : slots.Elements<Layout>(slot)};
  }

  __device__ uint2 OutputElements(const Item& item) const {
    return reorders ? tiling.window.Elements<Layout>(item.slot) : item.elements;
  }

  // Where the row's h-th head starts in the weight.
  __device__ uint32_t WeightStart(const Item& item, int h) const {
    return SpansHeads() ? (item.group * part.heads_per_group + item.head + h) * part.width : 0;
  }

  // Leaves `weights` as they are where there are none.
  __device__ void ReadWeights(float (&weights)[kCount], const Item& item, int h) const {
    const auto read = [&](const auto* weight) {
      using Weights = Slot<std::decay_t<decltype(*weight)>, Layout::kWidth>;
      Weights::Read(Settled(weight + WeightStart(item, h)), item.elements, 1).Widen(weights);
    };
    if (part.weight == nullptr || h >= item.heads) return;
    part.weight_is_wide ? read(static_cast<const float*>(part.weight))
                        : read(static_cast<const T*>(part.weight));
  }
  __device__ float WeightOffset(const NormRotateParams& params) const {
    return part.weight ? params.weight_offset : 1;
  }

  template <bool kTransposed>
  __device__ void Rotate(float (&values)[kHeads][kCount], const Coefficients& coefficients) const {
    reorders ? RotateValues<Layout, kTransposed, true>(values, coefficients)
             : RotateValues<Layout, kTransposed, false>(values, coefficients);
  }

  // The threads that hold what is normalised together.
  __device__ Team Sharers() const {
    if (!SpansHeads()) return {Team::OwnRow(), 1, tiling.fit};
    const uint32_t rows = tiling.first_row[which + 1] - tiling.first_row[which];
    return {Team::OwnRow() - RowInPart(), rows, tiling.fit};
  }

  // From the thread's terms to sums over what is normalised together. `sums` has those of each
  // head in turn. Every thread of the block must call it.
  template <int kAll>
  __device__ void Sum(float (&sums)[kAll], uint32_t turn = 0) const {
    constexpr int kEach = kAll / kHeads;
    if (!tiling.any_normalises) return;
    Sharers().Sum(sums, turn);
    if (!SpansHeads()) return;
    for (int i = kEach; i < kAll; ++i) sums[i % kEach] += sums[i];
    for (int i = kEach; i < kAll; ++i) sums[i] = sums[i % kEach];
  }
};

template <typename T, typename Layout, typename Coefficients>
using MultipassLane = Lane<T, Layout, Coefficients, 1, 512, false>;

// The dot product of two slots, counting once a vector that they hold twice.
template <int kWidth, typename A, typename B>
__device__ float Dot(const A& a, const B& b, uint2 elements) {
  float first = 0, second = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    first += a[i] * b[i];
    second += a[kWidth + i] * b[kWidth + i];
  }
  return elements.x == elements.y ? first : first + second;
}

template <typename T, int kWidth>
bool IsAligned(const void* data, const GroupedStrides& x) {
  return !data || IsAligned<T, kWidth>(data, Strides{x.batch, x.seq, x.head | x.group, x.element});
}

template <typename T, int kWidth>
bool IsAligned(const Part& part) {
  const Destination& y = part.y;
  return part.width % kWidth == 0 && IsAligned<T, kWidth>(part.x, part.x_strides) &&
         IsAligned<T, kWidth>(part.x_gradient, part.x_gradient_strides) &&
         IsAligned<float, kWidth>(part.weight, GroupedStrides{}) &&
         (y.is_float8 ? IsAligned<uint8_t, kWidth>(y.data, y.strides)
                      : IsAligned<T, kWidth>(y.data, y.strides));
}

// Groups of one head are one group of heads that lie further apart, which fills the rows.
inline NormRotateParams WithLargeGroups(NormRotateParams params) {
  for (Part& part : params.parts) {
    if (part.heads_per_group != 1) continue;
    part.heads_per_group = part.heads;
    for (auto* x : {&part.x_strides, &part.y.strides, &part.x_gradient_strides}) x->head = x->group;
  }
  return params;
}

// Calls `body` with the TypeTag of the data, a SlotLayout, and the TypeTag of its coefficients.
template <typename Body>
void WithNormKernel(const NormRotateParams& params, Body&& body) {
  DispatchUpToFloat32<__half, __nv_bfloat16>(params.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto fits = [&](auto width) {
      return std::all_of(std::begin(params.parts), std::end(params.parts),
                         [](const Part& x) { return IsAligned<T, decltype(width)::value>(x); });
    };
    WithWidestSlots<T, 8>(params, fits,
                          [&](auto layout, auto coefficients) { body(tag, layout, coefficients); });
  });
}

}  // namespace fused_rope::cuda
