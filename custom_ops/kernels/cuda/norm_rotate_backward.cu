// With x and g, the gradient of y, as [tokens, heads, width], and means as in forward:
//
//   u = scale * (g * cos - turn(g * sin)),    n = x / rms,    rms = sqrt(mean(x^2) + eps)
//   x's gradient = (u * weight - n * mean(u * weight * n)) / rms
//   the weight's gradient = the sum of u * n over the tokens, and over the heads that share it
#include "custom_ops/kernels/cuda/norm_angles.cuh"
#include "custom_ops/kernels/cuda/sum_rows.h"

namespace fused_rope::cuda {
namespace {

// For each weight, rows of partial sums of its gradient.
struct WeightRows {
  float* of_part[kWeightedParts];
};

// What a thread keeps from step to step: for each of its heads, or one for all of them.
template <typename Thread>
struct alignas(kVectorBytes) WeightState {
  typename Thread::Values weights[Thread::kStateHeads];  // With their offset.
  typename Thread::Values gradient[Thread::kStateHeads];
  float4 padding;

  // What moves at a time. Left to the compiler, float16 instances would move single words, which
  // meet in the banks of shared memory.
  static constexpr int kChunk = Thread::kWidth < 4 ? Thread::kWidth : 4;
};

// Adds up the block's sums for each weight over its teams, and writes its row of them. Threads of
// the same rank in their teams hold the same elements, and each adds up a few of those.
template <typename Thread>
__device__ void StoreWeightRows(const Thread& thread, WeightState<Thread> own,
                                const WeightRows& rows) {
  constexpr uint32_t kHeads = Thread::kStateHeads, kWidth = Thread::kWidth, kCount = Thread::kCount;
  const NormSection& section = thread.section;
  const NormPlace& at = thread.at;
  const uint32_t size = section.team_threads.divisor(), teams = section.block_teams;
  const bool takes_part = at.team < teams && at.heads > 0;
  if (!section.spans_heads) {  // Then the row's heads share the weight.
    for (uint32_t n = kCount; n < kHeads * kCount; ++n) {
      own.gradient[0][n % kCount] += own.gradient[n / kCount][n % kCount];
    }
  }

  // As [chunks, teams, ranks].
  constexpr uint32_t kChunk = WeightState<Thread>::kChunk;
  using Chunk = Vector<float, kChunk>;
  Chunk* const all = SharedMemory<Chunk>() + at.rank;
  __syncthreads();
#pragma unroll
  for (uint32_t n = 0; n < kHeads * kCount; n += kChunk) {
    const Chunk chunk = Chunk::Rounded(own.gradient[n / kCount] + n % kCount);
    if (takes_part) all[(n / kChunk * teams + at.team) * size] = chunk;
  }
  __syncthreads();
  if (!takes_part) return;

  const uint32_t first_unit =
      section.pieces.Quotient(section.token_teams.Remainder(at.block * teams));
  const int64_t row = section.pieces.Quotient(at.block);
  const uint32_t held = (section.spans_heads ? at.heads : 1) * kCount;
#pragma unroll 1
  for (uint32_t job = at.team; job < kWeightedParts * held / kChunk; job += teams) {
    const uint32_t which = job % kWeightedParts, n = job / kWeightedParts * kChunk;
    const Part& part = thread.work.parts[which];
    if (!part.weight || !section.Has(which)) continue;
    Chunk sum{};
#pragma unroll 4
    for (uint32_t team = 0, unit = first_unit; team < teams; ++team) {
      const Chunk chunk = all[(n / kChunk * teams + team) * size];
      const bool counts = unit >= section.first_unit[which] && unit < section.first_unit[which + 1];
      for (int i = 0; i < kChunk; ++i) sum.elements[i] += counts ? chunk[i] : 0;
      unit = unit + 1 == section.Units() ? 0 : unit + 1;
    }
    const uint32_t start = n % kCount < kWidth ? thread.in_x.first : thread.in_x.second;
    Store(rows.of_part[which] + row * part.NormSize() + thread.WeightStart(n / kCount) + start +
              n % kWidth,
          sum);
  }
}

template <typename Listed>
__global__ void __launch_bounds__(Listed::kInstance.threads, 1)
    NormBackwardKernel(const __grid_constant__ Work work, const __grid_constant__ NormTiling tiling,
                       const PieceSums pieces, const __grid_constant__ WeightRows rows) {
  using Thread = NormThread<Listed>;
  using T = typename Thread::T;
  using Layout = typename Thread::Layout;
  using Data = typename Thread::Data;
  constexpr int kHeads = Thread::kHeads, kStateHeads = Thread::kStateHeads, kCount = Thread::kCount;
  constexpr int kChunk = WeightState<Thread>::kChunk;
  static_assert(sizeof(WeightState<Thread>) == Thread::kStateBytes);

  // Locate.
  const Thread thread(work, tiling);
  const Part& part = thread.part;
  const T *x_row = thread.RowIn(part.x, thread.token), *y_row = thread.RowIn(part.y, thread.token);
  T* result_row = thread.RowIn(part.x_gradient, thread.token);
  NormAngles<Listed> angles(thread, thread.token);
  Token last;
  const bool overhangs = !thread.Locate(tiling.block_steps - 1, last);
  const uint32_t own_steps = Pinned(thread.has_token ? tiling.block_steps - overhangs : 0);
  const auto prefetch = [&](const StepBytes& ahead) {
    thread.Prefetch(Moved(y_row, ahead.y), part.y.strides);
    if (thread.normalises) thread.Prefetch(Moved(x_row, ahead.x), part.x.strides);
    angles.Prefetch(ahead);
  };

  // Read the weights, while the first data is on its way to L2.
  WeightState<Thread> in_registers;
  WeightState<Thread>& state =
      Thread::kStateIsShared ? SharedMemory<WeightState<Thread>>(tiling.cell_bytes)[threadIdx.x]
                             : in_registers;
  AwaitEarlierKernels();
  if (pieces.is_first_pass && thread.HasNothingToSum()) return;
  prefetch({});
#pragma unroll
  for (int h = 0; h < kStateHeads; ++h) {
    float weights[kCount];
    thread.ReadWeights(weights, h < thread.at.heads ? h : 0);
    for (int i = 0; i < kCount; ++i) {
      state.weights[h][i] = weights[i];
      state.gradient[h][i] = 0;
    }
  }

#pragma unroll 1
  for (uint32_t step = 0; step < tiling.block_steps; ++step) {
    const bool has_token = step < own_steps;
    const auto holds = [&](int h) { return has_token && (h == 0 || h < thread.at.heads); };
    const bool prefetches = thread.at.step + step < tiling.prefetching_steps;

    // Load. The zeros tell the compiler that the last step's values need no registers now.
    Data gradient[kHeads] = {}, x[kHeads] = {};
    thread.Read(gradient, y_row, part.y.strides, thread.in_y);
    if (thread.normalises) thread.Read(x, x_row, part.x.strides, thread.in_x);
    typename NormAngles<Listed>::Coefficients coefficients;
    angles.Prepare(step);
    angles.Load(coefficients);
    if (!Thread::kHasCells) __syncwarp();  // Else ptxas moves those loads into the branch below.
    if (Thread::kHasCells && prefetches) prefetch(tiling.to_prefetch[thread.at.part]);

    // Rotate back. Widened before the branch, the gradient would be awaited before the tables are
    // asked for.
    float u[kHeads][kCount];  // Without the scale.
    const auto widen = [&] {
      for (int h = 0; h < kHeads; ++h) gradient[h].Widen(u[h]);
    };
    if (__builtin_expect(thread.rotates && has_token, true)) {
      angles.Finish(coefficients);
      widen();
      RotateValues<Layout, true>(u, coefficients, /*reorders=*/false);
    } else {
      widen();
    }
    thread.IfReorders([&] {
      for (auto& slot : u) Reorder<Layout, true>(slot);
    });

    // Sum.
    float sums[2 * kHeads];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float squares = thread.SumOf([&](int i) { return x[h][i] * x[h][i]; });
      const float along = thread.SumOf(
          [&](int i) { return u[h][i] * state.weights[h % kStateHeads][i] * x[h][i]; });
      sums[2 * h] = holds(h) ? squares : 0;
      sums[2 * h + 1] = holds(h) ? along : 0;
    }
    // Late, so that L2 holds less at a time.
    if (!Thread::kHasCells && prefetches) prefetch(tiling.to_prefetch[thread.at.part]);
    thread.Sum(sums, step, pieces);

    // Store x's gradient, and add to the weight's.
    const Strides& strides = part.x_gradient.strides;
    thread.ForEachHead(result_row, thread.HeadStep(strides), [&](int h, T* head) {
      if (!has_token || pieces.is_first_pass) return;
      const float inverse_rms = thread.InverseRms(sums[2 * h]);
      const float mean = sums[2 * h + 1] * thread.section.inverse_size;
      const float factor = part.scale * (thread.normalises ? inverse_rms : 1);
      const float along_x = thread.normalises ? factor * mean * inverse_rms * inverse_rms : 0;
      float values[kCount];
#pragma unroll
      for (int first = 0; first < kCount; first += kChunk) {
        const auto weights = Load<kChunk>(state.weights[h % kStateHeads] + first);
        auto terms = Load<kChunk>(state.gradient[h % kStateHeads] + first);
#pragma unroll
        for (int n = 0, i = first; n < kChunk; ++n, ++i) {
          const float scaled = factor * u[h][i];
          values[i] = scaled * weights[n] - along_x * x[h][i];
          terms.elements[n] += scaled * x[h][i];
        }
        Store(state.gradient[h % kStateHeads] + first, terms);
      }
      Data::Rounded(values).Write(head, thread.in_x, strides.element);
    });

    if (step + 1 >= own_steps) continue;
    const StepBytes& by = tiling.one_step[thread.at.part];
    x_row = Moved(x_row, by.x);
    y_row = Moved(y_row, by.y);
    result_row = Moved(result_row, by.x_gradient);
    angles.Move(by);
  }

  // The thread finds its place again, which spares the loop the registers.
  if (!rows.of_part[0] || pieces.is_first_pass) return;
  StoreWeightRows(Thread(work, tiling, Pinned(threadIdx.x)), state, rows);
}

}  // namespace

void NormRotateBackward(const Work& work, const Scratch& scratch, cudaStream_t stream) {
  const NormPlan plan = PlanNorm(Kernel::kNormBackward, work, CurrentCard());
  const auto kernel = KernelFor<Kernel::kNormBackward>(
      Printed(plan).launch, [](auto listed) { return NormBackwardKernel<decltype(listed)>; });
  float* const rows = RowsFor(plan.sum, scratch);
  const WeightRows of_weights{rows, rows + plan.sum.StartOf(1)};
  LaunchNormPasses(kernel, plan, scratch, stream, of_weights);
  SumRows(plan.sum, rows, stream);
}

}  // namespace fused_rope::cuda
