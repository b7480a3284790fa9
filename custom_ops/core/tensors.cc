#include "custom_ops/core/tensors.h"

#include <algorithm>
#include <numeric>

#include "custom_ops/core/device.h"
#include "custom_ops/core/errors.h"

namespace fused_rope {
namespace {

bool IsUpToFloat32(DataType dtype) {
  return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16 || dtype == DataType::FLOAT32;
}

}  // namespace

void RequireFloating(const Input& input) {
  Require<TypeError>(IsUpToFloat32(input.dtype) || input.dtype == DataType::FLOAT64, input.name,
                     " must be float16, bfloat16, float32 or float64, got ", input.dtype);
}

void RequireUpToFloat32(const Input& input) {
  Require<TypeError>(IsUpToFloat32(input.dtype), input.name,
                     " must be float16, bfloat16 or float32, got ", input.dtype);
}

void RequireInteger(const Input& input) {
  Require<TypeError>(input.dtype == DataType::INT32 || input.dtype == DataType::INT64, input.name,
                     " must be int32 or int64, got ", input.dtype);
}

DType DTypeOf(const Tensor& tensor) {
  const DataType dtype = tensor.dtype();
  if (dtype == DataType::FLOAT16) return DType::kFloat16;
  if (dtype == DataType::BFLOAT16) return DType::kBFloat16;
  return dtype == DataType::FLOAT32 ? DType::kFloat32 : DType::kFloat64;
}

Tensor Zeros(const common::DDim& dims, DataType dtype, const phi::Place& place) {
  const Device device(place);
  Tensor zeros = Allocate(dims, dtype, place);
  device.FillWithZeros(zeros);
  return zeros;
}

void ArrangeLike(const common::DDim& strides, Tensor& fresh) {
  const common::DDim dims = fresh.dims();
  if (strides.size() != dims.size() || fresh.numel() == 0) return;
  std::vector<int> inner_first(dims.size() - 1);
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  // A broadcast or reversed view has no order to keep.
  for (const int dim : inner_first) {
    if (dims[dim] > 1 && strides[dim] <= 0) return;
  }
  // A dimension of one element ties with the next one out.
  std::stable_sort(inner_first.begin(), inner_first.end(), [&](int a, int b) {
    return std::pair(strides[a], dims[a]) < std::pair(strides[b], dims[b]);
  });
  common::DDim arranged = fresh.strides();
  int64_t stride = dims[dims.size() - 1];
  for (const int dim : inner_first) {
    arranged[dim] = stride;
    stride *= dims[dim];
  }
  SetStrides(fresh, arranged);
}

Scratch ScratchOn(const phi::Place& place) {
  return [place, given = Tensors()](int64_t count) mutable {
    return given.emplace_back(Allocate({count}, DataType::FLOAT32, place)).data<float>();
  };
}

}  // namespace fused_rope
