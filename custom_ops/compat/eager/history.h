// Paddle makes no node for the results of a custom op's second derivative, and takes only their
// memory and shape from the kernel. So a result's history travels with its memory, to a hook.
#pragma once

#include "custom_ops/compat/dense.h"
#include "custom_ops/core/tensors.h"

namespace fused_rope {

// It poses as a deleter, because that is the one thing that a shared pointer carries along.
struct HistoryCarrier {
  Tensor recorded;
  void operator()(phi::Allocation*) const {}
};

inline Tensor WithHistoryInMemory(const Tensor& recorded) {
  Tensor result(std::make_shared<Dense>(Dense::Of(recorded)));
  auto& holder = Dense::HolderOf(result);
  holder = {holder.get(), HistoryCarrier{recorded}};
  return result;
}

inline Tensor WithHistoryFromMemory(const Tensor& result) {
  if (!result.is_dense_tensor()) return result;
  const auto* carrier = std::get_deleter<HistoryCarrier>(Dense::HolderOf(result));
  return carrier ? carrier->recorded : result;
}

}  // namespace fused_rope
