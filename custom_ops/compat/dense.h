// Paddle's DenseTensor, whose header does not quite match its library.
#pragma once

#include <memory>

#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/dense_tensor.h"

namespace fused_rope {

struct Dense : phi::DenseTensor {
  Dense() {}
  explicit Dense(const phi::DenseTensor& other) : DenseTensor(other) {}

  static phi::DenseTensor& Of(const paddle::Tensor& tensor) {
    return static_cast<phi::DenseTensor&>(*tensor.impl());
  }

  // The wheel of Paddle 2.6 lacks the header that declares the setters of these.
  static auto& MetaOf(const paddle::Tensor& tensor) { return Of(tensor).*&Dense::meta_; }
  static auto& HolderOf(const paddle::Tensor& tensor) { return Of(tensor).*&Dense::holder_; }

 private:
  // Room for a last member that Paddle 2.6's class has only in a build with oneDNN.
  [[maybe_unused]] void* room_[4];
};

}  // namespace fused_rope
