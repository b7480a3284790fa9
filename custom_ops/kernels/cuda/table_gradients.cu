// With x and g, the gradient of y, as [tokens, heads, head_dim], and sums over all the heads and
// tokens that read row r of the tables:
//
//   x's gradient = g * cos - turn(g * sin)
//   cos's gradient[r, :] = the sum of g * x,    sin's gradient[r, :] = the sum of g * turn(x)
//
// A thread keeps one slot of one row of the tables, and walks some of the heads that share it.
#include "custom_ops/kernels/table_gradients.h"

#include "custom_ops/kernels/cuda/rotate.cuh"
#include "custom_ops/kernels/cuda/sum_rows.h"
#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::cuda {
namespace {

using tuning::rotate::kBlockThreads;

// Where blocks split the sharers, each leaves its sums in `rows`: [cos and sin, splits, size].
struct Splits {
  void* rows;
  int64_t size;
};

template <typename Entry, typename Real>
__device__ void StorePair(const Work& work, const Splits& splits, Token row, uint32_t pair,
                          const PairSums<Real>& sums) {
  ForEachTableEntry(work, row, pair, sums, [&](int64_t at, Real cos, Real sin) {
    if (splits.rows) {
      Real* const own = static_cast<Real*>(splits.rows) + blockIdx.z * splits.size;
      own[at] = cos;
      own[gridDim.z * splits.size + at] = sin;
    } else {
      static_cast<Entry*>(work.cos_gradient.data)[at] = static_cast<Entry>(cos);
      static_cast<Entry*>(work.sin_gradient.data)[at] = static_cast<Entry>(sin);
    }
  });
}

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads)
    TableGradientsKernel(const __grid_constant__ Work work,
                         const __grid_constant__ TableGradientTiling tiling, const Splits splits) {
  using Data = Slot<T, Layout::kWidth>;
  using Sums = PairSums<RealFor<T>>;

  // Locate.
  const uint32_t slot = blockIdx.y * blockDim.x + threadIdx.x, pairs = tiling.slots.pairs;
  const uint32_t row_index = blockIdx.x * blockDim.z + threadIdx.z;
  const Token row{tiling.rows_per_batch.Quotient(row_index),
                  tiling.rows_per_batch.Remainder(row_index)};
  const bool in_range = row_index < tiling.rows && slot < tiling.slots.count;
  const bool rotates = in_range && slot < tiling.slots.rotated;
  const bool reorders = kMayReorder<Layout, Coefficients> && work.from_adjacent;
  const Starts in_y = tiling.slots.Elements<Layout>(slot);
  const Starts in_x = reorders ? tiling.slots.AdjacentElements<Layout>(slot) : in_y;

  AwaitEarlierKernels();
  Coefficients coefficients;
  if (rotates) coefficients.Fetch(work.angles, row, slot, pairs);
  coefficients.Finish(work.angles, rotates);

  // Walk the sharers: write the gradient of each, and add up its terms.
  Sums sums[Layout::kWidth] = {};
  const uint32_t splitters = gridDim.z * blockDim.y;
  for (uint32_t i = blockIdx.z * blockDim.y + threadIdx.y; in_range && i < tiling.sharers;
       i += splitters) {
    const uint32_t sharer = tiling.heads_per_token.Quotient(i);
    const Token token{row.batch + tiling.sharing_tokens_per_batch.Quotient(sharer),
                      row.seq + tiling.sharing_tokens_per_batch.Remainder(sharer)};
    uint32_t head = tiling.heads_per_token.Remainder(i);
    const int which = head >= static_cast<uint32_t>(work.parts[0].heads);
    head -= which * work.parts[0].heads;

    const Part& part = work.parts[which];
    const auto head_in = [&](const View& view) {
      return static_cast<T*>(view.data) + view.strides.Offset(token, head);
    };
    Data gradient[1] = {Data::Read(head_in(part.y), in_y, part.y.strides.element)};
    if (rotates) {
      Data x = Data::Read(head_in(part.x), in_x, part.x.strides.element);
      if (reorders) Reorder<Layout, false>(x);
#pragma unroll
      for (int pair = 0; pair < Layout::kWidth; ++pair) {
        const int a = Layout::A(pair), b = Layout::B(pair);
        sums[pair].Add(x[a], x[b], gradient[0][a], gradient[0][b]);
      }
      RotateSlots<Layout, true>(gradient, coefficients, reorders);
    }
    gradient[0].Write(head_in(part.x_gradient), in_x, part.x_gradient.strides.element);
  }

  // The threads that split the sharers meet in shared memory, and each stores some pairs.
  __shared__ Sums shared[Layout::kWidth][kBlockThreads];
  const uint32_t first = threadIdx.z * blockDim.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < Layout::kWidth; ++i) shared[i][first + threadIdx.y * blockDim.x] = sums[i];
  __syncthreads();
  for (uint32_t i = threadIdx.y; rotates && i < Layout::kWidth; i += blockDim.y) {
    Sums total = {};
    for (uint32_t y = 0; y < blockDim.y; ++y) total.Add(shared[i][first + y * blockDim.x]);
    StorePair<typename Coefficients::Entry>(work, splits, row, Layout::Pair(slot, i, pairs), total);
  }
}

}  // namespace

void TableGradients(const Work& work, const Scratch& scratch, cudaStream_t stream) {
  const TableGradientPlan plan = PlanTableGradients(work);
  const auto kernel = KernelFor<Kernel::kTableGradients>(Printed(plan).launch, [](auto listed) {
    using Listed = decltype(listed);
    return TableGradientsKernel<typename Listed::T, typename Listed::Layout,
                                CoefficientsOf<Listed>>;
  });
  const Splits splits{RowsFor(plan.sum, scratch), plan.sum.sums[0].size};
  LaunchKernel(kernel, plan.launch, stream, work, plan.tiling, splits);
  SumRows(plan.sum, splits.rows, stream);
}

}  // namespace fused_rope::cuda
