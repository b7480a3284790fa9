// A thread rotates one slot of a row, which is two consecutive heads of one operand. It does so
// once, with no loop. At memory speed a thread has time for only a few hundred instructions, so
// the host settles all that it can.
#include "custom_ops/kernels/rotate.h"

#include <algorithm>
#include <stdexcept>

#include "custom_ops/kernels/cuda/coefficients.cuh"
#include "custom_ops/kernels/cuda/divider.cuh"
#include "custom_ops/kernels/cuda/launch.cuh"
#include "custom_ops/kernels/cuda/slot.cuh"

namespace fused_rope::cuda {
namespace {

constexpr int kHeadsPerRow = 2;     // They share coefficients and an address computation.
constexpr int kBlockThreads = 128;  // Larger blocks hold an SM's registers while they drain.
constexpr int kMaxBlockSlots = 64;
constexpr int kMaxBlockTokens = 64;  // CUDA's limit on blockDim.z.
constexpr int kMaxGridZ = 65535;
constexpr int kMaxStreamedRows = 8;  // Where each head is a stream through memory of its own.

// Blocks are [slots, rows, tokens]. The grid's y has the groups of slots and its x those of tokens.
// Groups of rows go where memory has the heads: in x, within each group of tokens, or else in z.
struct Tiling {
  uint32_t tokens;
  Divider inner_tokens;
  bool seq_is_outermost;
  uint32_t first_row[kMaxOperands];
  Divider row_groups;
  uint32_t rotated_slots;  // The slots after these copy what lies outside the window.
  uint32_t slots;

  __device__ Token Locate(uint32_t index) const {
    const uint32_t outer = inner_tokens.Quotient(index), inner = inner_tokens.Remainder(index);
    return seq_is_outermost ? Token{inner, outer} : Token{outer, inner};
  }
};

// Where in the head the slot's two vectors start.
template <typename Layout>
__device__ uint2 ElementsOf(const RotateParams& params, const Tiling& tiling, uint32_t slot) {
  const uint32_t start = params.rotary_start, width = params.rotary_dim;
  if (slot < tiling.rotated_slots) {
    const uint2 columns = Layout::Columns(slot, width / 2);
    return {start + columns.x, start + columns.y};
  }
  // With an odd number of vectors to copy, the last one is copied twice.
  const uint32_t first = (slot - tiling.rotated_slots) * Layout::kWidth;
  const uint32_t second = min(first + (tiling.slots - tiling.rotated_slots) * Layout::kWidth,
                              params.head_dim - width - Layout::kWidth);
  return {first < start ? first : first + width, second < start ? second : second + width};
}

template <typename Layout, bool kTransposed, typename T, typename Coefficients>
__device__ void RotateRow(Slot<T, Layout::kWidth> (&row)[kHeadsPerRow],
                          const Coefficients& coefficients) {
  RealFor<T> out[kHeadsPerRow][2 * Layout::kWidth];
#pragma unroll
  for (int i = 0; i < Layout::kWidth; ++i) {
    const auto pair = coefficients[i];
    const int a = Layout::A(i), b = Layout::B(i);
#pragma unroll
    for (int h = 0; h < kHeadsPerRow; ++h) {
      pair.template Rotate<kTransposed>(row[h][a], row[h][b], out[h][a], out[h][b]);
    }
  }
#pragma unroll
  for (int h = 0; h < kHeadsPerRow; ++h) row[h] = Slot<T, Layout::kWidth>::Rounded(out[h]);
}

// Eight blocks leave 64 registers a thread, which is enough unless the tables are wider than the
// data or the arithmetic is float64.
template <typename T, typename Coefficients>
constexpr int kMinBlocks = sizeof(Coefficients) <= 4 * kMaxAccessBytes && sizeof(T) < 8 ? 8 : 6;

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads, (kMinBlocks<T, Coefficients>))
    RotateKernel(const __grid_constant__ RotateParams params,
                 const __grid_constant__ Tiling tiling) {
  const uint32_t slot = blockIdx.y * blockDim.x + threadIdx.x;
  const uint32_t row_group = tiling.row_groups.Remainder(blockIdx.x) + blockIdx.z;
  const uint32_t row = row_group * blockDim.y + threadIdx.y;
  const uint32_t token_index = tiling.row_groups.Quotient(blockIdx.x) * blockDim.z + threadIdx.z;
  const Token token = tiling.Locate(token_index);
  const bool in_range = token_index < tiling.tokens && slot < tiling.slots;
  const bool rotates = in_range && slot < tiling.rotated_slots;

  const int which = (row >= tiling.first_row[1]) + (row >= tiling.first_row[2]);
  const Operand& operand = params.operands[which];
  const int first_head = (row - tiling.first_row[which]) * kHeadsPerRow;
  const int heads_left = in_range ? operand.heads - first_head : 0;
  const uint2 elements = ElementsOf<Layout>(params, tiling, slot);
  const uint32_t pairs = params.rotary_dim / 2;

  AwaitEarlierKernels();
  Coefficients coefficients;
  if (rotates) coefficients.Fetch(params.angles, token, slot, pairs);

  using Data = Slot<T, Layout::kWidth>;
  Data data[kHeadsPerRow];
  const T* in = static_cast<const T*>(operand.in) + operand.in_strides.Offset(token, first_head);
#pragma unroll
  for (int h = 0; h < kHeadsPerRow; ++h, in += operand.in_strides.head) {
    if (h < heads_left) data[h] = Data::Read(in, elements, operand.in_strides.element);
  }

  coefficients.Finish(params.angles, token, slot, pairs, rotates);
  if (rotates && params.transposed) {
    RotateRow<Layout, true>(data, coefficients);
  } else if (rotates) {
    RotateRow<Layout, false>(data, coefficients);
  }

  T* out = static_cast<T*>(operand.out) + operand.out_strides.Offset(token, first_head);
#pragma unroll
  for (int h = 0; h < kHeadsPerRow; ++h, out += operand.out_strides.head) {
    if (h < heads_left) data[h].Write(out, elements, operand.out_strides.element);
  }
}

struct Plan {
  Tiling tiling;
  dim3 grid;
  dim3 block;
};

Plan MakePlan(const RotateParams& params, int width) {
  Tiling tiling;
  tiling.tokens = params.batch * params.seq;
  tiling.seq_is_outermost = params.SeqIsOutermost();
  tiling.inner_tokens = Divider(tiling.seq_is_outermost ? params.batch : params.seq);
  int rows = 0;
  for (int i = 0; i < kMaxOperands; ++i) {
    tiling.first_row[i] = rows;
    rows += CeilDiv(params.operands[i].heads, kHeadsPerRow);
  }
  const int copied = params.in_place ? 0 : params.head_dim - params.rotary_dim;
  tiling.rotated_slots = params.rotary_dim / (2 * width);
  tiling.slots = tiling.rotated_slots + CeilDiv(copied, 2 * width);

  // Groups of equal size, so that no block is mostly idle.
  const int slot_groups = CeilDiv<int>(tiling.slots, kMaxBlockSlots);
  const int x = CeilDiv<int>(tiling.slots, slot_groups);
  const bool heads_are_outermost = params.HeadsAreOutermost() && rows <= kMaxGridZ;
  const int max_rows = std::min(kBlockThreads / x, heads_are_outermost ? kMaxStreamedRows : rows);
  const int row_groups = CeilDiv(rows, max_rows);
  const int y = CeilDiv(rows, row_groups);
  const int z = std::min(kBlockThreads / (x * y), kMaxBlockTokens);
  const int inner_groups = heads_are_outermost ? 1 : row_groups;
  tiling.row_groups = Divider(inner_groups);
  const int64_t blocks = CeilDiv<int64_t>(tiling.tokens, z) * inner_groups;
  if (blocks > INT32_MAX) throw std::length_error("the tensors are too large for one launch");
  return {tiling, dim3(blocks, slot_groups, row_groups / inner_groups), dim3(x, y, z)};
}

template <typename T, typename Layout, typename Coefficients>
void Launch(const RotateParams& params, cudaStream_t stream) {
  const auto [tiling, grid, block] = MakePlan(params, Layout::kWidth);
  const size_t shared_bytes = block.x * block.z * Coefficients::kSharedBytesPerSlot;
  LaunchKernel(RotateKernel<T, Layout, Coefficients>, {grid, block, shared_bytes}, stream, params,
               tiling);
}

template <typename T, typename Layout>
void LaunchForSource(const RotateParams& params, cudaStream_t stream) {
  if (params.angles.source != AngleSource::kCosSin) {
    Launch<T, Layout, ComputedCoefficients<T, Layout>>(params, stream);
  } else if (params.angles.tables_are_wide) {
    Launch<T, Layout, TableCoefficients<RealFor<T>, Layout>>(params, stream);
  } else {
    Launch<T, Layout, TableCoefficients<T, Layout>>(params, stream);
  }
}

template <typename T, int kWidth>
bool FitsVectors(const RotateParams& params) {
  bool fits = (params.head_dim | params.rotary_start | params.rotary_dim / 2) % kWidth == 0;
  for (const Operand& operand : params.operands) {
    fits = fits && (operand.heads == 0 || (IsAligned<T, kWidth>(operand.in, operand.in_strides) &&
                                           IsAligned<T, kWidth>(operand.out, operand.out_strides)));
  }
  return fits && TablesAreAligned<T, kWidth>(params.angles);
}

// Tries 16-byte vectors, then 8-byte ones, then single elements, which fit anything.
template <typename T, int kWidth = kMaxAccessBytes / sizeof(T)>
void LaunchWidest(const RotateParams& params, cudaStream_t stream) {
  if constexpr (kWidth > 1) {
    constexpr int kNarrower = kWidth * sizeof(T) > 8 ? kWidth / 2 : 1;
    if (!FitsVectors<T, kWidth>(params)) return LaunchWidest<T, kNarrower>(params, stream);
  }
  if (params.pairing == Pairing::kHalf) {
    LaunchForSource<T, SlotLayout<kWidth, Pairing::kHalf>>(params, stream);
  } else {
    LaunchForSource<T, SlotLayout<kWidth, Pairing::kAdjacent>>(params, stream);
  }
}

}  // namespace

void Rotate(const RotateParams& params, cudaStream_t stream) {
  DispatchDType<__half, __nv_bfloat16>(
      params.dtype, [&](auto tag) { LaunchWidest<typename decltype(tag)::Type>(params, stream); });
}

}  // namespace fused_rope::cuda
