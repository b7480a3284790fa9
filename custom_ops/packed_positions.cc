// Registers fused_rope_packed_positions. Its input `tokens` is empty, with the number of tokens as
// its first extent, which lets a static program leave that number open. Paddle's default sharding
// rule, which replicates, is the right one.
#include "custom_ops/device.h"
#include "custom_ops/op_boundary.h"
#include "custom_ops/tensors.h"

namespace fused_rope {
namespace {

using phi::DataType;

void CheckBounds(const PackedPositionsParams& params) {
  Require(params.Bound(0) == 0, "cu_seqlens must start at 0, got ", params.Bound(0));
  for (int64_t i = 1; i <= params.sequences; ++i) {
    Require(params.Bound(i) >= params.Bound(i - 1), "cu_seqlens must not decrease, got ",
            params.Bound(i), " after ", params.Bound(i - 1));
  }
  Require(params.Bound(params.sequences) <= params.tokens, "cu_seqlens must end at num_tokens, ",
          params.tokens, ", or before, got ", params.Bound(params.sequences));
}

Tensor Compute(const Tensor& bounds, const Tensor& carrier) {
  Require(bounds.defined() && bounds.dims().size() == 1 && bounds.numel() > 0,
          "cu_seqlens must have shape [sequences + 1], got ",
          Shape{bounds.defined() ? bounds.dims() : common::DDim{}});
  Require<TypeError>(bounds.dtype() == DataType::INT32 || bounds.dtype() == DataType::INT64,
                     "cu_seqlens must be int32 or int64, got ", bounds.dtype());
  RequireOnDeviceOf(bounds, "cu_seqlens", bounds, "cu_seqlens");
  Require(carrier.defined() && carrier.dims().size() > 0 && carrier.dims()[0] <= kMaxTokens,
          "num_tokens must be at most ", kMaxTokens);

  const Device device(bounds, "cu_seqlens");
  const int64_t tokens = carrier.dims()[0];
  Tensor positions = Allocate({tokens}, DataType::INT64, bounds.place());
  const PackedPositionsParams params{bounds.data(), bounds.dtype() == DataType::INT64,
                                     bounds.numel() - 1, positions.data<int64_t>(), tokens};
  if (!device.is_gpu()) CheckBounds(params);  // Reading a GPU's would make the host wait.
  if (tokens > 0) device.Run(params);
  return positions;
}

void Forward(Context* context) {
  WithPaddleErrors(
      [&] { SetOutputs(context, {Compute(context->InputAt(0), context->InputAt(1))}); });
}

std::vector<Dims> InferShapes(const Dims&, const Dims& carrier) {
  return {{carrier.empty() ? -1 : carrier[0]}};
}

std::vector<DataType> InferDTypes(DataType, DataType) { return {DataType::INT64}; }

}  // namespace
}  // namespace fused_rope

PD_BUILD_OP(fused_rope_packed_positions)
    .Inputs({"cu_seqlens", "tokens"})
    .Outputs({"positions"})
    .SetKernelFn(fused_rope::Forward)
    .SetInferShapeFn(PD_INFER_SHAPE(fused_rope::InferShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(fused_rope::InferDTypes));
