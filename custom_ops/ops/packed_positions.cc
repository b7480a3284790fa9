// Each packed token's position. The input `tokens` is empty, with the number of tokens as its first
// extent, which lets a static program leave that number open.
#include "custom_ops/core/op.h"

namespace fused_rope {
namespace {

void CheckBounds(const PackedPositionsParams& params) {
  Require(params.Bound(0) == 0, "cu_seqlens must start at 0, got ", params.Bound(0));
  for (int64_t i = 1; i <= params.sequences; ++i) {
    Require(params.Bound(i) >= params.Bound(i - 1), "cu_seqlens must not decrease, got ",
            params.Bound(i), " after ", params.Bound(i - 1));
  }
  Require(params.Bound(params.sequences) <= params.tokens, "cu_seqlens must end at num_tokens, ",
          params.tokens, ", or before, got ", params.Bound(params.sequences));
}

class PackedPositions : public Op {
 public:
  void CheckShapes(const Inputs& inputs) const override {
    const Shape &bounds = inputs[0].shape, &tokens = inputs[1].shape;
    Require(bounds.rank() == 1 && bounds[0] != 0,
            "cu_seqlens must have shape [sequences + 1], got ", bounds);
    Require(tokens.rank() > 0 && tokens[0] <= kMaxTokens, "num_tokens must be at most ",
            kMaxTokens);
  }
  void CheckDTypes(const Inputs& inputs) const override { RequireInteger(inputs[0]); }

  Shapes OutputShapes(const Inputs& inputs) const override {
    return {Shape{common::DDim{inputs[1].shape[0]}}};
  }
  DTypes OutputDTypes(DataType) const override { return {DataType::INT64}; }
  Alignment Align(const Inputs&) const override { return {{{}, {}}, {Alignment::Labels{}}}; }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    const Tensor &bounds = inputs[0], &positions = outputs[0];
    const PackedPositionsParams params{DataOf(bounds), bounds.dtype() == DataType::INT64,
                                       bounds.numel() - 1, static_cast<int64_t*>(DataOf(positions)),
                                       positions.numel()};
    if (!device.is_gpu()) CheckBounds(params);  // Reading them on a GPU would make the host wait.
    if (params.tokens > 0) device.Run(params);
  }
};

[[maybe_unused]] const bool kDefined = Define<PackedPositions>(
    {"fused_rope_packed_positions", {}, {"cu_seqlens", "tokens"}, {"positions"}});

}  // namespace
}  // namespace fused_rope
