// With n = x / rms and u = scale * (the transposed rotation of the output's gradient):
//   x's gradient = (u * weight - n * mean(u * weight * n)) / rms
//   the weight's gradient = the sum over heads and tokens of u * n
//
// With weights, one wave of blocks walks all the tokens and sums in registers. Each block leaves a
// partial sum and a second kernel adds those up, so there are no atomics and the order is fixed.
#include "custom_ops/kernels/cuda/norm_rotate.cuh"

namespace fused_rope::cuda {
namespace {

// Leaves the block's sums for its first pass in its partials. Where each head is normalised by
// itself, the block's rows share a weight and are added up.
template <typename Layout, typename Lane>
__device__ void StorePartials(const float (&own)[2 * Layout::kWidth], const Lane& lane,
                              const Item& item, const NormRotateParams& params, float* partials) {
  constexpr int kWidth = Layout::kWidth;
  if (lane.SpansHeads()) {
    float* sums = partials + params.PartialsStart(lane.which) + lane.WeightStart(item);
    if (item.exists) Slot<float, kWidth>::Rounded(own).Write(sums, item.elements, 1);
    return;
  }
  extern __shared__ uint4 shared_memory[];
  const NormTiling& tiling = lane.tiling;
  const uint32_t rows = blockDim.y * blockDim.z, own_row = threadIdx.z * blockDim.y + threadIdx.y;
  const auto cell = [&](uint32_t row, int i) -> float& {
    return reinterpret_cast<float*>(shared_memory)[(i * rows + row) * blockDim.x + threadIdx.x];
  };
#pragma unroll
  for (int i = 0; i < 2 * kWidth; ++i) cell(own_row, i) = own[i];
  __syncthreads();
  if (threadIdx.x >= tiling.window.count) return;
  // Not the item's: a row after the last head has no part, but helps with the sums.
  const uint2 elements = params.from_adjacent ? tiling.window.AdjacentElements<Layout>(threadIdx.x)
                                              : tiling.window.Elements<Layout>(threadIdx.x);
  const int distinct = elements.x == elements.y ? kWidth : 2 * kWidth;
  for (int i = own_row; i < distinct; i += rows) {
    float first = 0, second = 0;
    for (uint32_t z = 0; z < blockDim.z; ++z) {
      for (uint32_t y = 0; y < blockDim.y; ++y) {
        (tiling.PartOf(tiling.RowOf(y)) == 0 ? first : second) += cell(z * blockDim.y + y, i);
      }
    }
    const uint32_t element = i < kWidth ? elements.x + i : elements.y + i - kWidth;
    partials[element] = first;
    partials[params.PartialsStart(1) + element] = second;
  }
}

// An item, and where its head lies in the first token.
template <typename T>
struct Placed : Item {
  const T* x;
  const T* gradient;
  T* result;

  template <typename Lane>
  __device__ static Placed At(const Lane& lane, uint32_t pass) {
    const Item item = lane.At(pass);
    const Part& part = lane.part;
    return {item, lane.HeadIn(static_cast<const T*>(part.x), part.x_strides, item),
            lane.HeadIn(static_cast<const T*>(part.y.data), part.y.strides, item),
            lane.HeadIn(static_cast<T*>(part.x_gradient), part.x_gradient_strides, item)};
  }
};

template <typename T, typename Layout, typename Coefficients, bool kOnePass>
__global__ void __launch_bounds__(kMaxLanes)
    BackwardKernel(const __grid_constant__ NormRotateParams params,
                   const __grid_constant__ NormTiling tiling, float* all_partials) {
  constexpr int kWidth = Layout::kWidth, kCount = 2 * kWidth;
  using Data = Slot<T, kWidth>;
  const Lane<Layout, Coefficients, kOnePass> lane(params, tiling);
  const Part& part = lane.part;
  const bool normalises = part.norm != Norm::kNone;
  const Placed<T> first = Placed<T>::At(lane, 0);
  const auto item_of = [&](uint32_t pass) { return kOnePass ? first : Placed<T>::At(lane, pass); };
  const auto x_of = [&](const Placed<T>& item, Token token) {
    return item.x + part.x_strides.OfToken(token);
  };
  const auto gradient_of = [&](const Placed<T>& item, Token token) {
    return item.gradient + part.y.strides.OfToken(token);
  };
  const auto partials = [&] { return all_partials + int64_t{blockIdx.x} * params.PartialsSize(); };
  const uint32_t groups_at_once = tiling.row_groups.Quotient(gridDim.x);
  float weight_gradient[kCount] = {};

  AwaitEarlierKernels();
  for (uint32_t group = tiling.row_groups.Quotient(blockIdx.x); group < tiling.token_groups;
       group += groups_at_once) {
    const uint32_t token_index = group * blockDim.z + threadIdx.z;
    const Token token = tiling.tokens.Locate(token_index);
    const bool has_token = token_index < tiling.tokens.count;
    const uint32_t rotated_slots = has_token ? tiling.window.rotated : 0;

    // The sums take the registers that more loads in flight would need.
    const uint32_t next_index = token_index + groups_at_once * blockDim.z;
    if (first.exists && next_index < tiling.tokens.count) {
      const Token next = tiling.tokens.Locate(next_index);
      Data::Prefetch(gradient_of(first, next), first.elements);
      if (normalises) Data::Prefetch(x_of(first, next), first.elements);
    }

    Data x;
    float u[kCount], weighted[kCount];  // Both without the scale.
    const auto load = [&](const Placed<T>& item) {
      const bool exists = has_token && item.exists, rotates = item.slot < rotated_slots;
      Coefficients coefficients;
      Data gradient{};
      x = {};
      if (rotates) coefficients.Fetch(params.angles, token, item.slot, tiling.window.pairs);
      if (exists) {
        gradient =
            Data::Read(gradient_of(item, token), lane.OutputElements(item), part.y.strides.element);
      }
      if (exists && normalises)
        x = Data::Read(x_of(item, token), item.elements, part.x_strides.element);
      coefficients.Finish(params.angles, token, item.slot, tiling.window.pairs, rotates);
#pragma unroll
      for (int i = 0; i < kCount; ++i) u[i] = gradient[i];
      if (part.rotates && rotates) lane.template Rotate<true>(u, coefficients);
      memcpy(weighted, u, sizeof(u));
      if (exists) lane.template MultiplyByWeight<T>(weighted, item, params.weight_offset);
    };

    // Last pass first, which leaves the first in registers.
    float sums[2] = {};
#pragma unroll 1
    for (uint32_t pass = lane.Passes(); pass-- > 0;) {
      const Placed<T> item = item_of(pass);
      load(item);
      sums[0] += SumOverSlot<kWidth>(item.elements, [&](int i) { return x[i] * x[i]; });
      sums[1] += SumOverSlot<kWidth>(item.elements, [&](int i) { return x[i] * weighted[i]; });
      if (pass > 0) __syncthreads();
    }
    lane.Sum(sums);
    const float per_element = tiling.inverse_size[lane.which];
    const float inverse_rms = normalises ? rsqrtf(sums[0] * per_element + params.eps) : 1;
    const float factor = part.scale * inverse_rms;
    const float along_x = normalises ? sums[1] * per_element * inverse_rms * inverse_rms : 0;

    const auto store = [&](const Placed<T>& item) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = factor * (weighted[i] - along_x * x[i]);
      const GroupedStrides& strides = part.x_gradient_strides;
      Data::Rounded(values).Write(item.result + strides.OfToken(token), item.elements,
                                  strides.element);
    };
    if (has_token && first.exists) store(first);
    if (has_token && first.exists && part.weight) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) weight_gradient[i] += factor * u[i] * x[i];
    }
#pragma unroll 1
    for (uint32_t pass = 1; pass < lane.Passes(); ++pass) {
      const Placed<T> item = item_of(pass);
      __syncthreads();
      load(item);
      if (!has_token || !item.exists) continue;
      store(item);
      if (!part.weight) continue;
      // A block with several passes normalises one thing, so these sums are this thread's alone.
      float* sum = partials() + params.PartialsStart(lane.which) + lane.WeightStart(item);
      const auto so_far = Slot<float, kWidth>::Read(sum, item.elements, 1);
#pragma unroll
      for (int i = 0; i < kCount; ++i) u[i] = so_far[i] + factor * u[i] * x[i];
      Slot<float, kWidth>::Rounded(u).Write(sum, item.elements, 1);
    }
    // Before shared memory is written again.
    if (!Coefficients::kReadsTables || lane.Sharers() > kWarpThreads) __syncthreads();
  }
  if (all_partials) StorePartials<Layout>(weight_gradient, lane, first, params, partials());
}

constexpr int kSumElements = 8;
constexpr int kSumLanes = 64;

// Which blocks left partial sums for each weight: of every `row_groups`, `groups` from the `first`.
struct Contributors {
  uint32_t row_groups;
  uint32_t first[kWeightedParts];
  Divider groups[kWeightedParts];
  uint32_t count[kWeightedParts];

  static Contributors Of(const NormLaunch& plan, int blocks) {
    Contributors all{static_cast<uint32_t>(plan.row_groups)};
    for (int i = 0; i < kWeightedParts; ++i) {
      all.first[i] = plan.tiling.first_row[i] / plan.block.y;
      const uint32_t groups = CeilDiv(plan.tiling.first_row[i + 1], plan.block.y) - all.first[i];
      all.groups[i] = Divider(std::max(groups, 1u));
      all.count[i] = blocks / plan.row_groups * groups;
    }
    return all;
  }

  __device__ int64_t Block(int part, uint32_t i) const {
    return groups[part].Quotient(i) * row_groups + first[part] + groups[part].Remainder(i);
  }
};

// The grid is [groups of elements, kWeightedParts].
template <typename T>
__global__ void SumPartialsKernel(const __grid_constant__ NormRotateParams params, float* partials,
                                  const __grid_constant__ Contributors contributors) {
  __shared__ float sums[kSumLanes][kSumElements];
  const int which = blockIdx.y, element = blockIdx.x * kSumElements + threadIdx.x;
  const Part& part = params.parts[which];
  const bool exists = part.weight && element < part.WeightSize();
  const float* own = partials + params.PartialsStart(which) + element;
  AwaitEarlierKernels();
  float sum = 0;
#pragma unroll 8
  for (uint32_t i = threadIdx.y; i < (exists ? contributors.count[which] : 0); i += kSumLanes) {
    sum += own[contributors.Block(which, i) * params.PartialsSize()];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !exists) return;
  for (int lane = 1; lane < kSumLanes; ++lane) sum += sums[lane][threadIdx.x];
  if (part.weight_is_wide) {
    static_cast<float*>(part.weight_gradient)[element] = sum;
  } else {
    static_cast<T*>(part.weight_gradient)[element] = static_cast<T>(sum);
  }
}

template <typename Kernel>
int BlocksInOneWave(Kernel kernel, int threads, size_t shared_bytes) {
  int device, multiprocessors, each;
  Check(cudaGetDevice(&device), "name the current device");
  Check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device),
        "count multiprocessors");
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
        "find a kernel's occupancy");
  return multiprocessors * each;
}

template <typename T, typename Layout, typename Coefficients>
void Launch(const NormRotateParams& params, const Scratch& scratch, cudaStream_t stream) {
  const NormLaunch plan = NormLaunch::Of<Layout, Coefficients>(params);
  const auto kernel = plan.is_one_pass ? BackwardKernel<T, Layout, Coefficients, true>
                                       : BackwardKernel<T, Layout, Coefficients, false>;
  int blocks = plan.tiling.token_groups * plan.row_groups;
  size_t shared_bytes = plan.shared_bytes;
  float* partials = nullptr;
  if (params.HasWeights()) {
    const int threads = plan.block.x * plan.block.y * plan.block.z;
    shared_bytes = std::max(shared_bytes, threads * 2 * Layout::kWidth * sizeof(float));
    const int wave = BlocksInOneWave(kernel, threads, shared_bytes);
    blocks = std::clamp(wave / plan.row_groups * plan.row_groups, plan.row_groups, blocks);
    const int64_t count = int64_t{blocks} * params.PartialsSize();
    partials = scratch(count);
    if (!plan.is_one_pass) {
      Check(cudaMemsetAsync(partials, 0, count * sizeof(float), stream), "write zeros");
    }
  }
  LaunchKernel(kernel, {dim3(blocks), plan.block, shared_bytes}, stream, params, plan.tiling,
               partials);
  if (!partials) return;
  const int widest = std::max(params.PartialsOf(0), params.PartialsOf(1));
  const dim3 grid(CeilDiv(widest, kSumElements), kWeightedParts);
  LaunchKernel(SumPartialsKernel<T>, {grid, dim3(kSumElements, kSumLanes), 0}, stream, params,
               partials, Contributors::Of(plan, blocks));
}

}  // namespace

void NormRotateBackward(const NormRotateParams& params, const Scratch& scratch,
                        cudaStream_t stream) {
  WithNormKernel(params, [&](auto data, auto layout, auto coefficients) {
    Launch<typename decltype(data)::Type, decltype(layout), typename decltype(coefficients)::Type>(
        params, scratch, stream);
  });
}

}  // namespace fused_rope::cuda
