// For each token t, head h of each part, and pair (a, b) of the window, with x and y as
// [tokens, heads, head_dim]:
//
//   y[t, h, a] = x[t, h, a] * cos[t, a] - x[t, h, b] * sin[t, a]
//   y[t, h, b] = x[t, h, b] * cos[t, b] + x[t, h, a] * sin[t, b]
//
// A thread rotates one slot of a row of heads, once, with no loop. At memory speed it has time for
// only a few hundred instructions, so the planner settles all that it can.
#include "custom_ops/kernels/cuda/rotate.cuh"

#include "custom_ops/kernels/cuda/rotate_staged.h"
#include "custom_ops/kernels/plan/rotate.h"

namespace fused_rope::cuda {
namespace {

using namespace tuning::rotate;

// One slot of each of a row's heads.
template <typename T, typename Layout>
class RowData {
 public:
  static constexpr int kWidth = Layout::kWidth, kHeads = HeadsPerRow(sizeof(Slot<T, kWidth>));

  __device__ explicit RowData(int heads) : heads_(heads) {}

  // `strides` has the distance between the row's heads.
  __device__ void Load(const T* row, Starts at, const Strides& strides) {
    ForEachHead(row, at, strides, [](auto& slot, const T* first, const T* second) {
      slot = {cuda::Load<kWidth>(first), cuda::Load<kWidth>(second)};
    });
  }

  template <bool kTransposed, typename Coefficients>
  __device__ void Rotate(const Coefficients& coefficients, bool reorders) {
    int left = heads_;
#pragma unroll
    for (auto& step : slots_) {
      RotateSlots<Layout, kTransposed>(step, coefficients, reorders);
      if ((left -= kHeadsPerStep) <= 0) break;
    }
  }

  __device__ void Store(T* row, Starts at, const Strides& strides) {
    ForEachHead(row, at, strides, [](const auto& slot, T* first, T* second) {
      cuda::Store(first, slot.first);
      cuda::Store(second, slot.second);
    });
  }

 private:
  // Stepping both vectors' addresses is the cheapest way to them.
  template <typename Element, typename Body>
  __device__ void ForEachHead(Element* row, Starts at, const Strides& strides, const Body& body) {
    const int64_t step = kWidth == 1 ? strides.element : 1;
    Element *first = row + at.first * step, *second = row + at.second * step;
#pragma unroll
    for (int h = 0; h < kHeads; ++h, first += strides.head, second += strides.head) {
      if (h > 0 && h % kHeadsPerStep == 0 && h >= heads_) break;
      first = Settled(first);
      second = Settled(second);
      if (h < heads_) body(slots_[h / kHeadsPerStep][h % kHeadsPerStep], first, second);
    }
  }

  const int heads_;
  Slot<T, kWidth> slots_[kHeads / kHeadsPerStep][kHeadsPerStep];
};

__device__ Strides StridesOfRow(const View& view, const Rows& rows) {
  const Strides& x = view.strides;
  return {x.batch, x.seq, x.head * rows.count, x.element};
}

// Asks L2 for the same row of a later token, and for its tables.
template <typename T, typename Layout, typename Coefficients>
__device__ void PrefetchLater(const Work& work, const RotateTiling& tiling,
                              const RotateTiling::Share& own, int64_t head_stride, bool rotates) {
  Token later;
  if (!tiling.Locate(blockIdx.z, own.in_turn + tiling.tokens_ahead, later)) return;
  // Slots ask in the order of memory, as half a head may end within a sector.
  const SlotMap& slots = tiling.slots;
  const uint32_t element = min(own.slot * 2 * Layout::kWidth, 2 * slots.pairs + slots.outside - 1) +
                           (slots.outside ? 0 : slots.start);
  const View& x = work.parts[own.part].x;
  const T* head = static_cast<const T*>(x.data) + x.strides.Offset(later, own.first_head) + element;
#pragma unroll
  for (int h = 0; h < RowData<T, Layout>::kHeads; ++h, head += head_stride) {
    if (h < own.heads) Prefetch(head);
  }
  if (rotates && threadIdx.y == 0) Coefficients::Prefetch(work.angles, later, own.slot);
}

template <typename T, typename Coefficients>
constexpr int kMinBlocks =
    sizeof(Coefficients) <= 4 * kVectorBytes && sizeof(T) < 8 ? kBlocks : kBlocksWithWideTables;

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads, (kMinBlocks<T, Coefficients>))
    RotateKernel(const __grid_constant__ RotateTiling tiling, const __grid_constant__ Work work) {
  constexpr bool kIsWidest = Layout::kWidth * sizeof(T) == kVectorBytes;
  // The data's loads have further to go, but narrow ones are so many that tables should not wait.
  constexpr bool kFetchesFirst = Coefficients::kReadsTables && !kIsWidest;

  // Locate, while the kernel before this one ends. A first use of an argument misses the constant
  // cache, which a call on a few tokens would feel.
  const RotateTiling::Share own = tiling.ShareOf({{blockIdx.x, blockIdx.y, blockIdx.z},
                                                  {threadIdx.x, threadIdx.y, threadIdx.z},
                                                  {blockDim.x, blockDim.y, blockDim.z}});
  const Part& part = work.parts[own.part];
  const Rows& rows = tiling.rows[own.part];
  const Strides x_strides = StridesOfRow(part.x, rows);
  const T* const x = Settled(static_cast<const T*>(part.x.data) +
                             part.x.strides.Offset(own.token, own.first_head));
  T* const y =
      Settled(static_cast<T*>(part.y.data) + part.y.strides.Offset(own.token, own.first_head));
  const SlotMap& slots = tiling.slots;
  const bool rotates = own.in_range && own.slot < slots.rotated;
  const bool reorders = kMayReorder<Layout, Coefficients> && work.from_adjacent;
  const auto elements_where = [&](bool is_adjacent) {
    return is_adjacent ? slots.AdjacentElements<Layout>(own.slot)
                       : slots.Elements<Layout>(own.slot);
  };
  const Starts in_x = elements_where(reorders && !work.transposed);

  // Load.
  Coefficients coefficients;
  RowData<T, Layout> data(own.heads);
  AwaitEarlierKernels();
  if (kFetchesFirst && rotates) coefficients.Fetch(work.angles, own.token, own.slot, slots.pairs);
  data.Load(x, in_x, x_strides);
  if (kIsWidest && tiling.tokens_ahead > 0) {
    PrefetchLater<T, Layout, Coefficients>(work, tiling, own, x_strides.head, rotates);
  }
  if (!kFetchesFirst && rotates) coefficients.Fetch(work.angles, own.token, own.slot, slots.pairs);

  // Rotate. Once the data arrives, each instruction delays the stores.
  const Starts in_y = reorders ? elements_where(work.transposed) : in_x;
  coefficients.Finish(work.angles, rotates);
  if (rotates) {
    work.transposed ? data.template Rotate<true>(coefficients, reorders)
                    : data.template Rotate<false>(coefficients, reorders);
  }

  // Store. Narrow stores reach memory in a better order if the whole block makes them together.
  if (!kIsWidest) __syncthreads();
  data.Store(y, in_y, StridesOfRow(part.y, rows));
}

}  // namespace

void Rotate(const Work& work, cudaStream_t stream) {
  const RotatePlan plan = PlanRotate(work, CurrentCard());
  if (Printed(plan).launch.instance.kernel == Kernel::kRotateStaged)
    return RotateStaged(plan, stream);
  const auto kernel = KernelFor<Kernel::kRotate>(plan.launch, [](auto listed) {
    using Listed = decltype(listed);
    return RotateKernel<typename Listed::T, typename Listed::Layout, CoefficientsOf<Listed>>;
  });
  LaunchKernel(kernel, plan.launch, stream, plan.tiling, plan.work);
}

}  // namespace fused_rope::cuda
