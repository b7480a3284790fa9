#include <cuda_fp8.h>

#include "custom_ops/kernels/cuda/norm_rotate.cuh"

namespace fused_rope::cuda {
namespace {

template <int kWidth>
__device__ void StoreFloat8(uint8_t* to, const float* values) {
  if constexpr (kWidth == 1) {
    *to = __nv_cvt_float_to_fp8(*values, __NV_SATFINITE, __NV_E4M3);
  } else {
    uint16_t twos[kWidth / 2];
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      twos[i / 2] = __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, __NV_E4M3);
    }
    *reinterpret_cast<AccessType<kWidth>*>(to) = BitCast<AccessType<kWidth>>(twos);
  }
}

// Where the item's head goes. Null for a token whose slot is outside the cache.
template <typename T, typename Lane>
__device__ void* DestinationOf(const Lane& lane, const Item& item, const Paging& paging,
                               Token token) {
  const Destination& y = lane.part.y;
  if (y.is_paged) {
    const int64_t slot = paging.SlotOf(token);
    if (!paging.Holds(slot)) return nullptr;
    token = paging.RowOf(slot);
  }
  const int64_t at =
      y.strides.OfToken(token) + y.strides.OfHead(item.head, lane.part.heads_per_group);
  return static_cast<char*>(y.data) + at * (y.is_float8 ? 1 : sizeof(T));
}

template <typename T, int kWidth>
__device__ void StoreSlot(const float (&values)[2 * kWidth], const Destination& y, void* head,
                          uint2 elements) {
  const int64_t step = kWidth == 1 ? y.strides.element : 1;
  if (y.is_float8) {
    StoreFloat8<kWidth>(static_cast<uint8_t*>(head) + elements.x * step, values);
    StoreFloat8<kWidth>(static_cast<uint8_t*>(head) + elements.y * step, values + kWidth);
  } else {
    Slot<T, kWidth>::Rounded(values).Write(static_cast<T*>(head), elements, step);
  }
}

// Threads ask L2 for what the threads this much later will read: about half a wave of an H100.
constexpr int kThreadsAhead = 1 << 16;

// Launch bounds are the portable way to cap registers: 48 a thread with computed coefficients, 56
// with tables of the data's type, and 128 otherwise. No launch has more than kMaxLanes threads.
template <typename Coefficients, bool kOnePass>
struct Bounds {
  static constexpr bool kComputed = !Coefficients::kReadsTables;
  static constexpr bool kLean = kOnePass && sizeof(Coefficients) <= 4 * kMaxAccessBytes;
  static constexpr int kThreads = !kLean ? kMaxLanes : kComputed ? 640 : 576;
  static constexpr int kBlocks = kLean ? 2 : 1;
};

template <typename T, typename Layout, typename Coefficients, bool kOnePass>
__global__ void __launch_bounds__((Bounds<Coefficients, kOnePass>::kThreads),
                                  (Bounds<Coefficients, kOnePass>::kBlocks))
    NormRotateKernel(const __grid_constant__ NormRotateParams params,
                     const __grid_constant__ NormTiling tiling, uint32_t tokens_ahead) {
  constexpr int kWidth = Layout::kWidth;
  using Data = Slot<T, kWidth>;
  const Lane<Layout, Coefficients, kOnePass> lane(params, tiling);
  const Part& part = lane.part;
  const uint32_t token_index = tiling.row_groups.Quotient(blockIdx.x) * blockDim.z + threadIdx.z;
  const Token token = tiling.tokens.Locate(token_index);
  const bool has_token = token_index < tiling.tokens.count;
  // Computed coefficients are the work of all of a token's rows, whether they rotate or not.
  const uint32_t rotated_slots =
      has_token && (part.rotates || !Coefficients::kReadsTables) ? tiling.window.rotated : 0;

  const auto head_of = [&](const Item& item) {
    return lane.HeadIn(static_cast<const T*>(part.x), part.x_strides, item);
  };
  const auto read = [&](const Item& item) {
    if (!has_token || !item.exists) return Data{};
    return Data::Read(head_of(item) + part.x_strides.OfToken(token), item.elements,
                      part.x_strides.element);
  };
  const auto squares_of = [&](const Data& values, const Item& item) {
    return SumOverSlot<kWidth>(item.elements, [&](int i) { return values[i] * values[i]; });
  };
  Coefficients coefficients;
  Data data;
  void* destination;
  const auto load = [&](const Item& item) {
    const bool rotates = item.slot < rotated_slots;
    if (rotates) coefficients.Fetch(params.angles, token, item.slot, tiling.window.pairs);
    data = read(item);
    // Now, while the data is on its way.
    destination =
        has_token && item.exists ? DestinationOf<T>(lane, item, params.paging, token) : nullptr;
    coefficients.Finish(params.angles, token, item.slot, tiling.window.pairs, rotates);
  };
  const auto store = [&](const Item& item, float factor) {
    if (!destination) return;
    float values[2 * kWidth];
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) values[i] = data[i] * factor;
    lane.template MultiplyByWeight<T>(values, item, params.weight_offset);
    if (part.rotates && item.slot < rotated_slots)
      lane.template Rotate<false>(values, coefficients);
    StoreSlot<T, kWidth>(values, part.y, destination, lane.OutputElements(item));
  };

  const Item first = lane.At(0);
  AwaitEarlierKernels();
  // Trigonometry delays a thread's stores, so too few loads would be in flight without this.
  if (!Coefficients::kReadsTables && first.exists &&
      token_index + tokens_ahead < tiling.tokens.count) {
    const Token later = tiling.tokens.Locate(token_index + tokens_ahead);
    Data::Prefetch(head_of(first) + part.x_strides.OfToken(later), first.elements);
  }
  load(first);
  float squares[] = {squares_of(data, first)};
#pragma unroll 1
  for (uint32_t pass = 1; pass < lane.Passes(); ++pass) {
    const Item item = lane.At(pass);
    squares[0] += squares_of(read(item), item);
  }
  lane.Sum(squares);
  const float inverse_rms = rsqrtf(squares[0] * tiling.inverse_size[lane.which] + params.eps);
  const float factor = part.scale * (part.norm == Norm::kNone ? 1 : inverse_rms);

  store(first, factor);
#pragma unroll 1
  for (uint32_t pass = 1; pass < lane.Passes(); ++pass) {
    __syncthreads();  // The coefficients are about to be overwritten.
    const Item item = lane.At(pass);
    load(item);
    store(item, factor);
  }
}

}  // namespace

void NormRotate(const NormRotateParams& params, cudaStream_t stream) {
  WithNormKernel(params, [&](auto data, auto layout, auto coefficients) {
    using Layout = decltype(layout);
    using Coefficients = typename decltype(coefficients)::Type;
    const NormLaunch plan = NormLaunch::Of<Layout, Coefficients>(params);
    const dim3 grid(plan.tiling.token_groups * plan.row_groups);
    using T = typename decltype(data)::Type;
    const auto kernel = plan.is_one_pass ? NormRotateKernel<T, Layout, Coefficients, true>
                                         : NormRotateKernel<T, Layout, Coefficients, false>;
    const uint32_t tokens_ahead = kThreadsAhead / (plan.block.x * plan.block.y) / plan.row_groups;
    LaunchKernel(kernel, {grid, plan.block, plan.shared_bytes}, stream, params, plan.tiling,
                 tokens_ahead);
  });
}

}  // namespace fused_rope::cuda
