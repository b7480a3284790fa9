// Which instance of the normalising rotation runs, in forward and backward.
#pragma once

#include <algorithm>

#include "custom_ops/kernels/cuda/norm_lane.cuh"

namespace fused_rope::cuda {

// How many heads give a thread `bytes`, so that narrow vectors spread its fixed work as far.
template <typename T, typename Layout>
constexpr int HeadsFor(int bytes) {
  return std::min<int>(bytes / sizeof(Slot<T, Layout::kWidth>), bytes / 16);
}

// A lone head of narrow vectors gives a thread so few bytes that it takes more threads, in an
// instance of its own. In practice that is rms_norm_rope, so only tables have one.
template <typename T, typename Layout, typename Coefficients>
constexpr bool kHasLoneLane = Layout::kWidth > 1 &&
                              HeadsFor<T, Layout>(32) > 1 && Coefficients::kReadsTables;

template <typename T, typename Layout, typename Coefficients, int kThreads = 512>
using MultipassLane = Lane<T, Layout, Coefficients, 1, kThreads, Reach::kSeveralPasses>;

// The more registers coefficients take, the fewer threads there can be. Computed ones are light,
// and float32 tables beside the widest 16-bit vectors are wide.
template <typename Coefficients>
constexpr bool kIsLight = sizeof(Coefficients) <= 2 * kMaxAccessBytes;
template <typename Coefficients>
constexpr bool kIsWide = sizeof(Coefficients) > 4 * kMaxAccessBytes;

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

// Few heads fill rows badly, and each has a large share of the angles to get. So batches that have
// the same angles become more heads of one token: only a few, as each is a stream through memory.
inline NormRotateParams WithBatchesAsHeads(NormRotateParams params) {
  constexpr int kFewHeads = 8, kFewBatches = 8, kLongestRow = 4;
  const auto has_room = [](const Part& x) {
    const bool is_one_group = x.heads <= x.heads_per_group;
    return is_one_group && x.heads <= kFewHeads && x.norm != Norm::kAcrossHeads && !x.y.is_paged;
  };
  int batches = kFewBatches;
  while (params.batch % batches != 0) --batches;
  if (batches == 1 || params.angles.VaryByBatch() ||
      !std::all_of(std::begin(params.parts), std::end(params.parts), has_room)) {
    return params;
  }
  // A group is a batch's heads or, if that fills rows better, a head's batches.
  const auto row_use = [](int heads) { return 1.0f * heads / CeilDiv(heads, kLongestRow); };
  for (Part& part : params.parts) {
    if (part.heads == 0) continue;
    const bool groups_are_heads = row_use(batches) > row_use(part.heads);
    for (auto* x : {&part.x_strides, &part.y.strides, &part.x_gradient_strides}) {
      x->group = x->batch;
      x->batch *= batches;
      if (groups_are_heads) std::swap(x->group, x->head);
    }
    part.heads_per_group = groups_are_heads ? batches : part.heads;
    part.heads *= batches;
  }
  params.batch /= batches;
  return params;
}

// Whether rows of so many heads are at least 0.6 times as full as rows of half as many.
inline bool FillsRows(const NormRotateParams& params, int row_heads) {
  const auto room = [&](int heads) {
    int64_t sum = 0;
    for (const Part& x : params.parts) {
      if (x.heads > 0) sum += x.heads / x.heads_per_group * CeilDiv(x.heads_per_group, heads);
    }
    return sum * heads;
  };
  return 5 * room(row_heads / 2) >= 3 * room(row_heads);
}

// Calls `body` with the parameters as the kernels want them, the TypeTag of the data, a SlotLayout,
// and the TypeTag of its coefficients.
template <typename Body>
void WithNormKernel(const NormRotateParams& given, Body&& body) {
  const NormRotateParams params = WithBatchesAsHeads(WithLargeGroups(given));
  DispatchUpToFloat32<__half, __nv_bfloat16>(params.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const auto fits = [&](auto width) {
      return std::all_of(std::begin(params.parts), std::end(params.parts),
                         [](const Part& x) { return IsAligned<T, decltype(width)::value>(x); });
    };
    WithWidestSlots<T, 8>(params, fits, [&](auto layout, auto coefficients) {
      body(params, tag, layout, coefficients);
    });
  });
}

}  // namespace fused_rope::cuda
