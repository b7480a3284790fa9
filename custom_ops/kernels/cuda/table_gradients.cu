// A thread keeps one slot of one row of the tables, and walks some of the heads that share it. The
// threads that split those heads meet in shared memory. If the rows are too few to fill the GPU,
// several blocks split the heads too, and a second kernel adds up what they found.
#include "custom_ops/kernels/table_gradients.h"

#include <stdexcept>

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/rotate.cuh"

namespace fused_rope::cuda {
namespace {

constexpr int kMaxBlockSlots = 64;  // So that the widest head fits in the grid.
constexpr int kHeadsPerThread = 8;  // At least, where there are that many: they repay the sums.
constexpr int kEnoughBlocks = 1024;

// Blocks are [slots, lanes, rows]. The grid is [groups of rows, groups of slots, splits].
struct Tiling {
  SlotMap slots;
  uint32_t rows;
  Divider rows_per_batch;
  uint32_t sharers;  // Heads, of all operands and all tokens with the same row.
  Divider heads_per_token;
  Divider sharers_per_batch;  // Tokens.
  void* partials;             // PairSums [splits, rows, pairs], or null with one split.

  __device__ Token Row(uint32_t index) const {
    return {rows_per_batch.Quotient(index), rows_per_batch.Remainder(index)};
  }
};

template <typename Entry, typename Real>
__device__ void StorePair(const TableGradientParams& params, Token row, uint32_t pair,
                          const PairSums<Real>& sums) {
  params.Store<Entry>(row, pair, sums, [](Entry* to, Real sum) { *to = static_cast<Entry>(sum); });
}

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads)
    GradientsKernel(const __grid_constant__ TableGradientParams params,
                    const __grid_constant__ Tiling tiling) {
  using Data = Slot<T, Layout::kWidth>;
  using Sums = PairSums<RealFor<T>>;
  const RotateParams& rotation = params.rotation;
  const uint32_t slot = blockIdx.y * blockDim.x + threadIdx.x, pairs = tiling.slots.pairs;
  const uint32_t row_index = blockIdx.x * blockDim.z + threadIdx.z;
  const Token row = tiling.Row(row_index);
  const bool in_range = row_index < tiling.rows && slot < tiling.slots.count;
  const bool rotates = in_range && slot < tiling.slots.rotated;
  const bool reorders = kMayReorder<Layout, Coefficients> && rotation.from_adjacent;
  const uint2 in_out = tiling.slots.Elements<Layout>(slot);
  const uint2 in_x = reorders ? tiling.slots.AdjacentElements<Layout>(slot) : in_out;

  AwaitEarlierKernels();
  Coefficients coefficients;
  if (rotates) coefficients.Fetch(rotation.angles, row, slot, pairs);
  coefficients.Finish(rotation.angles, rotates);

  Sums sums[Layout::kWidth] = {};
  const uint32_t lanes = gridDim.z * blockDim.y;
  for (uint32_t i = blockIdx.z * blockDim.y + threadIdx.y; in_range && i < tiling.sharers;
       i += lanes) {
    const uint32_t sharer = tiling.heads_per_token.Quotient(i);
    const Token token{row.batch + tiling.sharers_per_batch.Quotient(sharer),
                      row.seq + tiling.sharers_per_batch.Remainder(sharer)};
    uint32_t head = tiling.heads_per_token.Remainder(i);
    const int which = head >= static_cast<uint32_t>(rotation.operands[0].heads);
    head -= which * rotation.operands[0].heads;

    const Operand& operand = rotation.operands[which];
    const Strides& x_strides = params.x_strides[which];
    const T* in = static_cast<const T*>(operand.in) + operand.in_strides.Offset(token, head);
    Data gradient[1] = {Data::Read(in, in_out, operand.in_strides.element)};
    if (rotates) {
      const T* from = static_cast<const T*>(params.x[which]) + x_strides.Offset(token, head);
      Data x = Data::Read(from, in_x, x_strides.element);
      if (reorders) Reorder<Layout, false>(x);
#pragma unroll
      for (int pair = 0; pair < Layout::kWidth; ++pair) {
        const int a = Layout::A(pair), b = Layout::B(pair);
        sums[pair].Add(x[a], x[b], gradient[0][a], gradient[0][b]);
      }
      RotateSlots<Layout, true>(gradient, coefficients, reorders);
    }
    T* out = static_cast<T*>(operand.out) + operand.out_strides.Offset(token, head);
    gradient[0].Write(out, in_x, operand.out_strides.element);
  }

  __shared__ Sums shared[Layout::kWidth][kBlockThreads];
  const uint32_t first_lane = threadIdx.z * blockDim.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < Layout::kWidth; ++i)
    shared[i][first_lane + threadIdx.y * blockDim.x] = sums[i];
  __syncthreads();
  for (uint32_t i = threadIdx.y; rotates && i < Layout::kWidth; i += blockDim.y) {
    Sums total = {};
    for (uint32_t y = 0; y < blockDim.y; ++y) total.Add(shared[i][first_lane + y * blockDim.x]);
    const uint32_t pair = Layout::Pair(slot, i, pairs);
    if (tiling.partials == nullptr) {
      StorePair<typename Coefficients::Entry>(params, row, pair, total);
    } else {
      const int64_t at = (int64_t{blockIdx.z} * tiling.rows + row_index) * pairs + pair;
      static_cast<Sums*>(tiling.partials)[at] = total;
    }
  }
}

template <typename Entry>
__global__ void __launch_bounds__(kBlockThreads)
    SumSplitsKernel(const __grid_constant__ TableGradientParams params,
                    const __grid_constant__ Tiling tiling, const uint32_t splits) {
  using Sums = PairSums<RealFor<Entry>>;
  const uint32_t pairs = tiling.slots.pairs, count = tiling.rows * pairs;
  const uint32_t index = blockIdx.x * kBlockThreads + threadIdx.x;
  AwaitEarlierKernels();
  if (index >= count) return;
  Sums total = {};
  for (int64_t split = 0; split < splits; ++split) {
    total.Add(static_cast<const Sums*>(tiling.partials)[split * count + index]);
  }
  StorePair<Entry>(params, tiling.Row(index / pairs), index % pairs, total);
}

struct Plan {
  Tiling tiling;
  dim3 grid;
  dim3 block;
};

Plan MakePlan(const TableGradientParams& params, int width) {
  const RotateParams& rotation = params.rotation;
  const Token rows = params.Rows(), tokens = params.Sharers();
  const int heads = rotation.operands[0].heads + rotation.operands[1].heads;
  const int64_t sharers = int64_t{tokens.batch} * tokens.seq * heads;
  if (sharers > INT32_MAX) throw std::length_error("too many heads share a row of the tables");
  const Tiling tiling{SlotMap::Of(rotation.rotary_start, rotation.rotary_dim,
                                  rotation.head_dim - rotation.rotary_dim, width),
                      rows.batch * rows.seq,
                      Divider(rows.seq),
                      static_cast<uint32_t>(sharers),
                      Divider(heads),
                      Divider(tokens.seq),
                      nullptr};

  const int slot_groups = CeilDiv<int>(tiling.slots.count, kMaxBlockSlots);
  const int x = CeilDiv<int>(tiling.slots.count, slot_groups);
  const int lanes = std::max<int64_t>(sharers / kHeadsPerThread, 1);
  int y = 1;  // A power of two, which leaves no threads over for the rows.
  while (2 * y <= std::min(lanes, kBlockThreads / x)) y *= 2;
  const int z = std::min(kBlockThreads / (x * y), kMaxBlockTokens);
  const int64_t row_groups = CeilDiv<int64_t>(tiling.rows, z);
  const int splits = std::clamp<int64_t>(kEnoughBlocks / (row_groups * slot_groups), 1, lanes / y);
  return {tiling, dim3(row_groups, slot_groups, splits), dim3(x, y, z)};
}

template <typename T>
void Launch(const TableGradientParams& params, const Scratch& scratch, cudaStream_t stream) {
  const auto fits = [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    bool aligned = OperandsAreAligned<T, kWidth>(params.rotation);
    for (int i = 0; i < kMaxOperands; ++i) {
      aligned &= !params.x[i] || IsAligned<T, kWidth>(params.x[i], params.x_strides[i]);
    }
    return aligned;
  };
  WithWidestSlots<T, 8>(params.rotation, fits, [&](auto layout, auto coefficients) {
    using Layout = decltype(layout);
    using Coefficients = typename decltype(coefficients)::Type;
    if constexpr (Coefficients::kReadsTables) {
      auto [tiling, grid, block] = MakePlan(params, Layout::kWidth);
      const int64_t pairs = int64_t{tiling.rows} * tiling.slots.pairs;
      constexpr int kFloats = sizeof(PairSums<RealFor<T>>) / sizeof(float);
      if (grid.z > 1) tiling.partials = scratch(grid.z * pairs * kFloats);
      LaunchKernel(GradientsKernel<T, Layout, Coefficients>, {grid, block, 0}, stream, params,
                   tiling);
      if (grid.z == 1) return;
      LaunchKernel(SumSplitsKernel<typename Coefficients::Entry>,
                   {dim3(CeilDiv<int64_t>(pairs, kBlockThreads)), kBlockThreads, 0}, stream, params,
                   tiling, grid.z);
    }
  });
}

}  // namespace

void TableGradients(const TableGradientParams& params, const Scratch& scratch,
                    cudaStream_t stream) {
  DispatchDType<__half, __nv_bfloat16>(params.rotation.dtype, [&](auto tag) {
    Launch<typename decltype(tag)::Type>(params, scratch, stream);
  });
}

}  // namespace fused_rope::cuda
