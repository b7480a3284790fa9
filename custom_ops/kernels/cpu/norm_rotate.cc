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

// One thread's work on a run of tokens.
template <typename T, Pairing kPairing>
class Worker {
 public:
  Worker(const NormRotateParams& params, const std::vector<double>& frequencies)
      : params_(params),
        coefficients_(params.angles, frequencies, params.rotary_dim / 2),
        x_(params.head_dim),
        u_(params.head_dim),
        weighted_(params.head_dim) {
    for (int i = 0; i < kMaxParts; ++i) {
      const Part& part = params.parts[i];
      weights_[i].assign(params.head_dim, 1);
      if (part.weight) (part.weight_is_wide ? Widen<float> : Widen<T>)(part.weight, 0, weights_[i]);
    }
  }

  void Forward(int64_t begin, int64_t end) {
    ForEachHead(begin, end, false, [&](int which, int64_t in_y, int64_t, float inverse_rms) {
      const Part& part = params_.parts[which];
      const float factor = params_.scale * inverse_rms;
      for (size_t i = 0; i < x_.size(); ++i) u_[i] = x_[i] * factor * weights_[which][i];
      if (part.rotates) Rotate(u_);
      params_.float8_out ? Narrow<Float8>(u_, part.y, in_y) : Narrow<T>(u_, part.y, in_y);
    });
  }

  // Adds to `partial`, which is [kWeightedParts, head_dim].
  void Backward(int64_t begin, int64_t end, float* partial) {
    ForEachHead(begin, end, true, [&](int which, int64_t in_y, int64_t in_x, float inverse_rms) {
      const Part& part = params_.parts[which];
      const size_t size = x_.size();
      Widen<T>(part.y, in_y, u_);
      if (part.rotates) Rotate(u_);
      const float factor = params_.scale * inverse_rms;
      for (size_t i = 0; i < size; ++i) weighted_[i] = factor * u_[i] * weights_[which][i];
      if (part.normalises) {
        const float along_x = MeanOfProducts(weighted_, x_) * inverse_rms * inverse_rms;
        for (size_t i = 0; i < size; ++i) weighted_[i] -= along_x * x_[i];
      }
      Narrow<T>(weighted_, params_.x_gradient, in_x);
      if (!part.weight) return;
      for (size_t i = 0; i < size; ++i) partial[which * size + i] += factor * u_[i] * x_[i];
    });
  }

 private:
  // Calls `body` with the head in x_.
  template <typename Body>
  void ForEachHead(int64_t begin, int64_t end, bool transposed, Body&& body) {
    for (int64_t index = begin; index < end; ++index) {
      const Token token = TokenAt(params_, index);
      coefficients_.MoveTo(token, transposed);
      for (int which = 0; which < kMaxParts; ++which) {
        const Part& part = params_.parts[which];
        for (int head = 0; head < part.heads; ++head) {
          const auto offset = [&](const GroupedStrides& strides) {
            return strides.OfToken(token) + strides.OfHead(head, part.heads_per_group);
          };
          const int64_t in_x = part.x_start + offset(part.x_strides);
          Widen<T>(params_.x, in_x, x_);
          body(which, offset(part.y_strides), in_x,
               part.normalises ? 1 / std::sqrt(MeanOfProducts(x_, x_) + params_.eps) : 1);
        }
      }
    }
  }

  void Rotate(Floats& values) const {
    float* window = values.data() + params_.rotary_start;
    coefficients_.Apply(window, UnitStep{}, window, UnitStep{});
  }

  const NormRotateParams& params_;
  Coefficients<T, kPairing> coefficients_;
  std::array<Floats, kMaxParts> weights_;
  Floats x_, u_, weighted_;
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
  int64_t heads = 0;
  for (const Part& part : params.parts) heads += part.heads;
  return heads * params.head_dim * sizeof(float);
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
  const int64_t run_size = params.HasWeights() ? kWeightedParts * params.head_dim : 0;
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
      Floats sum(params.head_dim);
      for (int64_t run = 0; run < runs; ++run) {
        const float* partial = partials + run * run_size + which * sum.size();
        for (size_t i = 0; i < sum.size(); ++i) sum[i] += partial[i];
      }
      using T = typename decltype(data)::Type;
      (part.weight_is_wide ? Narrow<float> : Narrow<T>)(sum, part.weight_gradient, 0);
    }
  });
}

}  // namespace fused_rope::cpu
