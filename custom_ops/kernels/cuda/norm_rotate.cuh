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

template <typename T, typename Layout, typename Coefficients>
using MultipassLane = Lane<T, Layout, Coefficients, 1, 512, false>;

// Tables that are wider than the data take more registers, which leaves fewer threads.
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
