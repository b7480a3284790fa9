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

// Threads ask L2 for what the threads this much later will read: about half a wave of an H100.
constexpr int kThreadsAhead = 1 << 16;

// Launch bounds are the portable way to cap registers: 40 a thread with computed coefficients, 56
// with tables of the data's type, and 128 otherwise. No launch has more than kMaxLanes threads.
template <typename Coefficients, bool kOnePass>
struct Bounds {
  static constexpr bool kComputed = Coefficients::kSharedBytesPerSlot > 0;
  static constexpr bool kLean = kOnePass && sizeof(Coefficients) <= 4 * kMaxAccessBytes;
  static constexpr int kThreads = kLean && !kComputed ? 576 : kMaxLanes;
  static constexpr int kBlocks = !kLean ? 1 : kComputed ? 3 : 2;
};

template <typename T, typename Layout, typename Coefficients, bool kOnePass>
__global__ void __launch_bounds__((Bounds<Coefficients, kOnePass>::kThreads),
                                  (Bounds<Coefficients, kOnePass>::kBlocks))
    NormRotateKernel(const __grid_constant__ NormRotateParams params,
                     const __grid_constant__ NormTiling tiling, uint32_t tokens_ahead) {
  constexpr int kWidth = Layout::kWidth;
  using Data = Slot<T, kWidth>;
  const SlotMap& slots = tiling.slots;
  const uint32_t passes = kOnePass ? 1 : tiling.passes;
  const ElementsOfSlots<Layout, kOnePass> elements_of(slots);
  const HeadPlace head = HeadPlace::Of(params, tiling);
  const Part& part = head.part;
  const uint32_t token_index = tiling.head_groups.Quotient(blockIdx.x) * blockDim.z + threadIdx.z;
  const Token token = tiling.tokens.Locate(token_index);
  const uint32_t rotated_slots = token_index < tiling.tokens.count ? slots.rotated : 0;
  const uint32_t own_slots = token_index < tiling.tokens.count && head.exists ? slots.count : 0;
  const T* x = static_cast<const T*>(params.x) + head.in_x + part.x_strides.OfToken(token);

  Coefficients coefficients;
  Data data{};
  const auto load = [&](uint32_t slot) {
    if (slot < rotated_slots) coefficients.Fetch(params.angles, token, slot, slots.pairs);
    if (slot < own_slots) data = Data::Read(x, elements_of(slot), 1);
    coefficients.Finish(params.angles, token, slot, slots.pairs, slot < rotated_slots);
  };
  const auto squares_of = [&](const Data& values, uint32_t slot) {
    return SumOverSlot<kWidth>(elements_of(slot), [&](int i) { return values[i] * values[i]; });
  };
  const auto store = [&](uint32_t slot, float factor) {
    if (slot >= own_slots) return;
    const uint2 elements = elements_of(slot);
    float values[2 * kWidth];
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) values[i] = data[i] * factor;
    MultiplyByWeight<T, kWidth>(values, part, elements);
    if (part.rotates && slot < rotated_slots) RotateValues<Layout, false>(values, coefficients);
    const int64_t at = head.in_y + part.y_strides.OfToken(token);
    if (params.float8_out) {
      StoreFloat8<kWidth>(static_cast<uint8_t*>(part.y) + at + elements.x, values);
      StoreFloat8<kWidth>(static_cast<uint8_t*>(part.y) + at + elements.y, values + kWidth);
    } else {
      Data::Rounded(values).Write(static_cast<T*>(part.y) + at, elements, 1);
    }
  };

  AwaitEarlierKernels();
  // Trigonometry delays a thread's stores, so too few loads would be in flight without this.
  if (Coefficients::kSharedBytesPerSlot > 0 && threadIdx.x < own_slots &&
      token_index + tokens_ahead < tiling.tokens.count) {
    const Token later = tiling.tokens.Locate(token_index + tokens_ahead);
    Data::Prefetch(static_cast<const T*>(params.x) + head.in_x + part.x_strides.OfToken(later),
                   elements_of(threadIdx.x));
  }
  load(threadIdx.x);
  float squares[] = {squares_of(data, threadIdx.x)};
#pragma unroll 1
  for (uint32_t slot = threadIdx.x + blockDim.x; passes > 1 && slot < own_slots;
       slot += blockDim.x) {
    squares[0] += squares_of(Data::Read(x, elements_of(slot), 1), slot);
  }
  SumOverHead(squares);
  const float inverse_rms = rsqrtf(__fdividef(squares[0], params.head_dim) + params.eps);
  const float factor = params.scale * (part.normalises ? inverse_rms : 1);

  store(threadIdx.x, factor);
#pragma unroll 1
  for (uint32_t pass = 1; pass < passes; ++pass) {
    __syncthreads();  // The coefficients are about to be overwritten.
    load(pass * blockDim.x + threadIdx.x);
    store(pass * blockDim.x + threadIdx.x, factor);
  }
}

}  // namespace

void NormRotate(const NormRotateParams& params, cudaStream_t stream) {
  WithNormKernel(params, [&](auto data, auto layout, auto coefficients) {
    using Layout = decltype(layout);
    using Coefficients = typename decltype(coefficients)::Type;
    const NormLaunch plan = NormLaunch::Of<Layout, Coefficients>(params);
    const dim3 grid(plan.tiling.token_groups * plan.head_groups);
    using T = typename decltype(data)::Type;
    const auto kernel = plan.tiling.passes == 1 ? NormRotateKernel<T, Layout, Coefficients, true>
                                                : NormRotateKernel<T, Layout, Coefficients, false>;
    const uint32_t tokens_ahead = kThreadsAhead / (plan.block.x * plan.block.y) / plan.head_groups;
    LaunchKernel(kernel, {grid, plan.block, plan.shared_bytes}, stream, params, plan.tiling,
                 tokens_ahead);
  });
}

}  // namespace fused_rope::cuda
