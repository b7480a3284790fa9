// For each token t, head h of each part, and element i, with x and y as [tokens, heads, width]:
//
//   n[t, h, i] = x[t, h, i] * scale * weight[i] / sqrt(mean(x[t, h, :]^2) + eps)
//   y[t, h, :] = n[t, h, :] * cos[t, :] + turn(n[t, h, :]) * sin[t, :]
//
// The weight includes its offset. A norm across heads has its mean over h too, and weight[h, i].
#include <cuda_fp8.h>

#include "custom_ops/kernels/cuda/norm_angles.cuh"

namespace fused_rope::cuda {
namespace {

template <int kWidth>
__device__ void StoreFloat8(char* to, const float* values) {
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

template <typename T, int kWidth>
__device__ void StoreSlot(const float (&values)[2 * kWidth], const Part& part, char* head,
                          Starts at) {
  const int64_t step = kWidth == 1 ? part.y.strides.element : 1;
  if (part.y_is_float8) {
    StoreFloat8<kWidth>(head + at.first * step, values);
    StoreFloat8<kWidth>(head + at.second * step, values + kWidth);
  } else {
    Slot<T, kWidth>::Rounded(values).Write(reinterpret_cast<T*>(head), at, step);
  }
}

// From a token to its row of a cache. Returns false if its slot is outside the cache.
__device__ bool FindInCache(const Paging& paging, Token& token) {
  const int64_t slot = paging.SlotOf(token);
  token = paging.RowOf(slot);
  return paging.Holds(slot);
}

template <typename Listed>
__global__ void __launch_bounds__(Listed::kInstance.threads, 1)
    NormRotateKernel(const __grid_constant__ Work work, const __grid_constant__ NormTiling tiling,
                     const PieceSums pieces) {
  using Thread = NormThread<Listed>;
  using T = typename Thread::T;
  using Layout = typename Thread::Layout;
  constexpr int kHeads = Thread::kHeads, kCount = Thread::kCount;
  constexpr bool kReadsWeightsEarly =
      Thread::kHasCells || Listed::kInstance.threads <= tuning::norm::kMostThreadsWithEarlyWeights;

  // Locate.
  const Thread thread(work, tiling);
  const Part& part = thread.part;
  const T* const x_row = thread.RowIn(part.x, thread.token);
  NormAngles<Listed> angles(thread, thread.token);

  // Load. The sums delay the stores, so too few loads would be in flight without the prefetch.
  typename Thread::Data x[kHeads];
  AwaitEarlierKernels();
  if (pieces.is_first_pass && thread.HasNothingToSum()) return;
  thread.Read(x, x_row, part.x.strides, thread.in_x);
  if (Token later; tiling.steps_ahead > 0 && thread.Locate(tiling.steps_ahead, later)) {
    thread.Prefetch(thread.RowIn(part.x, later), part.x.strides);
    NormAngles<Listed>(thread, later).Prefetch();
  }
  typename NormAngles<Listed>::Coefficients coefficients;
  angles.Prepare(0);
  if (thread.rotates) angles.Load(coefficients);

  // Find the destination and the weights while the data arrives.
  Token token = thread.token;
  const bool stores = thread.has_token && !pieces.is_first_pass &&
                      (!part.y_is_paged || FindInCache(work.paging, token));
  const int y_bytes = part.y_is_float8 ? 1 : sizeof(T);
  const Strides& strides = part.y.strides;
  char* y_head = static_cast<char*>(part.y.data) +
                 (thread.RowStart(strides) + strides.OfToken(token)) * y_bytes;
  float weights[kCount];
  const auto read_weights = [&](int h) {
    thread.ReadWeights(weights, h);
    thread.IfReorders([&] { Reorder<Layout, false>(weights); });
  };
  if (kReadsWeightsEarly) read_weights(0);

  // Sum the squares, for the factor of each head.
  float squares[kHeads] = {}, factors[kHeads];
  if (thread.section.normalises) {
#pragma unroll
    for (int h = 0; h < kHeads && h < thread.at.heads; ++h) {
      squares[h] = thread.SumOf([&](int i) { return x[h][i] * x[h][i]; });
    }
    thread.Sum(squares, 0, pieces);
  }
  if (!stores) return;
  for (int h = 0; h < kHeads; ++h) {
    const float inverse_rms = thread.InverseRms(squares[h]);
    factors[h] = part.scale * (thread.normalises ? inverse_rms : 1);
  }

  // Normalise, rotate and store, two heads at a time.
  thread.IfReorders([&] {
    for (auto& slot : x) Reorder<Layout, false>(slot);
  });
  if (thread.rotates) angles.Finish(coefficients);
  const int64_t head_step = thread.HeadStep(strides) * y_bytes;
  constexpr int kTogether = kHeads > 1 ? 2 : 1;
#pragma unroll
  for (int first = 0; first < kHeads && (first == 0 || first < thread.at.heads);
       first += kTogether) {
    float values[kTogether][kCount];
#pragma unroll
    for (int n = 0, h = first; n < kTogether; ++n, ++h) {
      if (h == 0 ? !kReadsWeightsEarly : h < thread.at.heads && thread.section.spans_heads)
        read_weights(h);
      for (int i = 0; i < kCount; ++i) values[n][i] = x[h][i] * (weights[i] * factors[h]);
    }
    if (thread.rotates) RotateValues<Layout, false>(values, coefficients, /*reorders=*/false);
#pragma unroll
    for (int n = 0; n < kTogether; ++n, y_head += head_step) {
      if (n > 0 && first + n >= thread.at.heads) break;
      StoreSlot<T, Thread::kWidth>(values[n], part, Settled(y_head), thread.in_y);
    }
  }
}

}  // namespace

void NormRotate(const Work& work, const Scratch& scratch, cudaStream_t stream) {
  const NormPlan plan = PlanNorm(Kernel::kNorm, work, CurrentCard());
  const auto kernel = KernelFor<Kernel::kNorm>(
      Printed(plan).launch, [](auto listed) { return NormRotateKernel<decltype(listed)>; });
  LaunchNormPasses(kernel, plan, scratch, stream);
}

}  // namespace fused_rope::cuda
