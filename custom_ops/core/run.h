// The one way to a kernel: make the inputs readable, check them, allocate, and launch.
#pragma once

#include "custom_ops/core/op.h"

namespace fused_rope {

// For the leading results: strides whose order in memory each is to follow. The rest, and all that
// a program or a shard gets, are contiguous.
using Orders = std::vector<common::DDim>;

// Those that an eager call on these inputs gives its outputs and its variables' gradients.
Orders OrdersOf(const Op& op, const Tensors& inputs);

enum class Outputs {
  kOwn,
  kAlsoForBackward,
  kGradients,  // Of a linear op, which never overwrites them.
};

// Before a call on distributed tensors. Paddle reshards every input as if it were on the first
// one's device, before Forward could copy it there.
void BringToFirstDevice(const Op& op, Tensors& inputs);

// It leaves `inputs` as the kernel read them, which is what backward should be given.
Tensors Forward(const Op& op, Tensors& inputs, Outputs which, const Orders& orders = {});

// The variables' gradients. `saved` holds a linear op's constants, or any other op's inputs and
// outputs for backward. For those others, an undefined gradient counts as zeros.
Tensors Backward(const Op& op, Tensors saved, Tensors gradients, const Orders& orders = {});

}  // namespace fused_rope
