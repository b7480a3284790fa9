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
// itself, the block's heads share a weight and are added up.
template <typename Lane>
__device__ void StorePartials(const float (&own)[Lane::kHeads][Lane::kCount], const Lane& lane,
                              const Item& item, const NormRotateParams& params, float* partials) {
  using Layout = typename Lane::Layout;
  constexpr int kWidth = Lane::kWidth;
  extern __shared__ uint4 shared_memory[];
  const NormTiling& tiling = lane.tiling;
  const uint32_t rows = blockDim.y * blockDim.z;
  const auto cell = [&](uint32_t row, int i) -> float& {
    return reinterpret_cast<float*>(shared_memory)[(i * rows + row) * blockDim.x + threadIdx.x];
  };
  const auto over_tokens = [&](uint32_t y, int i) {
    float sum = 0;
#pragma unroll 1
    for (uint32_t z = 0; z < blockDim.z; ++z) sum += cell(z * blockDim.y + y, i);
    return sum;
  };

  float all_heads[Lane::kCount] = {};
#pragma unroll
  for (int h = 0; h < Lane::kHeads; ++h) {
    const bool counts = h < item.heads && lane.part.weight;
    for (int i = 0; i < Lane::kCount; ++i) {
      cell(Team::OwnRow(), i) = own[h][i];
      all_heads[i] += counts ? own[h][i] : 0;
    }
    __syncthreads();
    if (counts && lane.SpansHeads() && threadIdx.z == 0) {
      float sums[Lane::kCount];
      for (int i = 0; i < Lane::kCount; ++i) sums[i] = over_tokens(threadIdx.y, i);
      float* const to = partials + params.PartialsStart(lane.which) + lane.WeightStart(item, h);
      Slot<float, kWidth>::Rounded(sums).Write(to, item.elements, 1);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < Lane::kCount; ++i) cell(Team::OwnRow(), i) = all_heads[i];
  __syncthreads();
  if (threadIdx.x >= tiling.window.count) return;
  // Not the item's: a row after the last head has no part, but helps with the sums.
  const uint2 elements = params.from_adjacent ? tiling.window.AdjacentElements<Layout>(threadIdx.x)
                                              : tiling.window.Elements<Layout>(threadIdx.x);
  const int distinct = elements.x == elements.y ? kWidth : 2 * kWidth;
#pragma unroll 1
  for (int i = Team::OwnRow(); i < distinct; i += rows) {
    float first = 0, second = 0;
#pragma unroll 1
    for (uint32_t y = 0; y < blockDim.y; ++y) {
      (tiling.PartOf(tiling.RowOf(y)) == 0 ? first : second) += over_tokens(y, i);
    }
    float* sums = partials + (i < kWidth ? elements.x + i : elements.y + i - kWidth);
    if (params.parts[0].norm != Norm::kAcrossHeads) sums[0] = first;
    if (params.parts[1].norm != Norm::kAcrossHeads) sums[params.PartialsStart(1)] = second;
  }
}

// An item, and where its row lies in the first token.
template <typename T>
struct Placed : Item {
  const T* x;
  const T* gradient;
  T* result;

  __device__ Placed(const Item& item, const Part& part)
      : Item(item),
        x(Settled(static_cast<const T*>(part.x) + Start(part.x_strides))),
        gradient(Settled(static_cast<const T*>(part.y.data) + Start(part.y.strides))),
        result(Settled(static_cast<T*>(part.x_gradient) + Start(part.x_gradient_strides))) {}
};

template <typename T>
__device__ T* HeadAt(T* row, const GroupedStrides& strides, Token token, int h) {
  return Settled(row + strides.OfToken(token) + h * strides.head);
}

template <typename Lane>
__global__ void __launch_bounds__(Lane::kMaxThreads)
    BackwardKernel(const __grid_constant__ NormRotateParams params,
                   const __grid_constant__ NormTiling tiling, float* all_partials) {
  const Lane lane(params, tiling);
  constexpr int kWidth = Lane::kWidth, kCount = Lane::kCount, kHeads = Lane::kHeads;
  constexpr bool kOnePass = Lane::kOnePass;
  using T = typename Lane::T;
  using Coefficients = typename Lane::Coefficients;
  using Data = Slot<T, kWidth>;
  const Part& part = lane.part;
  const bool normalises = part.norm != Norm::kNone;
  const auto partials = [&] { return all_partials + int64_t{blockIdx.x} * params.PartialsSize(); };
  const uint32_t groups_at_once = tiling.row_groups.Quotient(gridDim.x);

  // With one pass, these two serve every token.
  Placed<T> item(lane.At(0), part);
  float weights[kHeads][kCount];
  const auto read_weights = [&] {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      for (float& weight : weights[h]) weight = 0;
      lane.ReadWeights(weights[h], item, h);
      for (float& weight : weights[h]) weight += lane.WeightOffset(params);
    }
  };

  // What is on its way from memory.
  Data coming_x[kHeads], gradient[kHeads];
  Coefficients coefficients;
  const auto start_loads = [&](uint32_t token_index) {
    const Token token = tiling.tokens.Locate(token_index);
    const bool has_token = token_index < tiling.tokens.count;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      coming_x[h] = gradient[h] = {};
      if (!has_token || h >= item.heads) continue;
      gradient[h] = Data::Read(HeadAt(item.gradient, part.y.strides, token, h),
                               lane.OutputElements(item), part.y.strides.element);
      if (!normalises) continue;
      coming_x[h] = Data::Read(HeadAt(item.x, part.x_strides, token, h), item.elements,
                               part.x_strides.element);
    }
    coefficients = {};  // Else the old ones would keep their registers.
    if (has_token && item.slot < tiling.window.rotated) {
      coefficients.Fetch(params.angles, token, item.slot, tiling.window.pairs);
    }
  };
  // The sums take the registers that more loads in flight would need.
  const auto prefetch = [&](uint32_t token_index) {
    if (token_index >= tiling.tokens.count) return;
    const Token token = tiling.tokens.Locate(token_index);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h >= item.heads) break;
      const auto ask = [&](const T* row, const GroupedStrides& strides) {
        Data::Prefetch(HeadAt(row, strides, token, h), item.elements, strides.element);
      };
      ask(item.gradient, part.y.strides);
      if (normalises) ask(item.x, part.x_strides);
    }
    if (threadIdx.y == 0 && item.slot < tiling.window.rotated) {
      Coefficients::Prefetch(params.angles, token, item.slot, tiling.window.pairs);
    }
  };

  float weight_gradient[kHeads][kCount] = {};
  const uint32_t first_group = tiling.row_groups.Quotient(blockIdx.x);
  const uint32_t step = groups_at_once * blockDim.z;
  AwaitEarlierKernels();
  if (kOnePass) read_weights();
  for (uint32_t group = first_group, turn = 0; group < tiling.token_groups;
       group += groups_at_once, ++turn) {
    const uint32_t token_index = group * blockDim.z + threadIdx.z;
    const Token token = tiling.tokens.Locate(token_index);
    const bool has_token = token_index < tiling.tokens.count;
    const auto exists = [&](int h) { return has_token && h < item.heads; };

    Data x[kHeads];
    float u[kHeads][kCount];  // Without the scale.
    const auto load = [&](uint32_t pass) {
      if (!kOnePass) item = {lane.At(pass), part};
      start_loads(token_index);
      if (!kOnePass) read_weights();
      if (kOnePass) prefetch(token_index + step);
      const bool rotates = has_token && item.slot < tiling.window.rotated;
      coefficients.Finish(params.angles, token, item.slot, tiling.window.pairs, rotates);
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        x[h] = coming_x[h];
        gradient[h].Widen(u[h]);
      }
      if (part.rotates && rotates) lane.template Rotate<true>(u, coefficients);
    };

    // Last pass first, which leaves the first in registers.
    float sums[2 * kHeads] = {};
#pragma unroll 1
    for (uint32_t pass = lane.Passes() - 1;; --pass) {
      load(pass);
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        float weighted[kCount];
        for (int i = 0; i < kCount; ++i) weighted[i] = u[h][i] * weights[h][i];
        sums[2 * h] += Dot<kWidth>(x[h], x[h], item.elements);
        sums[2 * h + 1] += Dot<kWidth>(x[h], weighted, item.elements);
      }
      if (pass == 0) break;
      __syncthreads();
    }
    lane.Sum(sums, turn);

    // Stores x's gradient, and adds the weight's to `so_far`.
    const auto store = [&](int h, float (&so_far)[kCount]) {
      const float per_element = tiling.inverse_size[lane.which];
      const float inverse_rms = normalises ? rsqrtf(sums[2 * h] * per_element + params.eps) : 1;
      const float factor = part.scale * inverse_rms;
      const float along_x =
          normalises ? factor * sums[2 * h + 1] * per_element * inverse_rms * inverse_rms : 0;
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float scaled = factor * u[h][i];  // Scaling u * weight would keep that in registers.
        values[i] = scaled * weights[h][i] - along_x * x[h][i];
        so_far[i] += scaled * x[h][i];
      }
      const GroupedStrides& strides = part.x_gradient_strides;
      Data::Rounded(values).Write(HeadAt(item.result, strides, token, h), item.elements,
                                  strides.element);
    };
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (exists(h)) store(h, weight_gradient[h]);
    }
#pragma unroll 1
    for (uint32_t pass = 1; pass < lane.Passes(); ++pass) {
      __syncthreads();
      load(pass);
      if (!exists(0)) continue;
      // A block with several passes normalises one thing, so these sums are this thread's alone.
      using Sums = Slot<float, kWidth>;
      float* const sum = partials() + params.PartialsStart(lane.which) + lane.WeightStart(item, 0);
      float so_far[kCount] = {};
      if (part.weight) Sums::Read(sum, item.elements, 1).Widen(so_far);
      store(0, so_far);
      if (part.weight) Sums::Rounded(so_far).Write(sum, item.elements, 1);
    }
    if (!Coefficients::kReadsTables) __syncthreads();  // Before they are overwritten.
  }
  if (all_partials) StorePartials(weight_gradient, lane, lane.At(0), params, partials());
}

constexpr int kSumElements = 8;
constexpr int kSumLanes = 64;

// Which blocks left partial sums for each weight: of every `row_groups`, `groups` from the `first`.
struct Contributors {
  uint32_t row_groups;
  uint32_t first[kWeightedParts];
  Divider groups[kWeightedParts];
  uint32_t count[kWeightedParts];

  static Contributors Of(const NormPlan& plan, int blocks) {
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

// Returns false if the work needs more passes than this instance has.
template <typename Lane>
bool TryLaunch(const NormRotateParams& params, const Scratch& scratch, cudaStream_t stream) {
  const NormPlan plan = NormPlan::Of<Lane>(params);
  if (Lane::kOnePass && !plan.is_one_pass) return false;
  const auto kernel = BackwardKernel<Lane>;
  int blocks = plan.tiling.token_groups * plan.row_groups;
  size_t shared_bytes = plan.shared_bytes;
  float* partials = nullptr;
  if (params.HasWeights()) {
    const int threads = plan.block.x * plan.block.y * plan.block.z;
    shared_bytes = std::max(shared_bytes, threads * Lane::kCount * sizeof(float));
    const int wave = BlocksInOneWave(kernel, threads, shared_bytes);
    blocks = std::clamp(wave / plan.row_groups * plan.row_groups, plan.row_groups, blocks);
    const int64_t count = int64_t{blocks} * params.PartialsSize();
    partials = scratch(count);
    if (!Lane::kOnePass) {
      Check(cudaMemsetAsync(partials, 0, count * sizeof(float), stream), "write zeros");
    }
  }
  LaunchKernel(kernel, {dim3(blocks), plan.block, shared_bytes}, stream, params, plan.tiling,
               partials);
  if (!partials) return true;
  const int widest = std::max(params.PartialsOf(0), params.PartialsOf(1));
  const dim3 grid(CeilDiv(widest, kSumElements), kWeightedParts);
  LaunchKernel(SumPartialsKernel<typename Lane::T>, {grid, dim3(kSumElements, kSumLanes), 0},
               stream, params, partials, Contributors::Of(plan, blocks));
  return true;
}

template <typename T, typename Layout, typename Coefficients>
void Launch(const NormRotateParams& params, const Scratch& scratch, cudaStream_t stream) {
  using Rows = Lane<T, Layout, Coefficients, HeadsFor<T, Layout>(32), 512>;
  if (TryLaunch<Rows>(params, scratch, stream)) return;
  TryLaunch<MultipassLane<T, Layout, Coefficients>>(params, scratch, stream);
}

}  // namespace

void NormRotateBackward(const NormRotateParams& given, const Scratch& scratch,
                        cudaStream_t stream) {
  const NormRotateParams params = WithLargeGroups(given);
  WithNormKernel(params, [&](auto data, auto layout, auto coefficients) {
    Launch<typename decltype(data)::Type, decltype(layout), typename decltype(coefficients)::Type>(
        params, scratch, stream);
  });
}

}  // namespace fused_rope::cuda
