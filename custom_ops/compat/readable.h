// What Paddle does to the inputs of its own ops, and not to those of custom ones.
#pragma once

#include "custom_ops/tensors.h"

namespace fused_rope {

class Reader {
 public:
  // `lead` is the op's first input, which decides the device.
  Reader(const Tensor& lead, const char* lead_name);

  const phi::Place& place() const { return place_; }

  // Replaces the tensor by a copy if it lies on the host beside a GPU, has oneDNN's layout, or is
  // a view that the op cannot read. Raises if it is sparse, has no data or is on another device.
  void MakeReadable(Tensor& tensor, const char* name, Access access) const;

 private:
  const char* lead_name_;
  phi::Place place_;
};

}  // namespace fused_rope
