// What Paddle does to the inputs of its own ops, and not to those of custom ones.
#pragma once

#include "custom_ops/core/device.h"
#include "custom_ops/core/tensors.h"

namespace fused_rope {

// Raises if the tensor is sparse or has no data.
void RequireData(const Tensor& tensor, const char* name);

class Reader {
 public:
  // The device of `lead`, the op's first input, is current while this lives.
  Reader(const Tensor& lead, const char* lead_name)
      : lead_name_(lead_name), device_(Device::PlaceFor(lead, lead_name)) {}

  const Device& device() const { return device_; }

  // Replaces the tensor, which may be distributed, by a copy if it lies on the host beside a GPU.
  // Raises if it is on any other device.
  void BringHere(Tensor& tensor, const char* name, Access access) const;

  // As BringHere, but it also copies a tensor that has oneDNN's layout, or is a view that the op
  // cannot read.
  void MakeReadable(Tensor& tensor, const char* name, Access access) const;

 private:
  const char* lead_name_;
  Device device_;
};

}  // namespace fused_rope
