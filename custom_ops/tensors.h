// What the ops need of Paddle's tensors.
#pragma once

#include <vector>

#include "custom_ops/kernels/types.h"
#include "custom_ops/shape.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/utils/any.h"

namespace fused_rope {

using paddle::Tensor;
using Attributes = std::vector<paddle::any>;

// Null for an optional input that was left out.
const Tensor* IfPresent(const Tensor& tensor);

Shapes ShapesOf(const std::vector<Tensor>& tensors);

// The kernels' name for the tensor's dtype. Raises TypeError unless it is a floating-point one.
DType FloatingDType(const Tensor& tensor, const char* name);
DType DTypeUpToFloat32(const Tensor& tensor, const char* name);

// Raises unless the tensor is dense, holds its data, and lies on the device of `lead`.
void RequireOnDeviceOf(const Tensor& lead, const char* lead_name, const Tensor& tensor,
                       const char* name);

// Raises unless the gradient of `output` has this shape, and the dtype and device of `lead`.
void RequireGradientLike(const Tensor& lead, const char* lead_name, const Tensor& gradient,
                         const Shape& shape, const std::string& output);

// Null for an empty tensor.
const void* DataOf(const Tensor& tensor);

// Zero for a dimension of one element, which makes it broadcast and never spoils alignment.
int64_t StrideOf(const Tensor& tensor, int dim);

// Paddle copies a view before a custom op sees it. A disguise passes for a contiguous tensor of the
// same shape and history, and the op gets the view back from it. Reading one as data raises.
Tensor Disguise(const Tensor& view);
std::vector<Tensor> Undisguised(std::vector<Tensor> tensors);

// Contiguous and uninitialised.
Tensor Allocate(const common::DDim& dims, phi::DataType dtype, const phi::Place& place);

// It keeps what it gave until it dies. Paddle reuses that only after the stream's work so far.
Scratch ScratchOn(const phi::Place& place);

// With the dtype and device of `like`.
Tensor Zeros(const common::DDim& dims, const Tensor& like);

}  // namespace fused_rope
