// With n = x / rms and u = scale * (the transposed rotation of the output's gradient):
//   x's gradient = (u * weight - n * mean(u * weight * n)) / rms
//   the weight's gradient = the sum over heads and tokens of u * n
//
// With weights, one wave of blocks walks all the tokens and sums in registers. Each block leaves a
// partial sum and a second kernel adds those up, so there are no atomics and the order is fixed.
#include "custom_ops/kernels/cuda/norm_rotate.cuh"

namespace fused_rope::cuda {
namespace {

// Adds up the block's sums for its first pass, into its [kWeightedParts, head_dim] of `partial`.
template <typename Layout>
__device__ void SumOverBlock(const float (&own)[2 * Layout::kWidth], const NormTiling& tiling,
                             int head_dim, float* partial) {
  constexpr int kWidth = Layout::kWidth;
  extern __shared__ uint4 shared_memory[];
  const uint32_t rows = blockDim.y * blockDim.z, own_row = threadIdx.z * blockDim.y + threadIdx.y;
  const auto cell = [&](uint32_t row, int i) -> float& {
    return reinterpret_cast<float*>(shared_memory)[(i * rows + row) * blockDim.x + threadIdx.x];
  };
#pragma unroll
  for (int i = 0; i < 2 * kWidth; ++i) cell(own_row, i) = own[i];
  __syncthreads();
  if (threadIdx.x >= tiling.slots.count) return;
  const uint2 elements = tiling.slots.Elements<Layout>(threadIdx.x);
  const int distinct = elements.x == elements.y ? kWidth : 2 * kWidth;
  for (int i = own_row; i < distinct; i += rows) {
    float first = 0, second = 0;
    for (uint32_t z = 0; z < blockDim.z; ++z) {
      for (uint32_t y = 0; y < blockDim.y; ++y) {
        (tiling.PartOf(tiling.HeadOf(y)) == 0 ? first : second) += cell(z * blockDim.y + y, i);
      }
    }
    const uint32_t element = i < kWidth ? elements.x + i : elements.y + i - kWidth;
    partial[element] = first;
    partial[head_dim + element] = second;
  }
}

template <typename T, typename Layout, typename Coefficients, bool kOnePass>
__global__ void __launch_bounds__(kMaxLanes)
    BackwardKernel(const __grid_constant__ NormRotateParams params,
                   const __grid_constant__ NormTiling tiling, float* partials) {
  constexpr int kWidth = Layout::kWidth, kCount = 2 * kWidth;
  using Data = Slot<T, kWidth>;
  const SlotMap& slots = tiling.slots;
  const uint32_t passes = kOnePass ? 1 : tiling.passes;
  const ElementsOfSlots<Layout, kOnePass> elements_of(slots);
  const HeadPlace head = HeadPlace::Of(params, tiling);
  const Part& part = head.part;
  const int64_t partial_start = int64_t{blockIdx.x} * kWeightedParts * params.head_dim;
  float weight_gradient[kCount] = {};

  AwaitEarlierKernels();
  for (uint32_t group = tiling.head_groups.Quotient(blockIdx.x); group < tiling.token_groups;
       group += tiling.head_groups.Quotient(gridDim.x)) {
    const uint32_t token_index = group * blockDim.z + threadIdx.z;
    const Token token = tiling.tokens.Locate(token_index);
    const uint32_t rotated_slots = token_index < tiling.tokens.count ? slots.rotated : 0;
    const uint32_t own_slots = token_index < tiling.tokens.count && head.exists ? slots.count : 0;
    const int64_t in_x = head.in_x + part.x_strides.OfToken(token);
    const int64_t in_y = head.in_y + part.y_strides.OfToken(token);

    // The sums take the registers that more loads in flight would need.
    const uint32_t next_index = token_index + tiling.head_groups.Quotient(gridDim.x) * blockDim.z;
    if (threadIdx.x < own_slots && next_index < tiling.tokens.count) {
      const Token next = tiling.tokens.Locate(next_index);
      const uint2 elements = elements_of(threadIdx.x);
      const auto prefetch = [&](const void* data, int64_t at) {
        Data::Prefetch(static_cast<const T*>(data) + at, elements);
      };
      prefetch(part.y, head.in_y + part.y_strides.OfToken(next));
      if (part.normalises) prefetch(params.x, head.in_x + part.x_strides.OfToken(next));
    }

    Data x;
    float u[kCount], weighted[kCount];  // Both without the scale.
    const auto load = [&](uint32_t slot) {
      const uint2 elements = elements_of(slot);
      Coefficients coefficients;
      Data gradient{};
      x = {};
      if (slot < rotated_slots) coefficients.Fetch(params.angles, token, slot, slots.pairs);
      if (slot < own_slots) {
        gradient = Data::Read(static_cast<const T*>(part.y) + in_y, elements, 1);
      }
      if (slot < own_slots && part.normalises) {
        x = Data::Read(static_cast<const T*>(params.x) + in_x, elements, 1);
      }
      coefficients.Finish(params.angles, token, slot, slots.pairs, slot < rotated_slots);
#pragma unroll
      for (int i = 0; i < kCount; ++i) u[i] = gradient[i];
      if (part.rotates && slot < rotated_slots) RotateValues<Layout, true>(u, coefficients);
      memcpy(weighted, u, sizeof(u));
      if (slot < own_slots) MultiplyByWeight<T, kWidth>(weighted, part, elements);
    };

    // Last pass first, which leaves the first in registers.
    float sums[2] = {};
#pragma unroll 1
    for (uint32_t pass = passes; pass-- > 0;) {
      const uint32_t slot = pass * blockDim.x + threadIdx.x;
      load(slot);
      const uint2 elements = elements_of(slot);
      sums[0] += SumOverSlot<kWidth>(elements, [&](int i) { return x[i] * x[i]; });
      sums[1] += SumOverSlot<kWidth>(elements, [&](int i) { return x[i] * weighted[i]; });
      if (pass > 0) __syncthreads();
    }
    SumOverHead(sums);
    const float per_element = __frcp_rn(params.head_dim);
    const float inverse_rms = part.normalises ? rsqrtf(sums[0] * per_element + params.eps) : 1;
    const float factor = params.scale * inverse_rms;
    const float along_x = part.normalises ? sums[1] * per_element * inverse_rms * inverse_rms : 0;

    const auto store = [&](uint32_t slot) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = factor * (weighted[i] - along_x * x[i]);
      Data::Rounded(values).Write(static_cast<T*>(params.x_gradient) + in_x, elements_of(slot), 1);
    };
    if (threadIdx.x < own_slots) store(threadIdx.x);
    if (threadIdx.x < own_slots && part.weight) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) weight_gradient[i] += factor * u[i] * x[i];
    }
#pragma unroll 1
    for (uint32_t pass = 1; pass < passes; ++pass) {
      const uint32_t slot = pass * blockDim.x + threadIdx.x;
      __syncthreads();
      load(slot);
      if (slot >= own_slots) continue;
      store(slot);
      if (!part.weight) continue;
      // A block with several passes has one head, so these sums are this thread's alone.
      float* sum = partials + partial_start + (&part - params.parts) * params.head_dim;
      const uint2 elements = elements_of(slot);
      const auto so_far = Slot<float, kWidth>::Read(sum, elements, 1);
#pragma unroll
      for (int i = 0; i < kCount; ++i) u[i] = so_far[i] + factor * u[i] * x[i];
      Slot<float, kWidth>::Rounded(u).Write(sum, elements, 1);
    }
    // Before shared memory is written again.
    if (Coefficients::kSharedBytesPerSlot > 0 || blockDim.x > kWarpThreads) __syncthreads();
  }
  if (partials)
    SumOverBlock<Layout>(weight_gradient, tiling, params.head_dim, partials + partial_start);
}

constexpr int kSumElements = 8;
constexpr int kSumLanes = 64;

// The grid is [groups of elements, kWeightedParts].
template <typename T>
__global__ void SumPartialsKernel(const __grid_constant__ NormRotateParams params, float* partials,
                                  int blocks) {
  __shared__ float sums[kSumLanes][kSumElements];
  const Part& part = params.parts[blockIdx.y];
  const int element = blockIdx.x * kSumElements + threadIdx.x;
  AwaitEarlierKernels();
  if (!part.weight) return;
  float sum = 0;
  if (element < params.head_dim) {
#pragma unroll 8
    for (int block = threadIdx.y; block < blocks; block += kSumLanes) {
      sum += partials[(int64_t{block} * kWeightedParts + blockIdx.y) * params.head_dim + element];
    }
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || element >= params.head_dim) return;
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
  auto [tiling, block, head_groups, shared_bytes] = NormLaunch::Of<Layout, Coefficients>(params);
  const auto kernel = tiling.passes == 1 ? BackwardKernel<T, Layout, Coefficients, true>
                                         : BackwardKernel<T, Layout, Coefficients, false>;
  int blocks = tiling.token_groups * head_groups;
  float* partials = nullptr;
  if (params.HasWeights()) {
    const int threads = block.x * block.y * block.z;
    shared_bytes = std::max(shared_bytes, threads * 2 * Layout::kWidth * sizeof(float));
    const int wave = BlocksInOneWave(kernel, threads, shared_bytes);
    blocks = std::clamp(wave / head_groups * head_groups, head_groups, blocks);
    const int64_t count = int64_t{blocks} * kWeightedParts * params.head_dim;
    partials = scratch(count);
    if (tiling.passes > 1) {
      Check(cudaMemsetAsync(partials, 0, count * sizeof(float), stream), "write zeros");
    }
  }
  LaunchKernel(kernel, {dim3(blocks), block, shared_bytes}, stream, params, tiling, partials);
  if (!partials) return;
  const dim3 grid(CeilDiv(params.head_dim, kSumElements), kWeightedParts);
  LaunchKernel(SumPartialsKernel<T>, {grid, dim3(kSumElements, kSumLanes), 0}, stream, params,
               partials, blocks);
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
