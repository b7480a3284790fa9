// The scores and the output are [batch, heads, queries, keys], and the mask broadcasts to that:
//
//   out[row, k] = dropout(exp(z[k] - max(z)) / sum(exp(z - max(z)))), z = scores[row] * scale +
//   mask
//
// kernels/softmax.h has the formulas of backward. Threads take ranges of rows.
#include "custom_ops/kernels/softmax.h"

#include <algorithm>
#include <cfloat>

#include "custom_ops/kernels/cpu/floats.h"
#include "custom_ops/kernels/cpu/runtime.h"

namespace fused_rope::cpu {
namespace {

// The mask's gradient is summed in at least this many runs of rows, however many threads there are.
constexpr int64_t kMinRuns = 64;

float Choose(bool condition, float if_true, float if_false) {
  return BitCast<float>(Select(condition, BitCast<uint32_t>(if_true), BitCast<uint32_t>(if_false)));
}

// For x <= 0, and zero where the result would not be a normal number. Unlike libm's, it vectorises.
float Exp(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = M_LN2 - kLn2High;
  const float shifted = x * static_cast<float>(M_LOG2E) + kRounder, twos = shifted - kRounder;
  const float rest = x - twos * kLn2High - twos * kLn2Low;
  float series = 1;
  FUSED_ROPE_UNROLL
  for (int n = 7; n > 0; --n) series = 1 + series * (rest * (1.0f / n));
  return Choose(x < -87, 0, series * BitCast<float>((BitCast<uint32_t>(shifted) + 127) << 23));
}

RowIndex RowAt(uint32_t number, RowIndex extents) {
  return {number / extents.query / extents.head, number / extents.query % extents.head,
          number % extents.query};
}

DType MaskDType(const SoftmaxParams& params) {
  return params.mask.kind == MaskKind::kWide ? DType::kFloat32 : params.dtype;
}

// One thread's work, a row at a time.
class Worker {
 public:
  Worker(const SoftmaxParams& params, uint64_t seed)
      : params_(params),
        seed_(seed),
        values_(params.keys),
        others_(params.keys),
        kept_(CeilDiv<uint32_t>(params.keys, kKeysPerDraw)) {}

  void Forward(RowIndex row) {
    Normalise(row);
    Drop(row, values_);
    Store(row);
  }

  // Also adds the gradient of the logits to `sums`, unless that is null.
  void Backward(RowIndex row, float* sums) {
    Normalise(row);
    Load(params_.gradient, row, others_);
    Drop(row, others_);
    for (size_t i = 0; i < values_.size(); ++i) {  // Infinity at a masked key would spoil the row.
      others_[i] = Choose(values_[i] == 0, 0, others_[i]);
    }
    const float mean = SumOfProducts(values_.data(), others_.data(), values_.size());
    const float scale = params_.scale;
    for (size_t i = 0; i < values_.size(); ++i) values_[i] *= others_[i] - mean;
    for (size_t i = 0; sums && i < values_.size(); ++i) sums[i] += values_[i];
    for (float& value : values_) value *= scale;
    Store(row);
  }

 private:
  int64_t StartOf(RowIndex row) const {
    return int64_t{RowNumber(row, params_.extents)} * params_.keys;
  }

  void Load(const void* from, RowIndex row, Floats& to) const {
    Widen(params_.dtype, from, StartOf(row), to.data(), to.size());
  }
  void Store(RowIndex row) const {
    Narrow(params_.dtype, values_.data(), values_.size(), params_.out, StartOf(row));
  }

  // Leaves the row's softmax in values_.
  void Normalise(RowIndex row) {
    Load(params_.scores, row, values_);
    ReadMask(row);
    const float scale = params_.scale;
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = values_[i] * scale + others_[i];
    if (params_.mask.kind == MaskKind::kBoolean) {  // A masked key is hidden even if it is NaN.
      for (size_t i = 0; i < values_.size(); ++i) {
        values_[i] = Choose(others_[i] == 0, values_[i], -INFINITY);
      }
    }
    std::fill(values_.begin() + params_.VisibleKeys(params_.PlaceOf(row)), values_.end(),
              -INFINITY);

    const auto value = [&](size_t i) { return values_[i]; };
    const auto higher = [](float a, float b) { return b > a ? b : a; };
    const float max = Reduce(values_.size(), -FLT_MAX, value, higher);
    for (float& each : values_) each = Exp(each - max);
    const float sum = Reduce(values_.size(), 0, value, std::plus{});
    const float inverse = sum == 0 ? 0 : 1 / sum;
    for (float& each : values_) each *= inverse;
  }

  // Leaves the row's mask in others_, as numbers to add. One of a single key holds for all keys.
  void ReadMask(RowIndex row) {
    const Mask& mask = params_.mask;
    if (mask.kind == MaskKind::kNone) return std::fill(others_.begin(), others_.end(), 0);
    if (mask.kind == MaskKind::kBoolean) {
      const uint8_t* keeps = static_cast<const uint8_t*>(mask.data) + mask.OffsetOf(row);
      for (size_t i = 0; i < mask.keys; ++i) others_[i] = Choose(keeps[i], 0, -INFINITY);
    } else {
      Widen(MaskDType(params_), mask.data, mask.OffsetOf(row), others_.data(), mask.keys);
    }
    if (mask.keys == 1) std::fill(others_.begin() + 1, others_.end(), others_[0]);
  }

  void Drop(RowIndex row, Floats& values) {
    const Dropout dropout = params_.dropout;
    if (!dropout.active) return;
    const RowPlace place = params_.PlaceOf(row);
    const uint64_t seed = seed_;
    for (size_t i = 0; i < kept_.size(); ++i) kept_[i] = dropout.Kept(seed, place, i);
    const auto drop = [&](size_t draw, size_t count) {
      float* const group = values.data() + draw * kKeysPerDraw;
      const uint32_t kept = kept_[draw];
#pragma GCC unroll 1
      for (uint32_t i = 0; i < count; ++i) {
        group[i] = Choose(kept >> i & 1, group[i] * dropout.boost, 0);
      }
    };
    const size_t whole = values.size() / kKeysPerDraw;
    for (size_t draw = 0; draw < whole; ++draw) drop(draw, kKeysPerDraw);
    if (whole < kept_.size()) drop(whole, values.size() % kKeysPerDraw);
  }

  const SoftmaxParams& params_;
  const uint64_t seed_;
  Floats values_;
  Floats others_;               // The row's mask, and in backward then the output's gradient.
  std::vector<uint32_t> kept_;  // A bit for each key that dropout keeps.
};

template <typename Body>
void ForEachRow(const SoftmaxParams& params, uint64_t seed, const Body& body) {
  ParallelFor(params.extents.Product(), params.keys * sizeof(float),
              [&](int64_t begin, int64_t end) {
                Worker worker(params, seed);
                for (int64_t row = begin; row < end; ++row)
                  body(worker, RowAt(row, params.extents));
              });
}

// A thread takes runs of rows that share a row of the mask, and so has their sums to itself.
void BackwardWithMask(const SoftmaxParams& params, const Scratch& scratch) {
  const RowIndex sharing = params.Sharing();
  const int64_t mask_rows = params.mask.extents.Product(), sharers = sharing.Product();
  const int64_t keys = params.keys, runs = std::min(sharers, CeilDiv(kMinRuns, mask_rows));
  const auto store = [&](const Floats& sums, int64_t row) {
    Narrow(MaskDType(params), sums.data(), keys, params.mask_gradient, row * keys);
  };
  float* const partials = runs > 1 ? scratch(mask_rows * runs * keys) : nullptr;

  const int64_t run_bytes = sharers / runs * keys * sizeof(float);
  ParallelFor(mask_rows * runs, run_bytes, [&](int64_t begin, int64_t end) {
    Worker worker(params, *params.saved_seed);
    Floats sums;
    for (int64_t item = begin; item < end; ++item) {
      const RowIndex first = RowAt(item / runs, params.mask.extents);
      const int64_t run = item % runs;
      sums.assign(keys, 0);
      for (int64_t i = sharers * run / runs; i < sharers * (run + 1) / runs; ++i) {
        worker.Backward(first + RowAt(i, sharing), sums.data());
      }
      partials ? Narrow<float>(sums.data(), keys, partials, item * keys) : store(sums, item);
    }
  });
  for (int64_t row = 0; partials && row < mask_rows; ++row) {
    Floats sums(keys);
    for (int64_t item = row * runs; item < (row + 1) * runs; ++item) {
      for (int64_t i = 0; i < keys; ++i) sums[i] += partials[item * keys + i];
    }
    store(sums, row);
  }
}

}  // namespace

void Softmax(const SoftmaxParams& params) {
  if (params.saved_seed) *params.saved_seed = params.seed;
  ForEachRow(params, params.seed, [](Worker& worker, RowIndex row) { worker.Forward(row); });
}

void SoftmaxBackward(const SoftmaxParams& params, const Scratch& scratch) {
  if (params.mask_gradient) return BackwardWithMask(params, scratch);
  ForEachRow(params, *params.saved_seed,
             [](Worker& worker, RowIndex row) { worker.Backward(row, nullptr); });
}

}  // namespace fused_rope::cpu
