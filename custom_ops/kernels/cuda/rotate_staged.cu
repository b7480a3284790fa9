// A block has a tile of tokens and heads copied into shared memory, rotates it there a pair at a
// time, and has it copied out. Global memory sees whole vectors, wherever heads and windows end.
#include "custom_ops/kernels/cuda/rotate_staged.h"

#include <cuda_pipeline_primitives.h>

#include "custom_ops/kernels/cuda/bulk.cuh"
#include "custom_ops/kernels/cuda/staged_tiling.cuh"

namespace fused_rope::cuda {
namespace {

using Element = StagedElement;
using Pair = PairCoefficients<float>;

constexpr uint32_t kTilesAhead = kThreadsAhead / kBlockThreads * 3 / 2;

__device__ Element* Staged() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<Element*>(shared_memory);
}

// The most of shared memory that so many heads of so many operands take, with the gaps that align
// each element there as it is in global memory.
FUSED_ROPE_INLINE uint32_t Room(uint32_t tokens, uint32_t head_dim, uint32_t heads,
                                uint32_t operands) {
  return heads * (tokens * head_dim + kPerVector) + operands * (tokens + 1) * kPerVector;
}

// Where an operand's share of a tile lies in shared memory.
struct alignas(16) Place {
  uint32_t heads;
  uint32_t start;
  uint32_t token_pitch;
  uint32_t head_pitch;
};

// An operand's share of a tile. One warp moves it, and each of its threads takes whole runs.
struct Share {
  Place place;
  const Element* in;
  Element* out;
  uint32_t count, length, pitch;  // Of the runs.

  __device__ static Share Of(const RotateParams& params, const StagedTiling& tiling,
                             const StagedTile& tile, int which) {
    const uint32_t begin = max(tile.first_head, tiling.first_head[which]);
    const uint32_t end = min(tile.first_head + tiling.tile_heads, tiling.first_head[which + 1]);
    if (end <= begin) return {};
    const Operand& operand = params.operands[which];
    const Runs& runs = tiling.runs[which];
    const Token token = tiling.tokens.Locate(tile.first_token);
    const uint32_t head = begin - tiling.first_head[which], heads = end - begin;
    const auto* in =
        static_cast<const Element*>(operand.in) + operand.in_strides.Offset(token, head);
    auto* out = static_cast<Element*>(operand.out) + operand.out_strides.Offset(token, head);

    const uint32_t dim = params.head_dim, count = runs.are_heads ? heads : tile.tokens;
    const uint32_t length = (runs.are_heads ? tile.tokens : heads) * dim;
    const uint32_t pitch = length + static_cast<uint32_t>(runs.in_stride - length) % kPerVector;
    const uint32_t taken = Room(tile.tokens, dim, begin - tile.first_head, which);
    const uint32_t gap = (reinterpret_cast<uintptr_t>(in) / sizeof(Element) - taken) % kPerVector;
    const Place place{heads, taken + gap, runs.are_heads ? dim : pitch,
                      runs.are_heads ? pitch : dim};
    const bool are_one = runs.in_stride == length && runs.out_stride == length;
    return {place, in, out, are_one ? 1 : count, are_one ? count * length : length, pitch};
  }

  __device__ void Prefetch(const Runs& runs) const {
    ForEachRun(
        [&](uint32_t run) { PrefetchRun(in + run * runs.in_stride, length * sizeof(Element)); });
  }

  __device__ void StartLoads(const Runs& runs, BulkLoads& loads) const {
    ForEachPiece(
        in, runs.in_stride,
        [&](Element* to, const Element* from, uint32_t bytes) { loads.Start(to, from, bytes); },
        [](Element* to, const Element* from) {
          __pipeline_memcpy_async(to, from, sizeof(uint32_t));
        });
    __pipeline_commit();
  }

  __device__ void StartStores(const Runs& runs) const {
    ForEachPiece(
        out, runs.out_stride,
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
      Element* const staged = Staged() + start;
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
    const Token token = tiling.tokens.Locate(tile.first_token + tiling.touches.Quotient(n));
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

// As WithComputedAngles, for tables whose columns are contiguous.
template <typename Entry, typename Layout, typename Use>
__device__ void WithTables(const Angles& angles, Token token, uint32_t pairs, const Use& use) {
  const int64_t row = angles.positions.At(token);
  if (!angles.HasRow(row)) return use([](uint32_t) { return Pair{NAN, NAN, NAN, NAN}; });
  const Entry* const cos = RowOf<Entry>(angles.cos, token, row);
  const Entry* const sin = RowOf<Entry>(angles.sin, token, row);
  const float sign = angles.negates_sin ? -1 : 1;
  use([&](uint32_t pair) {
    const uint2 at = angles.per_pair ? uint2{pair, pair} : Layout::Columns(pair, pairs);
    return Pair{cos[at.x], sign * static_cast<float>(sin[at.x]), cos[at.y],
                sign * static_cast<float>(sin[at.y])};
  });
}

// It reads both pairs before it writes either, so they may be the same.
template <typename T>
__device__ void RotateTwoPairs(T* window, const uint2 (&columns)[2], const Pair (&turns)[2]) {
  float values[2][2];
  for (int i = 0; i < 2; ++i) {
    turns[i].Rotate<false>(window[columns[i].x], window[columns[i].y], values[i][0], values[i][1]);
  }
  for (int i = 0; i < 2; ++i) {
    const auto rounded = BitCast<Vector<T, 2, false>>(Vector<T, 2>::Rounded(values[i]));
    window[columns[i].x] = rounded.elements[0];
    window[columns[i].y] = rounded.elements[1];
  }
}

// The thread's pairs of its heads of the tile's t-th token.
template <typename T, typename Layout, typename CoefficientsOf>
__device__ void RotateToken(const RotateParams& params, const StagedTiling& tiling,
                            const Share (&shares)[kMaxOperands], uint32_t t,
                            const CoefficientsOf& coefficients_of) {
  const uint32_t pairs = params.rotary_dim / 2u, apart = tiling.pair_threads.divisor();
  const uint32_t first_head =
      tiling.head_threads.Remainder(tiling.pair_threads.Quotient(threadIdx.x));
  const uint32_t head_step = tiling.head_threads.divisor();
#pragma unroll 1
  for (uint32_t pair = tiling.pair_threads.Remainder(threadIdx.x); pair < pairs;
       pair += 2 * apart) {
    const uint32_t other = pair + apart < pairs ? pair + apart : pair;
    const uint2 columns[] = {Layout::Columns(pair, pairs), Layout::Columns(other, pairs)};
    Pair turns[] = {coefficients_of(pair), coefficients_of(other)};
    for (Pair& x : turns) {
      if (params.transposed) x = {x.cos_a, -x.sin_b, x.cos_b, -x.sin_a};
    }
#pragma unroll
    for (int i = 0; i < kMaxOperands; ++i) {
      if (params.operands[i].heads == 0) continue;
      const Place place = shares[i].place;
      T* window = reinterpret_cast<T*>(Staged()) + place.start + params.rotary_start +
                  t * place.token_pitch + first_head * place.head_pitch;
#pragma unroll 1
      for (uint32_t head = first_head; head < place.heads; head += head_step) {
        RotateTwoPairs(window, columns, turns);
        window += head_step * place.head_pitch;
      }
    }
  }
}

template <typename T, typename Layout, typename Coefficients>
__global__ void __launch_bounds__(kBlockThreads, 10)  // Which leaves each thread 48 registers.
    StagedKernel(const __grid_constant__ RotateParams params,
                 const __grid_constant__ StagedTiling tiling) {
  __shared__ Share shares[kMaxOperands];
  __shared__ BulkLoads loads[kMaxOperands];
  const StagedTile tile = tiling.TileOf(blockIdx.x);
  const uint32_t warp = threadIdx.x / kWarpThreads;
  const bool moves = warp < kMaxOperands && params.operands[warp].heads > 0;
  AwaitEarlierKernels();
  if (moves) {
    const Share share = Share::Of(params, tiling, tile, warp);
    loads[warp].Open();
    share.StartLoads(tiling.runs[warp], loads[warp]);
    if (threadIdx.x % kWarpThreads == 0) shares[warp] = share;
    if (const uint32_t later = blockIdx.x + kTilesAhead; later < gridDim.x) {
      Share::Of(params, tiling, tiling.TileOf(later), warp).Prefetch(tiling.runs[warp]);
    }
  }
  const bool touches = Coefficients::kReadsTables || params.angles.positions.ids;
  const int touched = touches ? TouchAngles<Coefficients>(params.angles, tiling, tile) : 0;
  if (moves) {
    loads[warp].Await();
    __pipeline_wait_prior(0);
  }
  __syncthreads_or(touched);

  const uint32_t first = tiling.head_threads.Quotient(tiling.pair_threads.Quotient(threadIdx.x));
  const uint32_t pairs = params.rotary_dim / 2u;
#pragma unroll 1
  for (uint32_t t = first; t < tile.tokens && first < tiling.token_threads;
       t += tiling.token_threads) {
    const Token token = tiling.tokens.Locate(tile.first_token + t);
    const auto rotate = [&](auto coefficients_of) {
      RotateToken<T, Layout>(params, tiling, shares, t, coefficients_of);
    };
    if constexpr (Coefficients::kReadsTables) {
      WithTables<typename Coefficients::Entry, Layout>(params.angles, token, pairs, rotate);
    } else {
      WithComputedAngles<T, Layout::kPairing>(params.angles, token, pairs, rotate);
    }
  }
  PublishToCopyEngine();
  __syncthreads();
  if (!moves) return;
  Share(shares[warp]).StartStores(tiling.runs[warp]);
  AwaitBulkStores();
}

template <typename T>
bool TryLaunch(const RotateParams& params, cudaStream_t stream) {
  const std::optional<StagedTiling> tiling = StagedTiling::Of(params);
  if (!tiling) return false;
  bool is_launched = false;
  const size_t room = Room(tiling->tile_tokens, params.head_dim, tiling->tile_heads, kMaxOperands);
  WithSlotsOf<T, 1>(params, [&](auto layout, auto coefficients) {
    const auto kernel = StagedKernel<T, decltype(layout), typename decltype(coefficients)::Type>;
    is_launched = HasBulkCopies(reinterpret_cast<const void*>(kernel));
    if (!is_launched) return;
    LaunchKernel(kernel, {dim3(tiling->blocks), dim3(kBlockThreads), room * sizeof(Element)},
                 stream, params, *tiling);
  });
  return is_launched;
}

}  // namespace

bool TryRotateStaged(const RotateParams& params, cudaStream_t stream) {
  const Angles& angles = params.angles;
  const bool skips_some = params.in_place && params.rotary_dim < params.head_dim;
  const bool tables_are_strided = angles.source == AngleSource::kCosSin &&
                                  (angles.cos.column_stride != 1 || angles.sin.column_stride != 1);
  if (skips_some || tables_are_strided || params.from_adjacent) return false;
  if (params.dtype == DType::kFloat16) return TryLaunch<__half>(params, stream);
  return params.dtype == DType::kBFloat16 && TryLaunch<__nv_bfloat16>(params, stream);
}

}  // namespace fused_rope::cuda
