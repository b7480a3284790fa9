// With n = x / rms and u = scale * (the transposed rotation of the output's gradient):
//   x's gradient = (u * weight - n * mean(u * weight * n)) / rms
//   the weight's gradient = the sum over heads and tokens of u * n
#include "custom_ops/kernels/cuda/norm_rotate.cuh"
#include "custom_ops/kernels/cuda/norm_weight_gradient.cuh"

namespace fused_rope::cuda {
namespace {

constexpr int kMostThreadsWithRegisters = 512;

template <typename Lane>
__global__ void __launch_bounds__(Lane::kMaxThreads)
    BackwardKernel(const __grid_constant__ NormRotateParams params,
                   const __grid_constant__ NormTiling tiling,
                   const __grid_constant__ Partials partials) {
  using T = typename Lane::T;
  using Data = typename Lane::Data;
  using Sums = Slot<float, Lane::kWidth>;
  constexpr int kHeads = Lane::kHeads, kCount = Lane::kCount;
  constexpr bool kOnePass = Lane::kOnePass, kReadsTables = Lane::Coefficients::kReadsTables;
  Lane lane(params, tiling);
  const Part& part = lane.part;
  Kept<Lane> in_registers;
  Kept<Lane>& kept = kOnePass && Lane::kMaxThreads > kMostThreadsWithRegisters
                         ? Kept<Lane>::Of(threadIdx.x, tiling)
                         : in_registers;

  // The lane's rows in the first token.
  const T *first_x, *first_gradient;
  T* first_result;
  const auto settle = [&] {
    first_x = Settled(static_cast<const T*>(part.x) + lane.Start(part.x_strides));
    first_gradient = Settled(static_cast<const T*>(part.y.data) + lane.Start(part.y.strides));
    first_result = Settled(static_cast<T*>(part.x_gradient) + lane.Start(part.x_gradient_strides));
#pragma unroll
    for (int h = 0; h < Kept<Lane>::kHeads; ++h) {
      float weights[kCount] = {};
      lane.ReadWeights(weights, h);
      for (int i = 0; i < kCount; ++i) {
        kept.weights[h][i] = weights[i] + lane.WeightOffset();
        kept.weight_gradient[h][i] = 0;
      }
    }
  };
  AwaitEarlierKernels();
  if (kOnePass) settle();

#pragma unroll 1
  for (uint32_t step = 0; step < tiling.stripe_stops; ++step) {
    const uint32_t stop = lane.Stripe() + step;
    const Visit visit = lane.At(stop);
    const auto prefetch = [&] {
      lane.PrefetchAfter(stop, [&](Token later) {
        lane.Prefetch(first_gradient + part.y.strides.OfToken(later), part.y.strides);
        if (!lane.Normalises()) return;
        lane.Prefetch(first_x + part.x_strides.OfToken(later), part.x_strides);
      });
    };
    Data x[kHeads];
    typename Lane::Values u;  // Without the scale.
    const auto read = [&] {
      if (!kOnePass) settle();
      Data gradient[kHeads];
      lane.Read(gradient, first_gradient + part.y.strides.OfToken(visit.token), part.y.strides,
                lane.InY());
      for (Data& slot : x) slot = {};
      if (lane.Normalises()) {
        lane.Read(x, first_x + part.x_strides.OfToken(visit.token), part.x_strides, lane.InX());
      }
      if (!kReadsTables) __syncthreads();  // The last coefficients are about to be overwritten.
      auto coefficients = lane.Fetch(stop, visit.token);
      if (!kReadsTables) prefetch();
#pragma unroll
      for (int h = 0; h < kHeads; ++h) gradient[h].Widen(u[h]);
      lane.template Rotate<true>(u, coefficients);
    };

    float sums[2 * kHeads] = {};
    lane.ForEachPass([&] {
      read();
      if (!lane.section.normalises) return;
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        sums[2 * h] += lane.SumOf(h, [&](int i) { return x[h][i] * x[h][i]; });
        sums[2 * h + 1] +=
            lane.SumOf(h, [&](int i) { return u[h][i] * kept.WeightsOf(h)[i] * x[h][i]; });
      }
    });
    if (kReadsTables) prefetch();  // Late, so that L2 holds less at a time.
    lane.Sum(sums, step);

    lane.ForEachPassBack(read, [&] {
      const GroupedStrides& strides = part.x_gradient_strides;
      T* result = first_result + strides.OfToken(visit.token);
#pragma unroll
      for (int h = 0; h < kHeads; ++h, result += strides.head) {
        if (!visit.exists || !lane.Holds(h)) break;
        const float inverse_rms = lane.InverseRms(sums[2 * h]), factor = part.scale * inverse_rms;
        const float mean = lane.Normalises() ? sums[2 * h + 1] * lane.section.inverse_size : 0;
        const float along_x = factor * mean * inverse_rms * inverse_rms;
        auto& so_far = kept.GradientOf(h);
        float* const partial =
            !kOnePass && part.weight ? partials.Of(lane, lane.which, h) : nullptr;
        if (partial) Sums::Read(partial, lane.InX(), 1).Widen(so_far);
        float values[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          // Scaling u * weight would keep that in registers.
          const float scaled = factor * u[h][i];
          values[i] = scaled * kept.WeightsOf(h)[i] - along_x * x[h][i];
          so_far[i] += scaled * x[h][i];
        }
        Data::Rounded(values).Write(Settled(result), lane.InX(), strides.element);
        if (partial) Sums::Rounded(so_far).Write(partial, lane.InX(), 1);
      }
    });
  }
#pragma unroll 1
  for (int i = 0; kOnePass && i < kWeightedParts; ++i) {
    if (!params.parts[i].weight || !lane.section.Has(i)) continue;
    StorePartials(kept.weight_gradient, lane, i, partials);
  }
}

// Returns false if the work needs more passes than this instance has, or more threads than `most`.
template <typename Lane>
bool TryLaunch(const NormRotateParams& params, const Scratch& scratch, cudaStream_t stream,
               uint32_t most = Lane::kMaxThreads) {
  const auto kernel = BackwardKernel<Lane>;
  // A part with few heads would spend longer on its angles, and one wave ends with its slowest.
  const bool mixes_parts = !Lane::Coefficients::kReadsTables;
  NormPlan plan = Lane::Plan(params, Lane::kOnePass ? sizeof(Kept<Lane>) : 0, mixes_parts);
  if (!plan.Fits() || plan.threads() > most) return false;
  if (!params.HasWeights()) {
    const LaunchShape shape = plan.StripeForEachStop();
    LaunchKernel(kernel, shape, stream, params, plan.tiling(), Partials{});
    return true;
  }
  const int blocks = BlocksInOneWave(kernel, plan.threads(), plan.SharedBytes());
  const LaunchShape shape = plan.OneStripe(blocks);
  const Partials partials = MakePartials(params, plan.tiling(), Lane::kOnePass, scratch, stream);
  LaunchKernel(kernel, shape, stream, params, plan.tiling(), partials);
  SumPartials<typename Lane::T>(params, partials, stream);
  return true;
}

template <typename T, typename Layout, typename Coefficients, int kThreads, int kBytes = 32,
          Reach kReach = Reach::kAcrossHeads>
using RowsOf = Lane<T, Layout, Coefficients, HeadsFor<T, Layout>(kBytes), kThreads, kReach>;

// For heads that are each normalised alone, and so share a weight, which registers can hold.
template <typename T, typename Layout, typename Coefficients>
bool TryLaunchWithRegisters(const NormRotateParams& params, const Scratch& scratch,
                            cudaStream_t stream) {
  constexpr int kThreads = kMostThreadsWithRegisters;
  using Short = RowsOf<T, Layout, Coefficients, kThreads, 32, Reach::kOneRow>;
  using Long = RowsOf<T, Layout, Coefficients, kThreads, 64, Reach::kOneRow>;
  constexpr bool kHasWidestVectors = kIsWidest<typename Short::Data>;
  // Where memory is the bound, the fewest loads in flight are fastest. A multiprocessor still needs
  // a second block, to work while the first waits for its sums.
  if constexpr (kHasWidestVectors) {
    if (!MemoryOutrunsInstructions())
      return TryLaunch<Short>(params, scratch, stream, kThreads / 2);
  }
  // Elsewhere long rows save instructions. With the widest tables they would spill, and the
  // caller's greater number of threads does better.
  if constexpr (!kHasWidestVectors || !Coefficients::kReadsTables) {
    if (FillsRows(params, Long::kHeads)) return TryLaunch<Long>(params, scratch, stream);
  }
  return false;
}

template <typename T, typename Layout, typename Coefficients>
void Launch(const NormRotateParams& params, const Scratch& scratch, cudaStream_t stream) {
  constexpr bool kHasLone = kHasLoneLane<T, Layout, Coefficients>;
  if constexpr (kHasLone) {
    using Lone = Lane<T, Layout, Coefficients, 1, 1024>;
    if (params.HasLoneHead() && TryLaunch<Lone>(params, scratch, stream)) return;
  }
  if constexpr (Layout::kWidth > 1 && !kIsWide<Coefficients>) {
    const bool spans_heads =
        std::any_of(std::begin(params.parts), std::end(params.parts),
                    [](const Part& x) { return x.norm == Norm::kAcrossHeads; });
    if (!spans_heads && TryLaunchWithRegisters<T, Layout, Coefficients>(params, scratch, stream)) {
      return;
    }
    if (TryLaunch<RowsOf<T, Layout, Coefficients, 768>>(params, scratch, stream)) return;
    if (TryLaunch<RowsOf<T, Layout, Coefficients, 1024>>(params, scratch, stream)) return;
  } else {
    using Few = RowsOf<T, Layout, Coefficients, kMostThreadsWithRegisters>;
    if (TryLaunch<Few>(params, scratch, stream)) return;
  }
  using Multipass = MultipassLane<T, Layout, Coefficients, kHasLone ? 768 : 512>;
  if (TryLaunch<Multipass>(params, scratch, stream)) return;
  throw std::logic_error("no block of the norm's backward fits this GPU");
}

}  // namespace

void NormRotateBackward(const NormRotateParams& given, const Scratch& scratch,
                        cudaStream_t stream) {
  WithNormKernel(given, [&](const NormRotateParams& params, auto data, auto layout,
                            auto coefficients) {
    Launch<typename decltype(data)::Type, decltype(layout), typename decltype(coefficients)::Type>(
        params, scratch, stream);
  });
}

}  // namespace fused_rope::cuda
