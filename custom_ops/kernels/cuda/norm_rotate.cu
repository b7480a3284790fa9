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

// Where the item's row goes. Null for a token whose slot is outside the cache.
template <typename T>
__device__ char* DestinationOf(const Destination& y, const Item& item, const Paging& paging,
                               Token token) {
  if (y.is_paged) {
    const int64_t slot = paging.SlotOf(token);
    if (!paging.Holds(slot)) return nullptr;
    token = paging.RowOf(slot);
  }
  const int64_t start = y.strides.OfToken(token) + item.Start(y.strides);
  return static_cast<char*>(y.data) + start * ElementBytes<T>(y);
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

template <typename Lane>
__global__ void __launch_bounds__(Lane::kMaxThreads)
    NormRotateKernel(const __grid_constant__ NormRotateParams params,
                     const __grid_constant__ NormTiling tiling, uint32_t tokens_ahead) {
  const Lane lane(params, tiling);
  constexpr int kWidth = Lane::kWidth, kHeads = Lane::kHeads;
  using T = typename Lane::T;
  using Coefficients = typename Lane::Coefficients;
  using Data = Slot<T, kWidth>;
  const Part& part = lane.part;
  const uint32_t token_index = tiling.row_groups.Quotient(blockIdx.x) * blockDim.z + threadIdx.z;
  const Token token = tiling.tokens.Locate(token_index);
  const bool has_token = token_index < tiling.tokens.count;
  // Computed coefficients are the work of all of a token's rows, whether they rotate or not.
  const uint32_t rotated_slots =
      has_token && (part.rotates || !Coefficients::kReadsTables) ? tiling.window.rotated : 0;

  const GroupedStrides& strides = part.x_strides;
  const auto row_of = [&](const Item& item, Token where) {
    return Settled(static_cast<const T*>(part.x) + item.Start(strides) + strides.OfToken(where));
  };
  const auto read = [&](Data(&to)[kHeads], const Item& item) {
    const T* head = row_of(item, token);
#pragma unroll
    for (int h = 0; h < kHeads; ++h, head = Settled(head + strides.head)) {
      to[h] = {};
      if (has_token && h < item.heads) to[h] = Data::Read(head, item.elements, strides.element);
    }
  };
  // The sum and trigonometry delay a thread's stores, so too few loads would be in flight.
  const auto prefetch = [&](const Item& item) {
    if (token_index + tokens_ahead >= tiling.tokens.count) return;
    const Token later = tiling.tokens.Locate(token_index + tokens_ahead);
    const T* head = row_of(item, later);
#pragma unroll
    for (int h = 0; h < kHeads; ++h, head = Settled(head + strides.head)) {
      if (h < item.heads) Data::Prefetch(head, item.elements, strides.element);
    }
    if (threadIdx.y == 0 && item.slot < rotated_slots) {
      Coefficients::Prefetch(params.angles, later, item.slot, tiling.window.pairs);
    }
  };
  Coefficients coefficients;
  Data data[kHeads];
  char* destination;
  const auto load = [&](const Item& item) {
    read(data, item);
    const bool rotates = item.slot < rotated_slots;
    coefficients = {};  // Else the last pass's would keep their registers.
    if (rotates) coefficients.Fetch(params.angles, token, item.slot, tiling.window.pairs);
    // Now, while the data is on its way.
    if (Lane::kOnePass) prefetch(item);
    destination = has_token ? DestinationOf<T>(part.y, item, params.paging, token) : nullptr;
    coefficients.Finish(params.angles, token, item.slot, tiling.window.pairs, rotates);
  };

  const Item first = lane.At(0);
  AwaitEarlierKernels();
  load(first);
  float squares[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) squares[h] = Dot<kWidth>(data[h], data[h], first.elements);
#pragma unroll 1
  for (uint32_t pass = 1; pass < lane.Passes(); ++pass) {
    const Item item = lane.At(pass);
    Data more[kHeads];
    read(more, item);
    squares[0] += Dot<kWidth>(more[0], more[0], item.elements);
  }
  lane.Sum(squares);

  const auto store = [&](const Item& item) {
    if (!destination) return;
    float values[kHeads][2 * kWidth], weights[2 * kWidth] = {};
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h == 0 || lane.SpansHeads()) lane.ReadWeights(weights, item, h);
      const float inverse_rms = rsqrtf(squares[h] * tiling.inverse_size[lane.which] + params.eps);
      const float factor = part.scale * (part.norm == Norm::kNone ? 1 : inverse_rms);
      const float offset = factor * lane.WeightOffset(params);
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i) {
        values[h][i] = data[h][i] * fmaf(weights[i], factor, offset);
      }
    }
    if (part.rotates && item.slot < rotated_slots) {
      lane.template Rotate<false>(values, coefficients);
    }
    const uint2 elements = lane.OutputElements(item);
#pragma unroll
    for (int h = 0; h < kHeads; ++h, destination += part.y.strides.head * ElementBytes<T>(part.y)) {
      if (h < item.heads) StoreSlot<T, kWidth>(values[h], part.y, Settled(destination), elements);
    }
  };
  store(first);
#pragma unroll 1
  for (uint32_t pass = 1; pass < lane.Passes(); ++pass) {
    __syncthreads();  // The coefficients are about to be overwritten.
    const Item item = lane.At(pass);
    load(item);
    store(item);
  }
}

// Returns false if the work needs more passes than this instance has.
template <typename Lane>
bool TryLaunch(const NormRotateParams& params, cudaStream_t stream) {
  const NormPlan plan = NormPlan::Of<Lane>(params);
  if (Lane::kOnePass && !plan.is_one_pass) return false;
  const dim3 grid(plan.tiling.token_groups * plan.row_groups);
  LaunchKernel(NormRotateKernel<Lane>, {grid, plan.block, plan.shared_bytes}, stream, params,
               plan.tiling, TokensAhead(plan.block.x * plan.block.y, plan.row_groups));
  return true;
}

template <typename T, typename Layout, typename Coefficients>
void Launch(const NormRotateParams& params, cudaStream_t stream) {
  // Tables that are wider than the data take more registers, which leaves fewer threads.
  constexpr bool kIsWide = sizeof(Coefficients) > 4 * kMaxAccessBytes;
  using Rows = Lane<T, Layout, Coefficients, HeadsFor<T, Layout>(64), kIsWide ? 512 : 768>;
  if constexpr (Rows::kHeads == 2) {  // A lone head has no use for the second's registers.
    using Lone = Lane<T, Layout, Coefficients, 1, kIsWide ? 768 : 1024>;
    const bool is_lone = std::all_of(std::begin(params.parts), std::end(params.parts),
                                     [](const Part& x) { return x.heads <= 1; });
    if (is_lone && TryLaunch<Lone>(params, stream)) return;
  }
  if (TryLaunch<Rows>(params, stream)) return;
  TryLaunch<MultipassLane<T, Layout, Coefficients>>(params, stream);
}

}  // namespace

void NormRotate(const NormRotateParams& given, cudaStream_t stream) {
  const NormRotateParams params = WithLargeGroups(given);
  WithNormKernel(params, [&](auto data, auto layout, auto coefficients) {
    Launch<typename decltype(data)::Type, decltype(layout), typename decltype(coefficients)::Type>(
        params, stream);
  });
}

}  // namespace fused_rope::cuda
