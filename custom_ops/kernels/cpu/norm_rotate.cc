// cuda/norm_rotate_backward.cu has the formulas of backward.
#include "custom_ops/kernels/norm_rotate.h"

#include <algorithm>
#include <array>

#include "custom_ops/kernels/cpu/coefficients.h"
#include "custom_ops/kernels/cpu/floats.h"
#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

// Weight gradients are summed in this many runs of tokens, however many threads there are.
constexpr int64_t kMaxRuns = 64;

float MeanOfProducts(const Floats& a, const Floats& b) { return SumOfProducts(a, b) / a.size(); }

// What is normalised together: one head, or all of a part's heads of one token.
struct Unit {
  int which;
  const Part& part;
  Token token;
  int first_head;
  int heads;
};

// One thread's work on a run of tokens.
template <typename T, Pairing kPairing>
class Worker {
 public:
  Worker(const NormRotateParams& params, const std::vector<double>& frequencies)
      : params_(params),
        coefficients_(params.angles, frequencies, params.rotary_dim / 2),
        window_(params.rotary_dim) {
    for (int i = 0; i < kMaxParts; ++i) {
      const Part& part = params.parts[i];
      weights_[i].assign(part.WeightSize(), 1);
      if (!part.weight) continue;
      part.weight_is_wide ? Widen<float>(part.weight, 0, weights_[i])
                          : Widen<T>(part.weight, 0, weights_[i]);
      for (float& weight : weights_[i]) weight += params.weight_offset;
    }
  }

  void Forward(int64_t begin, int64_t end) {
    ForEachUnit(begin, end, false, [&](Unit unit, float inverse_rms) {
      const Destination& y = unit.part.y;
      if (y.is_paged) {
        const int64_t slot = params_.paging.SlotOf(unit.token);
        if (!params_.paging.Holds(slot)) return;
        unit.token = params_.paging.RowOf(slot);
      }
      const float factor = unit.part.scale * inverse_rms;
      for (size_t i = 0; i < x_.size(); ++i) x_[i] = x_[i] * factor * weights_[unit.which][i];
      Rotate(unit, x_, false);
      y.is_float8 ? Write<Float8>(unit, x_, y.data, y.strides)
                  : Write<T>(unit, x_, y.data, y.strides);
    });
  }

  // Adds to `partials`.
  void Backward(int64_t begin, int64_t end, float* partials) {
    ForEachUnit(begin, end, true, [&](const Unit& unit, float inverse_rms) {
      const Part& part = unit.part;
      const size_t size = x_.size();
      Read(unit, part.y.data, part.y.strides, u_);
      Rotate(unit, u_, true);
      const float factor = part.scale * inverse_rms;
      weighted_.resize(size);
      for (size_t i = 0; i < size; ++i) weighted_[i] = factor * u_[i] * weights_[unit.which][i];
      if (part.norm != Norm::kNone) {
        const float along_x = MeanOfProducts(weighted_, x_) * inverse_rms * inverse_rms;
        for (size_t i = 0; i < size; ++i) weighted_[i] -= along_x * x_[i];
      }
      Write<T>(unit, weighted_, part.x_gradient, part.x_gradient_strides);
      if (!part.weight) return;
      float* sums = partials + params_.PartialsStart(unit.which);
      for (size_t i = 0; i < size; ++i) sums[i] += factor * u_[i] * x_[i];
    });
  }

 private:
  // Calls `body` with the unit in x_.
  template <typename Body>
  void ForEachUnit(int64_t begin, int64_t end, bool transposed, Body&& body) {
    for (int64_t index = begin; index < end; ++index) {
      const Token token = TokenAt(params_, index);
      coefficients_.MoveTo(token, transposed);
      for (int which = 0; which < kMaxParts; ++which) {
        const Part& part = params_.parts[which];
        const int heads = part.norm == Norm::kAcrossHeads ? part.heads : 1;
        for (int head = 0; head < part.heads; head += heads) {
          const Unit unit{which, part, token, head, heads};
          Read(unit, part.x, part.x_strides, x_);
          const bool normalises = part.norm != Norm::kNone;
          body(unit, normalises ? 1 / std::sqrt(MeanOfProducts(x_, x_) + params_.eps) : 1);
        }
      }
    }
  }

  static int64_t OffsetOf(const Unit& unit, int head, const GroupedStrides& strides) {
    return strides.OfToken(unit.token) +
           strides.OfHead(unit.first_head + head, unit.part.heads_per_group);
  }

  static void Read(const Unit& unit, const void* from, const GroupedStrides& strides, Floats& to) {
    const int width = unit.part.width;
    to.resize(unit.heads * width);
    for (int i = 0; i < unit.heads; ++i) {
      WidenStrided<T>(from, OffsetOf(unit, i, strides), strides.element, &to[i * width], width);
    }
  }

  template <typename To>
  static void Write(const Unit& unit, const Floats& from, void* to, const GroupedStrides& strides) {
    const int width = unit.part.width;
    for (int i = 0; i < unit.heads; ++i) {
      NarrowStrided<To>(&from[i * width], width, to, OffsetOf(unit, i, strides), strides.element);
    }
  }

  void Rotate(const Unit& unit, Floats& values, bool transposed) {
    for (int i = 0; unit.part.rotates && i < unit.heads; ++i) {
      float* window = &values[i * params_.head_dim + params_.rotary_start];
      const bool reorders = params_.from_adjacent;  // Which cannot be done in place.
      if (reorders) std::copy_n(window, window_.size(), window_.data());
      coefficients_.Apply(reorders ? window_.data() : window, window, reorders, transposed);
    }
  }

  const NormRotateParams& params_;
  Coefficients<T, kPairing> coefficients_;
  std::array<Floats, kMaxParts> weights_;
  Floats x_, u_, weighted_, window_;
};

// Calls `body` with the TypeTags of the data and of its Worker.
template <typename Body>
void WithWorker(const NormRotateParams& params, Body&& body) {
  DispatchUpToFloat32<Float16, BFloat16>(params.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    params.pairing == Pairing::kHalf ? body(tag, TypeTag<Worker<T, Pairing::kHalf>>{})
                                     : body(tag, TypeTag<Worker<T, Pairing::kAdjacent>>{});
  });
}

int64_t TokenBytes(const NormRotateParams& params) {
  int64_t elements = 0;
  for (const Part& part : params.parts) elements += int64_t{part.heads} * part.width;
  return elements * sizeof(float);
}

}  // namespace

void NormRotate(const NormRotateParams& params) {
  const std::vector<double> frequencies = FrequenciesOf(params.angles, params.rotary_dim / 2);
  WithWorker(params, [&](auto, auto worker) {
    ParallelFor(params.batch * params.seq, TokenBytes(params), [&](int64_t begin, int64_t end) {
      typename decltype(worker)::Type(params, frequencies).Forward(begin, end);
    });
  });
}

void NormRotateBackward(const NormRotateParams& params, const Scratch& scratch) {
  const std::vector<double> frequencies = FrequenciesOf(params.angles, params.rotary_dim / 2);
  const int64_t tokens = params.batch * params.seq, runs = std::min(tokens, kMaxRuns);
  const int64_t run_size = params.HasWeights() ? params.PartialsSize() : 0;
  float* partials = scratch(runs * run_size);
  std::fill_n(partials, runs * run_size, 0);
  WithWorker(params, [&](auto data, auto worker_type) {
    ParallelFor(runs, tokens / runs * TokenBytes(params), [&](int64_t begin, int64_t end) {
      typename decltype(worker_type)::Type worker(params, frequencies);
      for (int64_t run = begin; run < end; ++run) {
        worker.Backward(tokens * run / runs, tokens * (run + 1) / runs, partials + run * run_size);
      }
    });
    for (int which = 0; which < kWeightedParts; ++which) {
      const Part& part = params.parts[which];
      if (!part.weight) continue;
      Floats sum(part.WeightSize());
      for (int64_t run = 0; run < runs; ++run) {
        const float* partial = partials + run * run_size + params.PartialsStart(which);
        for (size_t i = 0; i < sum.size(); ++i) sum[i] += partial[i];
      }
      using T = typename decltype(data)::Type;
      part.weight_is_wide ? Narrow<float>(sum, part.weight_gradient, 0)
                          : Narrow<T>(sum, part.weight_gradient, 0);
    }
  });
}

}  // namespace fused_rope::cpu
