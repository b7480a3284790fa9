// The formula of rotate.cu, for 16-bit heads that do not split into wide vectors. A block has a
// tile of [tokens, heads, head_dim] copied into shared memory, rotates it there a pair at a time,
// and has it copied out. Global memory sees whole vectors, wherever heads and windows end.
#include "custom_ops/kernels/cuda/rotate_staged.h"

#include <cuda_pipeline_primitives.h>

#include "custom_ops/kernels/cuda/bulk.cuh"
#include "custom_ops/kernels/cuda/coefficients.cuh"

namespace fused_rope::cuda {
namespace {

using Element = StagedElement;
using Pair = PairCoefficients<float>;

using tuning::rotate::kBlockThreads;
using tuning::staged::kTilesAhead;

// Where a part's share of a tile lies in shared memory.
struct alignas(16) Place {
  uint32_t heads;
  uint32_t start;
  uint32_t token_pitch;
  uint32_t head_pitch;
};

// A part's share of a tile. One warp moves it, and each of its threads takes whole runs.
struct Share {
  Place place;
  const Element* in;
  Element* out;
  uint32_t count, length, pitch;  // Of the runs.

  __device__ static Share Of(const Work& work, const StagedTiling& tiling, const StagedTile& tile,
                             int which) {
    const uint32_t begin = max(tile.first_head, tiling.first_head[which]);
    const uint32_t end = min(tile.first_head + tiling.tile_heads, tiling.first_head[which + 1]);
    if (end <= begin || tile.tokens == 0) return {};
    const Part& part = work.parts[which];
    const Runs& runs = tiling.runs[which];
    const Token token = tiling.tokens.At(tile.first_token);
    const uint32_t head = begin - tiling.first_head[which], heads = end - begin;
    const auto* in = static_cast<const Element*>(part.x.data) + part.x.strides.Offset(token, head);
    auto* out = static_cast<Element*>(part.y.data) + part.y.strides.Offset(token, head);

    const uint32_t dim = work.head_dim, count = runs.are_heads ? heads : tile.tokens;
    const uint32_t length = (runs.are_heads ? tile.tokens : heads) * dim;
    const uint32_t pitch = length + static_cast<uint32_t>(runs.x_stride - length) % kPerVector;
    const uint32_t taken = StagedRoom(tile.tokens, dim, begin - tile.first_head, which);
    const uint32_t gap = (reinterpret_cast<uintptr_t>(in) / sizeof(Element) - taken) % kPerVector;
    const Place place{heads, taken + gap, runs.are_heads ? dim : pitch,
                      runs.are_heads ? pitch : dim};
    const bool are_one = runs.x_stride == length && runs.y_stride == length;
    return {place, in, out, are_one ? 1 : count, are_one ? count * length : length, pitch};
  }

  __device__ void Prefetch(const Runs& runs) const {
    ForEachRun(
        [&](uint32_t run) { PrefetchRun(in + run * runs.x_stride, length * sizeof(Element)); });
  }

  __device__ void StartLoads(const Runs& runs, BulkLoads& loads) const {
    ForEachPiece(
        in, runs.x_stride,
        [&](Element* to, const Element* from, uint32_t bytes) { loads.Start(to, from, bytes); },
        [](Element* to, const Element* from) {
          __pipeline_memcpy_async(to, from, sizeof(uint32_t));
        });
    __pipeline_commit();
  }

  __device__ void StartStores(const Runs& runs) const {
    ForEachPiece(
        out, runs.y_stride,
        [](const Element* from, Element* to, uint32_t bytes) { BulkStore(to, from, bytes); },
        [](const Element* from, Element* to) { Store(to, Load<kPerWord>(from)); });
  }

 private:
  template <typename Body>
  __device__ void ForEachRun(const Body& body) const {
#pragma unroll 1
    for (uint32_t run = threadIdx.x % kWarpThreads; run < count; run += kWarpThreads) body(run);
  }

  // A run is whole vectors, with up to three words at each end.
  template <typename Global, typename Vectors, typename Word>
  __device__ void ForEachPiece(Global* global, int64_t stride, const Vectors& move_vectors,
                               const Word& move_word) const {
    ForEachRun([&](uint32_t run) {
      const uint32_t start = place.start + run * pitch;
      Element* const staged = SharedMemory<Element>() + start;
      Global* const memory = global + run * stride;
      const uint32_t before = min(-start % kPerVector, length);
      const uint32_t whole = (length - before) / kPerVector * kPerVector;
      if (whole > 0) move_vectors(staged + before, memory + before, whole * sizeof(Element));
#pragma unroll 1
      for (uint32_t n = 0; n < length - whole; n += kPerWord) {
        const uint32_t i = n < before ? n : n + whole;
        move_word(staged + i, memory + i);
      }
    });
  }
};

// Brings what the tile's angles are made from into L1, which a prefetch does not reach. Returns
// bits of it, which the caller must use, or the compiler drops the loads.
template <typename Coefficients>
__device__ int TouchAngles(const Angles& angles, const StagedTiling& tiling,
                           const StagedTile& tile) {
  int bits = 0;
  // From the last thread down, as the first warps start the copies.
#pragma unroll 1
  for (uint32_t n = kBlockThreads - 1 - threadIdx.x; n < tile.tokens * tiling.touches.divisor();
       n += kBlockThreads) {
    const Token token = tiling.tokens.At(tile.first_token + tiling.touches.Quotient(n));
    const uint32_t touch = tiling.touches.Remainder(n);
    if constexpr (Coefficients::kReadsTables) {
      using Bits = AccessType<sizeof(typename Coefficients::Entry)>;
      const uint32_t column =
          min(touch * uint32_t{kSectorBytes / sizeof(Bits)}, tiling.last_column);
      const int64_t row = angles.positions.At(token);
      if (!angles.HasRow(row)) continue;
      bits |=
          RowOf<Bits>(angles.cos, token, row)[column] | RowOf<Bits>(angles.sin, token, row)[column];
    } else {
      bits |= angles.positions.At(token, touch);
    }
  }
  return bits;
}

// It reads both pairs before it writes either, so they may be the same.
template <typename T>
__device__ void RotateTwoPairs(T* window, const Starts (&columns)[2], const Pair (&turns)[2]) {
  float values[2][2];
  for (int i = 0; i < 2; ++i) {
    turns[i].Rotate<false>(window[columns[i].first], window[columns[i].second], values[i][0],
                           values[i][1]);
  }
  for (int i = 0; i < 2; ++i) {
    const auto rounded = BitCast<Vector<T, 2, false>>(Vector<T, 2>::Rounded(values[i]));
    window[columns[i].first] = rounded.elements[0];
    window[columns[i].second] = rounded.elements[1];
  }
}

// The thread's pairs of its heads of the tile's t-th token.
template <typename T, typename Layout, typename CoefficientsOf>
__device__ void RotateToken(const Work& work, const StagedTiling& tiling,
                            const Share (&shares)[kMaxParts], uint32_t t,
                            const CoefficientsOf& coefficients_of) {
  const uint32_t pairs = work.rotary_dim / 2u, apart = tiling.pair_threads.divisor();
  const uint32_t first_head =
      tiling.head_threads.Remainder(tiling.pair_threads.Quotient(threadIdx.x));
  const uint32_t head_step = tiling.head_threads.divisor();
#pragma unroll 1
  for (uint32_t pair = tiling.pair_threads.Remainder(threadIdx.x); pair < pairs;
       pair += 2 * apart) {
    const uint32_t other = pair + apart < pairs ? pair + apart : pair;
    const Starts columns[] = {Layout::Columns(pair, pairs), Layout::Columns(other, pairs)};
    Pair turns[] = {coefficients_of(pair), coefficients_of(other)};
    for (Pair& x : turns) {
      if (work.transposed) x = {x.cos_a, -x.sin_b, x.cos_b, -x.sin_a};
    }
#pragma unroll
    for (int i = 0; i < kMaxParts; ++i) {
      if (work.parts[i].heads == 0) continue;
      const Place place = shares[i].place;
      T* window = SharedMemory<T>() + place.start + work.rotary_start + t * place.token_pitch +
                  first_head * place.head_pitch;
#pragma unroll 1
      for (uint32_t head = first_head; head < place.heads; head += head_step) {
        RotateTwoPairs(window, columns, turns);
        window += head_step * place.head_pitch;
      }
    }
  }
}

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads, tuning::staged::kBlocks)
    StagedKernel(const __grid_constant__ Work work, const __grid_constant__ StagedTiling tiling) {
  __shared__ Share shares[kMaxParts];
  __shared__ BulkLoads loads[kMaxParts];
  const StagedTile tile = tiling.TileOf(blockIdx.x);
  const uint32_t warp = threadIdx.x / kWarpThreads;
  const bool moves = warp < kMaxParts && work.parts[warp].heads > 0;

  // Load: a warp for each part starts its copies, and the rest bring the angles into L1.
  AwaitEarlierKernels();
  if (moves) {
    const Share share = Share::Of(work, tiling, tile, warp);
    loads[warp].Open();
    share.StartLoads(tiling.runs[warp], loads[warp]);
    if (threadIdx.x % kWarpThreads == 0) shares[warp] = share;
    if (const uint32_t later = blockIdx.x + kTilesAhead; later < gridDim.x) {
      Share::Of(work, tiling, tiling.TileOf(later), warp).Prefetch(tiling.runs[warp]);
    }
  }
  const bool touches = Coefficients::kReadsTables || work.angles.positions.ids;
  const int touched = touches ? TouchAngles<Coefficients>(work.angles, tiling, tile) : 0;
  if (moves) {
    loads[warp].Await();
    __pipeline_wait_prior(0);
  }
  __syncthreads_or(touched);

  // Rotate.
  const uint32_t first = tiling.head_threads.Quotient(tiling.pair_threads.Quotient(threadIdx.x));
  const uint32_t pairs = work.rotary_dim / 2u;
#pragma unroll 1
  for (uint32_t t = first; t < tile.tokens && first < tiling.token_threads;
       t += tiling.token_threads) {
    const Token token = tiling.tokens.At(tile.first_token + t);
    const auto rotate = [&](auto coefficients_of) {
      RotateToken<T, Layout>(work, tiling, shares, t, coefficients_of);
    };
    if constexpr (Coefficients::kReadsTables) {
      WithTables<typename Coefficients::Entry, Layout::kPairing>(work.angles, token, pairs, rotate);
    } else {
      WithComputedAngles<T, Layout::kPairing>(work.angles, token, pairs, rotate);
    }
  }

  // Store.
  PublishToCopyEngine();
  __syncthreads();
  if (!moves) return;
  Share(shares[warp]).StartStores(tiling.runs[warp]);
  AwaitBulkStores();
}

}  // namespace

void RotateStaged(const RotatePlan& plan, cudaStream_t stream) {
  const auto kernel = KernelFor<Kernel::kRotateStaged>(plan.launch, [](auto listed) {
    using Listed = decltype(listed);
    return StagedKernel<typename Listed::T, typename Listed::Layout, CoefficientsOf<Listed>>;
  });
  LaunchKernel(kernel, plan.launch, stream, plan.work, plan.staged);
}

}  // namespace fused_rope::cuda
