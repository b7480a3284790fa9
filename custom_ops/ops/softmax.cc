// masked_softmax_dropout. Its two ops differ only in that the second gives its mask a gradient.
#include <cmath>

#include "custom_ops/core/op.h"

namespace fused_rope {
namespace {

constexpr int kRowDims = 3;

enum SoftmaxInput {
  kScores,  // [batch, heads, queries, keys].
  kMask,    // [1 or batch, keys], or four dimensions that broadcast. Optional, as the ids are.
  // For a shard: an int64 vector along each of the first three dimensions, as in RowPlace.
  kFirstIds,
  kSavedSeed = kFirstIds + kRowDims,  // Backward gets dropout's seed after the inputs.
};

// Which of the mask's dimensions runs along this one of the scores, or -1 if it broadcasts.
int MaskDimAlong(const Shape& mask, int dim) {
  const int own = mask.rank() == 4 || dim == 0 ? dim : dim == kRowDims ? 1 : -1;
  return own >= 0 && mask[own] != 1 ? own : -1;
}

Mask MaskOf(const Tensor& scores, const Tensor* mask) {
  if (!mask) return {MaskKind::kNone, nullptr, {1, 1, 1}, static_cast<uint32_t>(scores.dims()[3])};
  const auto extent = [&](int dim) -> uint32_t {
    return MaskDimAlong({mask->dims()}, dim) < 0 ? 1 : scores.dims()[dim];
  };
  const MaskKind kind = mask->dtype() == DataType::BOOL   ? MaskKind::kBoolean
                        : mask->dtype() == scores.dtype() ? MaskKind::kAdditive
                                                          : MaskKind::kWide;
  return {kind, DataOf(*mask), {extent(0), extent(1), extent(2)}, extent(3)};
}

class Softmax : public Op {
 public:
  Attributes DeclareAttributes() override {
    return {{"p", &p_},
            {"scale", &scale_},
            {"causal", &causal_},
            {"is_test", &is_test_},
            {"site", &site_}};
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Shape& scores = inputs[kScores].shape;
    Require(scores.rank() == 4, "scores must be [batch, heads, queries, keys], got shape ", scores);
    double rows = 1;
    for (int dim = 0; dim < kRowDims; ++dim) rows *= std::abs(scores[dim]);
    Require(rows <= kMaxRows && scores[-1] <= kMaxKeys, "scores must have at most ", kMaxRows,
            " rows of ", kMaxKeys, " keys, got shape ", scores);

    if (inputs[kMask].is_given) {
      const Shape& mask = inputs[kMask].shape;
      bool broadcasts = mask.rank() == 2 || mask.rank() == 4;
      for (int dim = 0; broadcasts && dim < scores.rank(); ++dim) {
        const int own = MaskDimAlong(mask, dim);
        broadcasts = own < 0 || MayEqual(mask[own], scores[dim]);
      }
      Require(broadcasts, "mask must be [batch, keys], or have four dimensions that broadcast ",
              "against scores, ", scores, ", got shape ", mask);
    }
    for (int dim = 0; dim < kRowDims; ++dim) {
      const Input& ids = inputs[kFirstIds + dim];
      Require(!ids.is_given || (ids.shape.rank() == 1 && MayEqual(ids.shape[0], scores[dim])),
              ids.name, " must have shape [", scores[dim], "], got ", ids.shape);
    }
  }

  void CheckDTypes(const Inputs& inputs) const override {
    const Input &scores = inputs[kScores], &mask = inputs[kMask];
    RequireUpToFloat32(scores);
    const bool is_additive = mask.dtype == DataType::FLOAT32 || mask.dtype == scores.dtype;
    Require<TypeError>(!mask.is_given || is_additive || mask.dtype == DataType::BOOL,
                       "mask must be bool, float32 or have the dtype of scores, ", scores.dtype,
                       ", got ", mask.dtype);
    Require<TypeError>(is_additive || !MaskIsVariable(), "mask must be additive to get a gradient");
    for (int dim = 0; dim < kRowDims; ++dim) {
      const Input& ids = inputs[kFirstIds + dim];
      Require<TypeError>(!ids.is_given || ids.dtype == DataType::INT64, ids.name,
                         " must be int64, got ", ids.dtype);
    }
  }

  Shapes OutputShapes(const Inputs& inputs) const override {
    return {inputs[kScores].shape, Shape{common::DDim{1}}};
  }
  DTypes OutputDTypes(DataType of_scores) const override { return {of_scores, DataType::INT64}; }

  // Batch, heads and queries may each be sharded if ids tell a shard where it lies. Keys never.
  Alignment Align(const Inputs& inputs) const override {
    std::vector<Alignment::Labels> labels(inputs.size());
    for (int dim = 0; dim < kRowDims; ++dim) {
      if (!inputs[kFirstIds + dim].is_given) continue;
      labels[kScores][dim] = labels[kFirstIds + dim][0] = dim;
      const int in_mask = inputs[kMask].is_given ? MaskDimAlong(inputs[kMask].shape, dim) : -1;
      if (in_mask >= 0) labels[kMask][in_mask] = dim;
    }
    return {labels, {labels[kScores], {}}};
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    SoftmaxParams params = ParamsOf(inputs, outputs[0]);
    if (params.dropout.active) {
      Require(!device.IsCapturing(),
              "p must be 0 or training False while a CUDA graph is captured: ",
              "every replay would drop the same elements. Got p = ", p_);
      params.seed = device.DrawSeed();  // An empty shard draws too, to keep in step with others.
    }
    const bool saves_seed = outputs.size() > 1;
    if (saves_seed) params.saved_seed = static_cast<uint64_t*>(DataOf(outputs[1]));
    if (outputs[0].numel() > 0) return device.Run(params);
    if (saves_seed) device.FillWithZeros(outputs[1]);
  }

  void LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                      const Device& device) const override {
    const Tensor& seed = saved[kSavedSeed];
    Require(HoldsData(seed) && seed.dtype() == DataType::INT64 && seed.numel() == 1 &&
                seed.place() == results[0].place(),
            "seed must be forward's");
    SoftmaxParams params = ParamsOf(saved, results[0]);
    params.gradient = DataOf(gradients[0]);
    params.saved_seed = static_cast<uint64_t*>(DataOf(seed));
    if (MaskIsVariable() && params.mask.keys > 1) {
      params.mask_gradient = DataOf(results[1]);
    } else if (MaskIsVariable()) {  // What is added to all of a row does not change its softmax.
      device.FillWithZeros(results[1]);
    }
    device.RunBackward(params, ScratchOn(results[0].place()));
  }

 private:
  void Parse() override {
    Require(p_ >= 0 && p_ <= 1, "p must be from 0 to 1, got ", p_);
    Require(std::isfinite(scale_), "scale must be finite in float32, got ", scale_);
  }

  bool MaskIsVariable() const { return schema().variables.size() > kMask; }

  // All but the seed and the gradients.
  SoftmaxParams ParamsOf(const Tensors& inputs, const Tensor& out) const {
    const Tensor& scores = inputs[kScores];
    const auto extent = [&](int dim) -> uint32_t { return scores.dims()[dim]; };
    const auto ids = [&](int dim) {
      const Tensor* given = IfGiven(inputs[kFirstIds + dim]);
      return static_cast<const int64_t*>(given ? DataOf(*given) : nullptr);
    };
    SoftmaxParams params{};
    params.dtype = DTypeOf(scores);
    params.extents = {extent(0), extent(1), extent(2)};
    params.keys = extent(3);
    params.scores = DataOf(scores);
    params.mask = MaskOf(scores, IfGiven(inputs[kMask]));
    params.scale = scale_;
    params.causal = causal_;
    params.dropout = Dropout::Of(is_test_ ? 0 : p_);
    params.batch_ids = ids(0);
    params.head_ids = ids(1);
    params.later_queries = ids(2);
    params.out = DataOf(out);
    return params;
  }

  double p_ = 0;  // A float would round its distance from 1.
  float scale_ = 1;
  bool causal_ = false;
  bool is_test_ = false;  // By this name, Paddle turns dropout off in programs made for inference.
  int64_t site_ = 0;      // Unread. It keeps a static program from merging calls with equal inputs.
};

const Names kIds = {"batch_ids" + kOptional, "head_ids" + kOptional, "later_queries" + kOptional};

[[maybe_unused]] const bool kDefined[] = {
    Define<Softmax>({"fused_masked_softmax_dropout",
                     {"scores"},
                     Joined({"mask" + kOptional}, kIds),
                     {"out"},
                     0,
                     {"seed"}}),
    Define<Softmax>(
        {"fused_biased_softmax_dropout", {"scores", "mask"}, kIds, {"out"}, 0, {"seed"}}),
};

}  // namespace
}  // namespace fused_rope
