#include "custom_ops/tensors.h"

#include <vector>

#include "custom_ops/device.h"
#include "custom_ops/errors.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"

namespace fused_rope {
namespace {

// It has these extents, but memory for one element only.
Tensor Hollow(const common::DDim& dims, phi::DataType dtype, const phi::Place& place) {
  Tensor tensor = paddle::experimental::empty({1}, dtype, place);
  static_cast<phi::DenseTensor*>(tensor.impl().get())->Resize(dims);
  return tensor;
}

// A disguise's deleter, because that is the one thing a shared pointer carries along.
struct Wearer {
  std::shared_ptr<phi::TensorBase> hollow, view;
  void operator()(phi::TensorBase*) const {}
};

}  // namespace

const Tensor* IfPresent(const Tensor& tensor) {
  return tensor.defined() && UnlessPlaceholder(tensor.dims()) ? &tensor : nullptr;
}

Shapes ShapesOf(const std::vector<Tensor>& tensors) {
  Shapes shapes(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (IfPresent(tensors[i])) shapes[i] = Shape{tensors[i].dims()};
  }
  return shapes;
}

DType FloatingDType(const Tensor& tensor, const char* name) {
  const phi::DataType dtype = tensor.dtype();
  if (dtype == phi::DataType::FLOAT16) return DType::kFloat16;
  if (dtype == phi::DataType::BFLOAT16) return DType::kBFloat16;
  if (dtype == phi::DataType::FLOAT32) return DType::kFloat32;
  Require<TypeError>(dtype == phi::DataType::FLOAT64, name,
                     " must be float16, bfloat16, float32 or float64, got ", dtype);
  return DType::kFloat64;
}

DType DTypeUpToFloat32(const Tensor& tensor, const char* name) {
  const phi::DataType dtype = tensor.dtype();
  Require<TypeError>(dtype == phi::DataType::FLOAT16 || dtype == phi::DataType::BFLOAT16 ||
                         dtype == phi::DataType::FLOAT32,
                     name, " must be float16, bfloat16 or float32, got ", dtype);
  return FloatingDType(tensor, name);
}

void RequireOnDeviceOf(const Tensor& lead, const char* lead_name, const Tensor& tensor,
                       const char* name) {
  Require<TypeError>(tensor.is_dense_tensor(), name, " must be a dense tensor, got a sparse one");
  if (tensor.numel() == 0 && &tensor != &lead) return;  // It may never have been given a device.
  Require(tensor.initialized() || tensor.numel() == 0, name,
          " must hold data, got an uninitialised tensor");
  Require(tensor.place() == lead.place(), name, " must be on ", lead_name, "'s device, ",
          lead.place(), ", got ", tensor.place());
}

void RequireGradientLike(const Tensor& lead, const char* lead_name, const Tensor& gradient,
                         const Shape& shape, const std::string& output) {
  Require(gradient.defined(), output, " must have a gradient, got none");
  RequireOnDeviceOf(lead, lead_name, gradient, "the gradient");
  Require(gradient.dims() == shape.dims && gradient.dtype() == lead.dtype(), "the gradient of ",
          output, " must have its shape, ", shape, ", and dtype, got ", Shape{gradient.dims()},
          " of ", gradient.dtype());
}

const void* DataOf(const Tensor& tensor) { return tensor.numel() == 0 ? nullptr : tensor.data(); }

int64_t StrideOf(const Tensor& tensor, int dim) {
  return tensor.dims()[dim] <= 1 ? 0 : tensor.strides()[dim];
}

Tensor Allocate(const common::DDim& dims, phi::DataType dtype, const phi::Place& place) {
  if (common::product(dims) != 0) {
    return paddle::experimental::empty(common::vectorize(dims), dtype, place);
  }
  return Hollow(dims, dtype, place);  // Paddle takes an output without memory for a missing one.
}

Tensor Disguise(const Tensor& view) {
  const Tensor hollow = Hollow(view.dims(), view.dtype(), view.place());
  Tensor disguise = view;
  disguise.set_impl({hollow.impl().get(), Wearer{hollow.impl(), view.impl()}});
  return disguise;
}

std::vector<Tensor> Undisguised(std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) {
    if (const auto* wearer = std::get_deleter<Wearer>(tensor.impl())) {
      tensor.set_impl(std::shared_ptr(wearer->view));
    }
  }
  return tensors;
}

Scratch ScratchOn(const phi::Place& place) {
  return [place, given = std::vector<Tensor>()](int64_t count) mutable {
    return given.emplace_back(Allocate({count}, phi::DataType::FLOAT32, place)).data<float>();
  };
}

Tensor Zeros(const common::DDim& dims, const Tensor& like) {
  const Device device(like, "the gradient");
  Tensor zeros = Allocate(dims, like.dtype(), like.place());
  device.FillWithZeros(zeros);
  return zeros;
}

}  // namespace fused_rope
