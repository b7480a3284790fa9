// Each part's x and y are [batch, seq, heads, width]. A unit is what is normalised together: one
// head, or all of a part's heads of one token. With r = 1 / sqrt(mean(x * x) + eps) over the unit:
//
//   y[i] = rotate(x * r * scale * weight)[i]
//
// In backward, with u = r * scale * (the transposed rotation of y's gradient):
//
//   x's gradient[i] = u[i] * weight[i] - x[i] * r * r * mean(u * weight * x)
//   the weight's gradient[i] = the sum over all units of u[i] * x[i]
//
// Threads take ranges of tokens.
#include <array>
#include <cmath>

#include "custom_ops/kernels/cpu/coefficients.h"
#include "custom_ops/kernels/cpu/floats.h"
#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

// Weight gradients are summed in this many runs of tokens, however many threads there are.
constexpr int64_t kMaxRuns = 64;

// For each part with a weight, its gradient's sums over one run.
using RunSums = std::array<float*, kWeightedParts>;

float MeanOfProducts(const float* a, const float* b, size_t size) {
  return SumOfProducts(a, b, size) / size;
}

DType WeightDType(const Work& work, const Part& part) {
  return part.weight_is_wide ? DType::kFloat32 : work.dtype;
}

struct Unit {
  int which;  // Of the parts.
  const Part& part;
  Token token;
  int first_head;
  int heads;
  size_t size;

  int64_t OffsetOf(int head, const Strides& strides) const {
    return strides.OfToken(token) + strides.OfHead(first_head + head, part.heads_per_group);
  }
};

// One thread's work on a run of tokens.
template <typename T>
class Worker {
 public:
  Worker(const Work& work, const std::vector<double>& frequencies, bool is_backward)
      : work_(work), coefficients_(work, frequencies, is_backward), window_(work.rotary_dim) {
    size_t largest = 0;
    for (int i = 0; i < kMaxParts; ++i) {
      const Part& part = work.parts[i];
      Floats& weights = weights_[i] = Floats(part.NormSize(), 1);
      largest = std::max(largest, weights.size());
      if (!part.weight) continue;
      Widen(WeightDType(work, part), part.weight, 0, weights.data(), weights.size());
      for (float& weight : weights) weight += work.weight_offset;
    }
    x_ = Floats(largest);
    if (is_backward) gradient_ = x_gradient_ = x_;
  }

  void Forward(int64_t begin, int64_t end) {
    ForEachUnit(begin, end, [&](Unit unit, float inverse_rms) {
      const Part& part = unit.part;
      if (part.y_is_paged) {
        const int64_t slot = work_.paging.SlotOf(unit.token);
        if (!work_.paging.Holds(slot)) return;
        unit.token = work_.paging.RowOf(slot);
      }
      const float factor = part.scale * inverse_rms;
      const float* weights = weights_[unit.which].data();
      if (part.weight) {
#pragma GCC ivdep
        for (size_t i = 0; i < unit.size; ++i) x_[i] = x_[i] * factor * weights[i];
      } else if (factor != 1) {
        for (size_t i = 0; i < unit.size; ++i) x_[i] *= factor;
      }
      Rotate(unit, x_);
      Store(unit, x_, part.y, part.y_is_float8);
    });
  }

  void Backward(int64_t begin, int64_t end, const RunSums& sums) {
    ForEachUnit(begin, end, [&](const Unit& unit, float inverse_rms) {
      const Part& part = unit.part;
      Load(unit, part.y, gradient_);
      Rotate(unit, gradient_);
      const float factor = part.scale * inverse_rms;
      const float *x = x_.data(), *gradient = gradient_.data();
      float* const result = x_gradient_.data();
      const float* weights = weights_[unit.which].data();
#pragma GCC ivdep
      for (size_t i = 0; i < unit.size; ++i) result[i] = factor * gradient[i] * weights[i];
      if (part.norm != Norm::kNone) {
        const float along_x = MeanOfProducts(result, x, unit.size) * inverse_rms * inverse_rms;
#pragma GCC ivdep
        for (size_t i = 0; i < unit.size; ++i) result[i] -= along_x * x[i];
      }
      Store(unit, x_gradient_, part.x_gradient, false);
      if (!part.weight) return;
#pragma GCC ivdep
      for (size_t i = 0; i < unit.size; ++i) sums[unit.which][i] += factor * gradient[i] * x[i];
    });
  }

 private:
  // Loads each unit into x_, and calls `body` with it and its r.
  template <typename Body>
  void ForEachUnit(int64_t begin, int64_t end, Body&& body) {
    for (int64_t index = begin; index < end; ++index) {
      const Token token = TokenAt(work_, index);
      coefficients_.MoveTo(token);
      for (int which = 0; which < kMaxParts; ++which) {
        const Part& part = work_.parts[which];
        const int heads = part.norm == Norm::kAcrossHeads ? part.heads : 1;
        for (int head = 0; head < part.heads; head += heads) {
          const Unit unit{which, part, token, head, heads, weights_[which].size()};
          Load(unit, part.x, x_);
          body(unit, part.norm == Norm::kNone ? 1 : InverseRms(unit));
        }
      }
    }
  }

  float InverseRms(const Unit& unit) const {
    return 1 / std::sqrt(MeanOfProducts(x_.data(), x_.data(), unit.size) + work_.eps);
  }

  void Load(const Unit& unit, const View& from, Floats& to) const {
    const int width = unit.part.width;
    for (int i = 0; i < unit.heads; ++i) {
      Widen<T>(from.data, unit.OffsetOf(i, from.strides), &to[i * width], width,
               from.strides.element);
    }
  }

  void Rotate(const Unit& unit, Floats& values) {
    for (int i = 0; unit.part.rotates && i < unit.heads; ++i) {
      float* window = &values[i * work_.head_dim + work_.rotary_start];
      const bool reorders = work_.from_adjacent;  // That cannot be done in place.
      if (reorders) std::copy_n(window, window_.size(), window_.data());
      coefficients_.Apply(reorders ? window_.data() : window, window);
    }
  }

  void Store(const Unit& unit, const Floats& from, const View& to, bool as_float8) const {
    const int width = unit.part.width;
    for (int i = 0; i < unit.heads; ++i) {
      const int64_t offset = unit.OffsetOf(i, to.strides), step = to.strides.element;
      as_float8 ? Narrow<Float8>(&from[i * width], width, to.data, offset, step)
                : Narrow<T>(&from[i * width], width, to.data, offset, step);
    }
  }

  const Work& work_;
  Coefficients<float> coefficients_;
  std::array<Floats, kMaxParts> weights_;  // Ones where a part has none.
  Floats x_, gradient_, x_gradient_, window_;
};

int64_t TokenBytes(const Work& work) {
  int64_t elements = 0;
  for (const Part& part : work.parts) elements += int64_t{part.heads} * part.width;
  return elements * sizeof(float);
}

}  // namespace

void NormRotate(const Work& work) {
  const std::vector<double> frequencies = FrequenciesOf(work);
  DispatchUpToFloat32<Float16, BFloat16>(work.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    ParallelFor(work.batch * work.seq, TokenBytes(work), [&](int64_t begin, int64_t end) {
      Worker<T>(work, frequencies, /*is_backward=*/false).Forward(begin, end);
    });
  });
}

void NormRotateBackward(const Work& work, const Scratch& scratch) {
  const std::vector<double> frequencies = FrequenciesOf(work);
  const int64_t tokens = work.batch * work.seq, runs = std::min(tokens, kMaxRuns);

  // Each run gets sums of its own, with those of both weights side by side.
  const auto size_of = [](const Part& part) { return part.weight ? part.NormSize() : 0; };
  const int64_t first_size = size_of(work.parts[0]), run_size = first_size + size_of(work.parts[1]);
  float* const partials = scratch(runs * run_size);
  std::fill_n(partials, runs * run_size, 0);
  const auto sums_of = [&](int64_t run) {
    return RunSums{partials + run * run_size, partials + run * run_size + first_size};
  };
  DispatchUpToFloat32<Float16, BFloat16>(work.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    ParallelFor(runs, tokens / runs * TokenBytes(work), [&](int64_t begin, int64_t end) {
      Worker<T> worker(work, frequencies, /*is_backward=*/true);
      for (int64_t run = begin; run < end; ++run) {
        worker.Backward(tokens * run / runs, tokens * (run + 1) / runs, sums_of(run));
      }
    });
  });

  // Add up the runs, in order.
  for (int which = 0; which < kWeightedParts; ++which) {
    const Part& part = work.parts[which];
    if (!part.weight) continue;
    Floats sum(part.NormSize());
    for (int64_t run = 0; run < runs; ++run) {
      const float* partial = sums_of(run)[which];
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += partial[i];
    }
    Narrow(WeightDType(work, part), sum.data(), sum.size(), part.weight_gradient, 0);
  }
}

}  // namespace fused_rope::cpu
