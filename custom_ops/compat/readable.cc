#include "custom_ops/compat/readable.h"

#include "custom_ops/compat/dense.h"
#include "custom_ops/compat/views.h"
#include "custom_ops/core/errors.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/kernel_factory.h"

namespace fused_rope {
namespace {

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

// A view goes as its span, because Paddle's copy between devices takes every tensor for contiguous.
Tensor Uploaded(const Tensor& tensor, const phi::Place& gpu) {
  const bool is_plain = tensor.is_dense_tensor();
  Tensor copy = tensor;
  copy.set_impl((is_plain ? SpanOf(tensor) : tensor).copy_to(gpu, /*blocking=*/true).impl());
  return is_plain ? ViewOf(copy, Geometry::Of(tensor)) : copy;
}

}  // namespace

void RequireData(const Tensor& tensor, const char* name) {
  Require(tensor.defined(), name, " must be a tensor that holds data, got none");
  Require<TypeError>(tensor.is_dense_tensor(), name, " must be a dense tensor, got a sparse one");
  Require(tensor.initialized() || tensor.numel() == 0, name,
          " must hold data, got an uninitialised tensor");
}

void Reader::BringHere(Tensor& tensor, const char* name, Access access) const {
  const phi::Place& place = device_.place();
  if (tensor.place() == place) return;
  const bool goes_to_gpu = device_.is_gpu() && (tensor.is_cpu() || tensor.is_gpu_pinned());
  Require(goes_to_gpu && access != Access::kOverwrite, name, " must be on ", lead_name_,
          "'s device, ", place, ", got ", tensor.place());
  Require(!device_.IsCapturing(), name, " must be on the GPU while a CUDA graph is captured, got ",
          tensor.place());
  tensor = Uploaded(tensor, place);
}

void Reader::MakeReadable(Tensor& tensor, const char* name, Access access) const {
  if (!tensor.defined()) return;
  RequireData(tensor, name);
  if (tensor.numel() == 0) return;  // An empty tensor may have no device.
  if (tensor.layout() == phi::DataLayout::ONEDNN) {
    Require(access != Access::kOverwrite, name, " must not have oneDNN's layout to be overwritten");
    tensor = FromOneDnn(tensor);
  }
  BringHere(tensor, name, access);
  if (access == Access::kContiguous && !IsContiguous(tensor)) {
    tensor = ContiguousCopy(tensor, device_);
  }
}

}  // namespace fused_rope
