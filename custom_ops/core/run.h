// The one way to a kernel: make the inputs readable, check them, allocate, and launch.
#pragma once

#include "custom_ops/core/op.h"

namespace fused_rope {

// Result i lies in memory in the order of strides i. Results without an entry are contiguous, as
// are all those of a program or a shard.
using Orders = std::vector<common::DDim>;

// The orders of an eager call's outputs, and of its variables' gradients.
Orders OrdersOf(const Op& op, const Tensors& inputs);

enum class Outputs {
  kOwn,
  kAlsoForBackward,
  kGradients,  // A linear op runs as a gradient, and so never in place.
};

// Copies the inputs of a call on distributed tensors to the first one's device. Paddle reshards
// them as if they were there, before Forward could copy them.
void BringToFirstDevice(const Op& op, Tensors& inputs);

// It leaves `inputs` as the kernel read them, which is what backward should be given.
Tensors Forward(const Op& op, Tensors& inputs, Outputs which, const Orders& orders = {});

// The variables' gradients. `saved` holds a linear op's constants, or any other op's inputs and
// outputs for backward. If the op is not linear, an undefined gradient counts as zeros.
Tensors Backward(const Op& op, Tensors saved, Tensors gradients, const Orders& orders = {});

}  // namespace fused_rope
