// With x and g, the gradient of y, as [tokens, heads, width], and means as in forward:
//
//   u = scale * (g * cos - turn(g * sin)),    n = x / rms,    rms = sqrt(mean(x^2) + eps)
//   x's gradient = (u * weight - n * mean(u * weight * n)) / rms
//   the weight's gradient = the sum of u * n over the tokens, and over the heads that share it
#include "custom_ops/kernels/cuda/norm_angles.cuh"
#include "custom_ops/kernels/cuda/norm_feed.cuh"
#include "custom_ops/kernels/cuda/sum_rows.h"

namespace fused_rope::cuda {
namespace {

// For each weight, rows of partial sums of its gradient.
struct WeightRows {
  float* of_part[kWeightedParts];
};

// A thread's weights, or its sums for their gradients: for each of its heads, or one for all.
template <typename Thread>
struct alignas(kVectorBytes) State {
  static constexpr int kHeads = StateHeads(Thread::kInstance);
  typename Thread::Values of_head[kHeads];
  static_assert(sizeof(of_head) == StateBytes(Thread::kInstance));

  // How many of the thread's two are in shared memory, and the room that they take there.
  static constexpr int kShared = SharedStates(Thread::kInstance);
  static constexpr uint32_t kSharedBytes = SharedStateBytes(Thread::kInstance);

  // What moves at a time. Left to the compiler, float16 instances would move single words, which
  // meet in the banks of shared memory.
  static constexpr int kChunk = Thread::kWidth < 4 ? Thread::kWidth : 4;
  using Chunk = Vector<float, kChunk>;

  __device__ float* operator[](int h) { return of_head[h % kHeads]; }
};

// Adds up the block's sums for each weight over its teams, and writes its row of them. Threads of
// the same rank in their teams hold the same elements, and each adds up a few of those.
template <typename Thread>
__device__ void StoreWeightRows(const Thread& thread, State<Thread> own, const WeightRows& rows) {
  constexpr uint32_t kHeads = own.kHeads, kWidth = Thread::kWidth, kCount = Thread::kCount;
  const NormSection& section = thread.section;
  const NormPlace& at = thread.at;
  const uint32_t size = section.team_threads.divisor(), teams = section.block_teams;
  const bool takes_part = at.team < teams && at.heads > 0;
  if (!section.spans_heads) {  // Then the row's heads share the weight.
    for (uint32_t n = kCount; n < kHeads * kCount; ++n) {
      own[0][n % kCount] += own[n / kCount][n % kCount];
    }
  }

  // As [weights, chunks, teams, ranks], with zeros for the weight that is not the thread's.
  constexpr uint32_t kChunk = own.kChunk, kChunks = kHeads * kCount / kChunk;
  using Chunk = typename State<Thread>::Chunk;
  Chunk* const all = SharedMemory<Chunk>() + at.rank;
  const auto chunks_of = [&](uint32_t which, uint32_t n) {
    return all + (which * kChunks + n / kChunk) * teams * size;
  };
  __syncthreads();
#pragma unroll
  for (uint32_t n = 0; n < kHeads * kCount && takes_part; n += kChunk) {
    const Chunk chunk = Chunk::Rounded(own[n / kCount] + n % kCount);
    for (int which = 0; which < kWeightedParts; ++which) {
      chunks_of(which, n)[at.team * size] = which == at.part ? chunk : Chunk{};
    }
  }
  __syncthreads();
  if (!takes_part) return;

  const int64_t row = section.pieces.Quotient(at.block);
  const uint32_t held = (section.spans_heads ? at.heads : 1) * kCount;
#pragma unroll 1
  for (uint32_t job = at.team; job < kWeightedParts * held / kChunk; job += teams) {
    const uint32_t which = job % kWeightedParts, n = job / kWeightedParts * kChunk;
    const Part& part = thread.work.parts[which];
    if (!part.weight || !section.Has(which)) continue;
    Chunk sum{};
#pragma unroll 8
    for (uint32_t team = 0; team < teams; ++team) {
      const Chunk chunk = chunks_of(which, n)[team * size];
      for (int i = 0; i < kChunk; ++i) sum.elements[i] += chunk[i];
    }
    const uint32_t start = n % kCount < kWidth ? thread.in_x.first : thread.in_x.second;
    float* const head =
        rows.of_part[which] + row * part.NormSize() + thread.WeightStart(n / kCount);
    Store(Settled(head + start + n % kWidth), sum);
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
  using OwnState = State<Thread>;
  constexpr int kHeads = Thread::kHeads, kCount = Thread::kCount, kChunk = OwnState::kChunk;

  // Locate.
  const Thread thread(work, tiling);
  const Part& part = thread.part;
  const StepBytes& one_step = tiling.one_step[thread.at.part];
  T* result_row = thread.RowIn(part.x_gradient, thread.token);
  NormFeed<Thread> feed(thread);
  NormAngles<Listed> angles(thread, thread.token);
  Token last;
  const bool overhangs = !thread.Locate(tiling.steps - 1, last);
  const uint32_t own_steps = Pinned(thread.has_token ? tiling.steps - overhangs : 0);
  const auto prefetch = [&](const StepBytes& ahead) {
    feed.Prefetch(ahead);
    angles.Prefetch(ahead);
  };

  // Read the weights, while the first data is on its way.
  OwnState in_registers[2];
  OwnState* const in_shared =
      SharedMemory<OwnState>(tiling.states_start + threadIdx.x * OwnState::kSharedBytes);
  OwnState& weights = (OwnState::kShared > 0 ? in_shared : in_registers)[0];
  OwnState& weight_sums = (OwnState::kShared > 1 ? in_shared : in_registers)[1];
  AwaitEarlierKernels(/*admits_next=*/false);
  if (pieces.is_first_pass && thread.HasNothingToSum()) return;
  feed.Stage();
  prefetch({});
#pragma unroll
  for (int h = 0; h < weights.kHeads; ++h) {
    float values[kCount];
    thread.ReadWeights(values, h < thread.at.heads ? h : 0);
    for (int i = 0; i < kCount; ++i) {
      weights[h][i] = values[i];
      weight_sums[h][i] = 0;
    }
  }

#pragma unroll 1
  for (uint32_t step = 0; step < tiling.steps; ++step) {
    const bool has_token = step < own_steps, has_next = step + 1 < own_steps;
    const auto holds = [&](int h) { return has_token && (h == 0 || h < thread.at.heads); };
    const bool prefetches = step < tiling.prefetching_steps;

    // Load. The zeros tell the compiler that the last step's values need no registers now. L1
    // answers in order, so the tables go before the next step's data.
    Data gradient[kHeads] = {}, x[kHeads] = {};
    typename NormAngles<Listed>::Coefficients coefficients;
    if (NormFeed<Thread>::kIsStaged && tiling.is_in_lockstep) __syncthreads();
    feed.Take(gradient, x);
    angles.Load(coefficients);
    if (has_next) {
      feed.Move(one_step);
      angles.Move(one_step);
      feed.Stage();
    }
    angles.Prepare(step);
    if (!Thread::kHasCells) __syncwarp();  // Else ptxas moves those loads into the branch below.
    if (Thread::kHasCells && prefetches) prefetch(tiling.to_prefetch[thread.at.part]);

    // Rotate back. Widened before the branch, a gradient that is not staged would be awaited before
    // the tables are asked for.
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
      const float along = thread.SumOf([&](int i) { return u[h][i] * weights[h][i] * x[h][i]; });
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
        const auto own_weights = Load<kChunk>(weights[h] + first);
        auto terms = Load<kChunk>(weight_sums[h] + first);
#pragma unroll
        for (int n = 0, i = first; n < kChunk; ++n, ++i) {
          const float scaled = factor * u[h][i];
          values[i] = scaled * own_weights[n] - along_x * x[h][i];
          terms.elements[n] += scaled * x[h][i];
        }
        Store(weight_sums[h] + first, terms);
      }
      Data::Rounded(values).Write(head, thread.in_x, strides.element);
    });
    result_row = Moved(result_row, one_step.x_gradient);
  }

  // Admitted at the start, the next kernel's blocks would crowd onto whichever multiprocessors have
  // room first.
  AdmitNextKernel();
  if (!rows.of_part[0] || pieces.is_first_pass) return;

  // Unless registers are plenty, the thread finds its place again: the loop need not keep it.
  if constexpr (OwnState::kShared == 0 && NormFeed<Thread>::kIsStaged) {
    StoreWeightRows(thread, weight_sums, rows);
  } else {
    StoreWeightRows(Thread(work, tiling, Pinned(threadIdx.x)), weight_sums, rows);
  }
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
