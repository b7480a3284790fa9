#include "custom_ops/compat/readable.h"

#include "custom_ops/compat/dense.h"
#include "custom_ops/compat/views.h"
#include "custom_ops/device.h"
#include "custom_ops/errors.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/kernel_factory.h"

namespace fused_rope {
namespace {

void RequireData(const Tensor& tensor, const char* name) {
  Require(tensor.defined(), name, " must be a tensor that holds data, got none");
  Require<TypeError>(tensor.is_dense_tensor(), name, " must be a dense tensor, got a sparse one");
  Require(tensor.initialized() || tensor.numel() == 0, name,
          " must hold data, got an uninitialised tensor");
}

// paddle.inference runs convolutions and much else through oneDNN, whose results are blocked or
// permuted in ways that neither their shapes nor their strides show.
Tensor FromOneDnn(const Tensor& tensor) {
  using phi::DenseTensor;
  using Convert = void (*)(const phi::DeviceContext&, const DenseTensor&, int, DenseTensor*);
  const phi::Kernel& kernel = phi::KernelFactory::Instance().SelectKernel(
      "onednn_to_paddle_layout", {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, tensor.dtype()});
  Require(kernel.IsValid(), "this Paddle cannot convert oneDNN's layout for a custom op: turn ",
          "oneDNN (MKLDNN) off");
  Tensor plain = tensor;
  plain.set_impl(std::make_shared<Dense>());
  // With ANY, it puts the channels where the model has them: first or last.
  kernel.GetVariadicKernelFn<Convert>()(
      *paddle::experimental::DeviceContextPool::Instance().Get(tensor.place()), Dense::Of(tensor),
      static_cast<int>(phi::DataLayout::ANY), &Dense::Of(plain));
  return plain;
}

// As a span, because Paddle's copy between devices takes every tensor for contiguous.
Tensor Uploaded(const Tensor& tensor, const phi::Place& gpu) {
  Tensor span = tensor;
  span.set_impl(SpanOf(tensor).copy_to(gpu, /*blocking=*/true).impl());
  return ViewOf(span, Geometry::Of(tensor));
}

}  // namespace

Reader::Reader(const Tensor& lead, const char* lead_name) : lead_name_(lead_name) {
  RequireData(lead, lead_name);
  place_ = Device::PlaceFor(lead, lead_name);
}

void Reader::MakeReadable(Tensor& tensor, const char* name, Access access) const {
  const bool may_copy = access != Access::kOverwrite;
  if (!tensor.defined()) return;
  RequireData(tensor, name);
  if (tensor.numel() == 0) return;  // It may never have been given a device.
  if (tensor.layout() == phi::DataLayout::ONEDNN) {
    Require(may_copy, name, " must not have oneDNN's layout to be overwritten");
    tensor = FromOneDnn(tensor);
  }
  if (tensor.place() != place_) {
    const bool goes_to_gpu =
        place_.GetType() == phi::AllocationType::GPU && (tensor.is_cpu() || tensor.is_gpu_pinned());
    Require(goes_to_gpu && may_copy, name, " must be on ", lead_name_, "'s device, ", place_,
            ", got ", tensor.place());
    Require(!Device(place_).IsCapturing(), name,
            " must be on the GPU while a CUDA graph is captured, got ", tensor.place());
    tensor = Uploaded(tensor, place_);
  }
  if (access == Access::kContiguous && !IsContiguous(tensor)) tensor = ContiguousCopy(tensor);
}

}  // namespace fused_rope
