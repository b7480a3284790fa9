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

template <typename T>
__device__ int ElementBytes(const Destination& y) {
  return y.is_float8 ? 1 : sizeof(T);
}

// Where a row goes, from where it would in the first token. Null if the slot is outside the cache.
template <typename Lane>
__device__ char* DestinationOf(const Lane& lane, char* first, Token token) {
  const Destination& y = lane.part.y;
  if (y.is_paged) {
    const Paging& paging = lane.params.paging;
    const int64_t slot = paging.SlotOf(token);
    if (!paging.Holds(slot)) return nullptr;
    token = paging.RowOf(slot);
  }
  return first + y.strides.OfToken(token) * ElementBytes<typename Lane::T>(y);
}

template <typename T, int kWidth>
__device__ void StoreSlot(const float (&values)[2 * kWidth], const Destination& y, char* head,
                          uint2 elements) {
  const int64_t step = kWidth == 1 ? y.strides.element : 1;
  if (y.is_float8) {
    StoreFloat8<kWidth>(reinterpret_cast<uint8_t*>(head) + elements.x * step, values);
    StoreFloat8<kWidth>(reinterpret_cast<uint8_t*>(head) + elements.y * step, values + kWidth);
  } else {
    Slot<T, kWidth>::Rounded(values).Write(reinterpret_cast<T*>(head), elements, step);
  }
}

constexpr int kLeanThreads = 1152;  // Two blocks' worth, with 56 registers each and none to spare.

template <typename Lane>
__global__ void __launch_bounds__(Lane::kMaxOfBlock, Lane::kMaxThreads / Lane::kMaxOfBlock)
    NormRotateKernel(const __grid_constant__ NormRotateParams params,
                     const __grid_constant__ NormTiling tiling) {
  using T = typename Lane::T;
  constexpr int kHeads = Lane::kHeads, kCount = Lane::kCount;
  constexpr bool kReadsWeightsEarly = Lane::kOnePass && Lane::kMaxThreads < kLeanThreads;
  Lane lane(params, tiling);
  const Part& part = lane.part;
  const Visit visit = lane.At(lane.Stripe());

  const T* first_x;  // The lane's rows in the first token.
  char* first_y;
  const auto row_of = [&](Token token) { return first_x + part.x_strides.OfToken(token); };
  typename Lane::Data x[kHeads];
  const auto read = [&] {
    first_x = Settled(static_cast<const T*>(part.x) + lane.Start(part.x_strides));
    first_y = Settled(static_cast<char*>(part.y.data) +
                      lane.Start(part.y.strides) * ElementBytes<T>(part.y));
    lane.Read(x, row_of(visit.token), part.x_strides, lane.InX());
  };
  float squares[kHeads] = {};
  const auto add_squares = [&] {
#pragma unroll
    for (int h = 0; h < kHeads; ++h)
      squares[h] += lane.SumOf(h, [&](int i) { return x[h][i] * x[h][i]; });
  };

  AwaitEarlierKernels();
  if (!Lane::kOnePass) {
    lane.ForEachPass([&] {
      read();
      add_squares();
    });
    lane.Sum(squares);
  }
  lane.ForEachPass([&] {
    read();
    // The sum and trigonometry delay a thread's stores, so too few loads would be in flight.
    lane.PrefetchAfter(lane.Stripe(),
                       [&](Token later) { lane.Prefetch(row_of(later), part.x_strides); });
    auto coefficients = lane.Fetch(lane.Stripe(), visit.token);
    char* destination = visit.exists ? DestinationOf(lane, first_y, visit.token) : nullptr;
    float weights[kCount] = {};
    if (kReadsWeightsEarly) lane.ReadWeights(weights, 0);  // While the data arrives.
    if (Lane::kOnePass && lane.section.normalises) {
      add_squares();
      lane.Sum(squares);
    }
    if (!destination) return;

    typename Lane::Values values;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h == 0 ? !kReadsWeightsEarly : lane.SpansHeads()) lane.ReadWeights(weights, h);
      const float factor = part.scale * lane.InverseRms(squares[h]);
      const float offset = factor * lane.WeightOffset();
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[h][i] = x[h][i] * fmaf(weights[i], factor, offset);
    }
    lane.template Rotate<false>(values, coefficients);
#pragma unroll
    for (int h = 0; h < kHeads; ++h, destination += part.y.strides.head * ElementBytes<T>(part.y)) {
      if (lane.Holds(h))
        StoreSlot<T, Lane::kWidth>(values[h], part.y, Settled(destination), lane.InY());
    }
  });
}

// Such a call waits on latency alone, which is least if all parts split the trigonometry. Larger
// ones lose more where a warp reads the parameters of several parts.
bool IsSmall(const NormRotateParams& params) {
  constexpr int64_t kElements = 2 << 20;
  int64_t of_token = 0;
  for (const Part& part : params.parts) of_token += int64_t{part.heads} * part.width;
  return params.batch * params.seq <= kElements / of_token;
}

// Returns false if the work needs more passes than this instance has.
template <typename Lane>
bool TryLaunch(const NormRotateParams& params, cudaStream_t stream) {
  NormPlan plan = Lane::Plan(params, 0, IsSmall(params));
  if (!plan.Fits()) return false;
  const LaunchShape shape = plan.StripeForEachStop();
  LaunchKernel(NormRotateKernel<Lane>, shape, stream, params, plan.tiling());
  return true;
}

template <typename T, typename Layout, typename Coefficients>
constexpr bool kHasWiderTables = sizeof(Coefficients) > 2 * sizeof(Slot<T, Layout::kWidth>);

// Heads that do not exist have no use for their registers, which can serve more threads.
template <typename T, typename Layout, typename Coefficients>
bool TryLaunchShortRows(const NormRotateParams& params, cudaStream_t stream) {
  constexpr int kHeads = HeadsFor<T, Layout>(32), kThreads = kIsWide<Coefficients> ? 768 : 1024;
  if constexpr (!kHasWiderTables<T, Layout, Coefficients>) {
    if (TryLaunch<Lane<T, Layout, Coefficients, kHeads, kLeanThreads>>(params, stream)) return true;
  }
  if constexpr (Coefficients::kReadsTables) {  // In practice only rms_norm_rope outgrows those.
    if (TryLaunch<Lane<T, Layout, Coefficients, kHeads, kThreads>>(params, stream)) return true;
  }
  return false;
}

// Each instance has the most threads with which it does not spill, as that costs several percent.
template <typename T, typename Layout, typename Coefficients>
bool TryLaunchOnePass(const NormRotateParams& params, cudaStream_t stream) {
  if constexpr (kHasLoneLane<T, Layout, Coefficients>) {
    constexpr int kLoneThreads = kHasWiderTables<T, Layout, Coefficients> ? 1024 : 1536;
    using Lone = Lane<T, Layout, Coefficients, 1, kLoneThreads>;
    // One that outgrows it is faster in several passes than in rows that are mostly empty.
    if (params.HasLoneHead()) return TryLaunch<Lone>(params, stream);
  }
  constexpr int kHeads = HeadsFor<T, Layout>(64);
  constexpr int kThreads = kIsLight<Coefficients> ? 896 : kIsWide<Coefficients> ? 512 : 768;
  if constexpr (Layout::kWidth > 1) {
    if (!FillsRows(params, kHeads) && TryLaunchShortRows<T, Layout, Coefficients>(params, stream)) {
      return true;
    }
  }
  return TryLaunch<Lane<T, Layout, Coefficients, kHeads, kThreads>>(params, stream);
}

template <typename T, typename Layout, typename Coefficients>
void Launch(const NormRotateParams& params, cudaStream_t stream) {
  if (TryLaunchOnePass<T, Layout, Coefficients>(params, stream)) return;
  if (TryLaunch<MultipassLane<T, Layout, Coefficients>>(params, stream)) return;
  throw std::logic_error("no block of the norm fits this GPU");
}

}  // namespace

void NormRotate(const NormRotateParams& given, cudaStream_t stream) {
  WithNormKernel(given, [&](const NormRotateParams& params, auto data, auto layout,
                            auto coefficients) {
    Launch<typename decltype(data)::Type, decltype(layout), typename decltype(coefficients)::Type>(
        params, stream);
  });
}

}  // namespace fused_rope::cuda
