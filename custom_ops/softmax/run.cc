#include "custom_ops/softmax/run.h"

#include "custom_ops/device.h"
#include "custom_ops/errors.h"

namespace fused_rope {
namespace {

using phi::DataType;

Mask CheckedMask(const Tensor& scores, const Tensor* mask) {
  if (!mask) return {MaskKind::kNone, nullptr, {1, 1, 1}, static_cast<uint32_t>(scores.dims()[3])};
  RequireOnDeviceOf(scores, "scores", *mask, "mask");
  const DataType dtype = mask->dtype();
  Require<TypeError>(
      dtype == DataType::BOOL || dtype == DataType::FLOAT32 || dtype == scores.dtype(),
      "mask must be bool, float32 or have the dtype of scores, ", scores.dtype(), ", got ", dtype);
  const auto extent = [&](int dim) -> uint32_t {
    return MaskDimAlong({mask->dims()}, dim) < 0 ? 1 : scores.dims()[dim];
  };
  const MaskKind kind = dtype == DataType::BOOL   ? MaskKind::kBoolean
                        : dtype == scores.dtype() ? MaskKind::kAdditive
                                                  : MaskKind::kWide;
  return {kind, DataOf(*mask), {extent(0), extent(1), extent(2)}, extent(3)};
}

const int64_t* CheckedIds(const std::vector<Tensor>& inputs, SoftmaxInput which) {
  const Tensor* ids = IfPresent(inputs[which]);
  if (!ids) return nullptr;
  const char* name = kSoftmaxInputNames[which];
  RequireOnDeviceOf(inputs[kScores], "scores", *ids, name);
  Require<TypeError>(ids->dtype() == DataType::INT64, name, " must be int64, got ", ids->dtype());
  return static_cast<const int64_t*>(DataOf(*ids));
}

// Everything but the seed, the gradients and where the results go.
SoftmaxParams CheckedParams(const std::vector<Tensor>& inputs, const SoftmaxOptions& options) {
  CheckSoftmaxShapes(ShapesOf(inputs));
  const Tensor& scores = inputs[kScores];
  RequireOnDeviceOf(scores, "scores", scores, "scores");
  const auto extent = [&](int dim) -> uint32_t { return scores.dims()[dim]; };
  SoftmaxParams params{};
  params.dtype = DTypeUpToFloat32(scores, "scores");
  params.extents = {extent(0), extent(1), extent(2)};
  params.keys = extent(3);
  params.scores = DataOf(scores);
  params.mask = CheckedMask(scores, IfPresent(inputs[kMask]));
  params.scale = options.scale;
  params.causal = options.causal;
  params.dropout = Dropout::Of(options.p);
  params.batch_ids = CheckedIds(inputs, kBatchIds);
  params.head_ids = CheckedIds(inputs, kHeadIds);
  params.later_queries = CheckedIds(inputs, kLaterQueries);
  return params;
}

}  // namespace

std::vector<Tensor> SoftmaxForward(const std::vector<Tensor>& inputs, const SoftmaxOptions& options,
                                   bool saves_seed) {
  SoftmaxParams params = CheckedParams(inputs, options);
  const Tensor& scores = inputs[kScores];
  const Device device(scores, "scores");
  if (params.dropout.active) {
    Require(!device.IsCapturing(), "p must be 0 or training False while a CUDA graph is captured: ",
            "every replay would drop the same elements. Got p = ", options.p);
    params.seed = device.DrawSeed();  // Also for an empty shard, to keep in step with the others.
  }
  std::vector<Tensor> outputs{Allocate(scores.dims(), scores.dtype(), scores.place())};
  params.out = outputs[0].data();
  if (saves_seed) {
    outputs.push_back(Allocate({1}, DataType::INT64, scores.place()));
    params.saved_seed = static_cast<uint64_t*>(outputs[1].data());
    if (scores.numel() == 0) device.FillWithZeros(outputs[1]);
  }
  if (scores.numel() > 0) device.Run(params);
  return outputs;
}

std::vector<Tensor> SoftmaxBackward(const std::vector<Tensor>& inputs,
                                    const SoftmaxOptions& options, bool of_mask) {
  SoftmaxParams params = CheckedParams(inputs, options);
  const Tensor &scores = inputs[kScores], &mask = inputs[kMask];
  const Tensor &seed = inputs.at(kSavedSeed), &gradient = inputs.at(kOutGradient);
  Require<TypeError>(!of_mask || (IfPresent(mask) && mask.dtype() != DataType::BOOL),
                     "mask must be additive to get a gradient");
  // What is added to all of a row's keys does not change its softmax.
  const bool mask_matters = scores.numel() > 0 && params.mask.keys > 1;

  const Device device(scores, "scores");
  std::vector<Tensor> outputs{Allocate(scores.dims(), scores.dtype(), scores.place())};
  params.out = outputs[0].data();
  if (of_mask) {
    outputs.push_back(Allocate(mask.dims(), mask.dtype(), scores.place()));
    mask_matters ? void(params.mask_gradient = outputs[1].data())
                 : device.FillWithZeros(outputs[1]);
  }
  if (scores.numel() == 0) return outputs;

  RequireGradientLike(scores, "scores", gradient, {scores.dims()}, "out");
  RequireOnDeviceOf(scores, "scores", seed, "seed");
  Require(seed.dtype() == DataType::INT64 && seed.numel() == 1, "seed must be forward's");
  params.gradient = gradient.data();
  params.saved_seed = static_cast<uint64_t*>(const_cast<void*>(seed.data()));
  device.RunBackward(params, ScratchOn(scores.place()));
  return outputs;
}

}  // namespace fused_rope
