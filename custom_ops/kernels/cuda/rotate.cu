// A thread rotates one slot of a row, which is a few heads of one operand. It does so
// once, with no loop. At memory speed a thread has time for only a few hundred instructions, so
// the host settles all that it can.
#include "custom_ops/kernels/rotate.h"

#include <algorithm>
#include <stdexcept>

#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/rotate.cuh"
#include "custom_ops/kernels/cuda/rotate_staged.h"

namespace fused_rope::cuda {
namespace {

// A row's heads share coefficients and an address computation. With narrow vectors there are more,
// so that this work is spread over as many bytes.
template <typename Data>
constexpr int kHeadsPerRow = std::min<int>(4 * kMaxAccessBytes / sizeof(Data), 8);

// A prefetch pays only where half a window is several whole vectors, and more of them if it ends
// within a sector. Elsewhere it costs up to a quarter.
bool IsWorthPrefetching(uint32_t slots) { return slots >= (slots % 2 ? 11 : 4); }

constexpr int kMaxGridYZ = 65535;
// Where each head is a stream through memory: more at once slow it, and fewer repeat the angles.
constexpr int kStreamedHeads = 8;
constexpr int64_t kStretchBytes = 8 << 20;  // Read and written, they leave tables in any large L2.

// An operand's heads are dealt out to its rows in turn, so neighbouring rows touch neighbouring
// memory.
struct alignas(16) Rows {
  uint32_t first;  // Counted through the operands.
  uint32_t count;
  uint32_t heads;   // Of the shortest.
  uint32_t longer;  // The first so many have one more.

  __device__ int HeadsOf(uint32_t row) const { return row < count ? heads + (row < longer) : 0; }
  __device__ Strides StridesOfRow(Strides x) const {
    return {x.batch, x.seq, x.head * count, x.element};
  }
};

// Blocks are [slots, rows, tokens]. The grid's x has the groups of tokens, and within them those of
// slots. Groups of rows go where memory has the heads: in x, within each group of tokens, or else
// in y. z has stretches of the sequence, short enough that all who share tables find them in L2.
struct Tiling {
  TokenOrder tokens;  // Of one stretch.
  SlotMap slots;
  Rows rows[kMaxOperands];
  Divider slot_groups;
  Divider row_groups;
  uint32_t rows_per_y;
  uint32_t tokens_per_z;
  uint32_t tokens_ahead;  // Of the prefetch, if there is one.

  // The block's stretch has such a token only if this returns true.
  __device__ bool Locate(uint32_t index, const RotateParams& params, Token& token) const {
    token = tokens.Locate(index);
    token.seq += blockIdx.z * tokens_per_z;
    return index < tokens.count && token.seq < static_cast<uint32_t>(params.seq);
  }
};

template <typename Layout, typename Row, typename Coefficients>
__device__ void RotateRow(Row& row, int heads, const Coefficients& coefficients, bool transposed,
                          bool reorders) {
  const auto rotate = [&](auto is_transposed) {
#pragma unroll
    for (auto& step : row) {
      RotateSlots<Layout, decltype(is_transposed)::value>(step, coefficients, reorders);
      if ((heads -= kHeadsPerStep) <= 0) break;
    }
  };
  transposed ? rotate(std::true_type{}) : rotate(std::false_type{});
}

// Eight blocks leave 64 registers a thread, which is enough unless the tables are wider than the
// data or the arithmetic is float64.
template <typename T, typename Coefficients>
constexpr int kMinBlocks = sizeof(Coefficients) <= 4 * kMaxAccessBytes && sizeof(T) < 8 ? 8 : 6;

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads, (kMinBlocks<T, Coefficients>))
    RotateKernel(const __grid_constant__ RotateParams params,
                 const __grid_constant__ Tiling tiling) {
  using Data = Slot<T, Layout::kWidth>;
  constexpr int kWidth = Layout::kWidth, kHeads = kHeadsPerRow<Data>;
  const uint32_t slot = tiling.slot_groups.Remainder(blockIdx.x) * blockDim.x + threadIdx.x;
  const uint32_t block = tiling.slot_groups.Quotient(blockIdx.x);
  const uint32_t row = tiling.row_groups.Remainder(block) * blockDim.y + threadIdx.y +
                       blockIdx.y * tiling.rows_per_y;
  const uint32_t token_index = tiling.row_groups.Quotient(block) * blockDim.z + threadIdx.z;
  Token token;
  const bool in_range = tiling.Locate(token_index, params, token) && slot < tiling.slots.count;
  const bool rotates = in_range && slot < tiling.slots.rotated;

  const int which = (row >= tiling.rows[1].first) + (row >= tiling.rows[2].first);
  const Operand& operand = params.operands[which];
  const Rows& rows = tiling.rows[which];
  const uint32_t first_head = row - rows.first;
  const int heads = in_range ? rows.HeadsOf(first_head) : 0;
  const Strides in_strides = rows.StridesOfRow(operand.in_strides);
  const bool reorders = kMayReorder<Layout, Coefficients> && params.from_adjacent;
  const auto elements_where = [&](bool is_adjacent) {
    return is_adjacent ? tiling.slots.AdjacentElements<Layout>(slot)
                       : tiling.slots.Elements<Layout>(slot);
  };
  const uint2 sources = elements_where(reorders && !params.transposed);
  const uint32_t pairs = tiling.slots.pairs;

  // The data's loads have further to go, but narrow ones are so many that tables should not wait.
  constexpr bool kFetchesFirst = Coefficients::kReadsTables && !kIsWidest<Data>;
  Coefficients coefficients;
  AwaitEarlierKernels();
  if (kFetchesFirst && rotates) coefficients.Fetch(params.angles, token, slot, pairs);
  Data data[kHeads / kHeadsPerStep][kHeadsPerStep];
  const auto head = [&](int h) -> Data& { return data[h / kHeadsPerStep][h % kHeadsPerStep]; };
  const auto row_of = [&](Token where) {
    return static_cast<const T*>(operand.in) + operand.in_strides.Offset(where, first_head);
  };
  ForEachHead<kHeads, kWidth>(row_of(token), sources, in_strides, heads,
                              [&](int h, const T* first, const T* second) {
                                head(h) = {Load<kWidth>(first), Load<kWidth>(second)};
                              });

  if (kIsWidest<Data> && tiling.tokens_ahead > 0) {
    Token later;
    if (tiling.Locate(token_index + tiling.tokens_ahead, params, later)) {
      const T* head = row_of(later) + tiling.slots.Prefetched<Layout>(slot);
#pragma unroll
      for (int h = 0; h < kHeads; ++h, head += in_strides.head) {
        if (h < heads) Prefetch(head);
      }
      if (rotates && threadIdx.y == 0) Coefficients::Prefetch(params.angles, later, slot);
    }
  }

  if (!kFetchesFirst && rotates) coefficients.Fetch(params.angles, token, slot, pairs);
  // While the loads are in flight. Once they arrive, each instruction delays the stores.
  const uint2 targets = reorders ? elements_where(params.transposed) : sources;
  T* out = Settled(static_cast<T*>(operand.out) + operand.out_strides.Offset(token, first_head));
  coefficients.Finish(params.angles, rotates);
  if (rotates) RotateRow<Layout>(data, heads, coefficients, params.transposed, reorders);

  // Narrow stores reach memory in a better order if the whole block makes them together.
  if (!kIsWidest<Data>) __syncthreads();
  ForEachHead<kHeads, kWidth>(out, targets, rows.StridesOfRow(operand.out_strides), heads,
                              [&](int h, T* first, T* second) {
                                Store(first, head(h).first);
                                Store(second, head(h).second);
                              });
}

struct Plan {
  Tiling tiling;
  dim3 grid;
  dim3 block;
};

// `passes` groups of rows go through the tokens, one after another.
int CountStretches(const RotateParams& params, int passes, int element_bytes) {
  const bool passes_share_tables = passes > 1 && params.angles.ReadsTables();
  if (!passes_share_tables && !BatchesShareTables(params)) return 1;
  const int64_t tokens = CeilDiv(kStretchBytes * passes, params.TokenBytes(element_bytes));
  return std::min<int64_t>(CeilDiv(params.seq, tokens), kMaxGridYZ);
}

Plan MakePlan(const RotateParams& params, int width, int row_heads, int element_bytes) {
  Tiling tiling;
  int rows = 0;
  for (int i = 0; i < kMaxOperands; ++i) {
    const uint32_t heads = params.operands[i].heads, count = CeilDiv<uint32_t>(heads, row_heads);
    const uint32_t first = rows;
    tiling.rows[i] = count > 0 ? Rows{first, count, heads / count, heads % count} : Rows{first};
    rows += count;
  }
  const int copied = params.in_place ? 0 : params.head_dim - params.rotary_dim;
  tiling.slots = SlotMap::Of(params.rotary_start, params.rotary_dim, copied, width);

  // Groups of equal size, so that no block is mostly idle.
  const int slot_groups = CeilDiv<int>(tiling.slots.count, kBlockThreads);
  const int x = CeilDiv<int>(tiling.slots.count, slot_groups);
  const bool heads_are_outermost = params.HeadsAreOutermost() && rows <= kMaxGridYZ;
  const int y =
      CeilDiv(rows, std::max(CeilDiv(rows, kBlockThreads / x),
                             heads_are_outermost ? rows / CeilDiv(kStreamedHeads, row_heads) : 1));
  const int row_groups = CeilDiv(rows, y);
  const int z = std::min(kBlockThreads / (x * y), kMaxBlockTokens);

  const int inner_groups = heads_are_outermost ? 1 : row_groups;
  const int passes = row_groups / inner_groups;
  const int stretches = CountStretches(params, passes, element_bytes);
  const int64_t stretch = CeilDiv<int64_t>(params.seq, stretches);
  tiling.tokens = TokenOrder::Of(params, stretch);
  tiling.slot_groups = Divider(slot_groups);
  tiling.row_groups = Divider(inner_groups);
  tiling.rows_per_y = y;
  tiling.tokens_per_z = stretch;
  const bool prefetches = IsWorthPrefetching(tiling.slots.rotated);
  tiling.tokens_ahead = prefetches ? kThreadsAhead / (x * y * inner_groups * slot_groups) : 0;
  const int64_t blocks = CeilDiv<int64_t>(tiling.tokens.count, z) * inner_groups * slot_groups;
  if (blocks > INT32_MAX) throw std::length_error("the tensors are too large for one launch");
  return {tiling, dim3(blocks, passes, stretches), dim3(x, y, z)};
}

// A lone head has no others to share its angles with. If batches have the same, they are its
// others.
RotateParams WithBatchesAsHeads(RotateParams params) {
  const bool is_lone = std::all_of(std::begin(params.operands), std::end(params.operands),
                                   [](const Operand& x) { return x.heads <= 1; });
  if (!is_lone || params.angles.VaryByBatch() || params.batch > kMaxHeadExtent) return params;
  for (Operand& x : params.operands) {
    x.heads *= params.batch;
    for (Strides* strides : {&x.in_strides, &x.out_strides}) strides->head = strides->batch;
  }
  params.batch = 1;
  return params;
}

// Failing that, k is a second head of q, if they are laid out alike.
template <typename T>
RotateParams WithKAsHeadOfQ(RotateParams params) {
  Operand &q = params.operands[0], &k = params.operands[1];
  const auto are_alike = [](const Strides& a, const Strides& b) {
    return a.batch == b.batch && a.seq == b.seq && a.element == b.element;
  };
  if (q.heads != 1 || k.heads != 1 || !are_alike(q.in_strides, k.in_strides) ||
      !are_alike(q.out_strides, k.out_strides)) {
    return params;
  }
  const auto distance = [](const void* from, const void* to) {
    return (reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from)) / int{sizeof(T)};
  };
  q.in_strides.head = distance(q.in, k.in);
  q.out_strides.head = distance(q.out, k.out);
  q.heads = 2;
  k.heads = 0;
  return params;
}

// Vectors of two elements keep up only where rows are full and a block has several of them.
bool IsFasterStaged(const RotateParams& params, int width) {
  constexpr int kManyHeads = 12, kNarrowHead = 128;
  return width == 1 ||
         (width == 2 && (params.Heads() < kManyHeads || params.head_dim > kNarrowHead));
}

template <typename T>
void Launch(const RotateParams& given, cudaStream_t stream) {
  const RotateParams params = WithKAsHeadOfQ<T>(WithBatchesAsHeads(given));
  WithOperandSlots<T, 4>(params, [&](auto layout, auto coefficients) {
    using Layout = decltype(layout);
    using Coefficients = typename decltype(coefficients)::Type;
    if (IsFasterStaged(params, Layout::kWidth) && TryRotateStaged(params, stream)) return;
    const auto [tiling, grid, block] =
        MakePlan(params, Layout::kWidth, kHeadsPerRow<Slot<T, Layout::kWidth>>, sizeof(T));
    const size_t shared_bytes = block.x * block.z * Coefficients::kSharedBytesPerSlot;
    LaunchKernel(RotateKernel<T, Layout, Coefficients>, {grid, block, shared_bytes}, stream, params,
                 tiling);
  });
}

}  // namespace

void Rotate(const RotateParams& params, cudaStream_t stream) {
  DispatchDType<__half, __nv_bfloat16>(
      params.dtype, [&](auto tag) { Launch<typename decltype(tag)::Type>(params, stream); });
}

}  // namespace fused_rope::cuda
