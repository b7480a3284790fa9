// An op as Paddle knows it by name, in programs and on distributed tensors: the op itself, and its
// gradients of the first and second order.
#pragma once

#include "custom_ops/compat/kernel_context.h"
#include "custom_ops/core/op.h"

namespace fused_rope {

// Adds the op to Paddle's table of custom ops, from which its loader takes them.
void RegisterNamedOp(const Schema& schema, const std::string& name,
                     const Names& more_attributes = {});

// Registers every op under its own name.
void RegisterNamedOps();

// The kernel of each second derivative that does not exist. Paddle takes a missing one for zero.
void RaiseForSecondDerivative(Context*);

// Raises in a gradient op whose saved tensors have been freed.
void RequireSaved(bool are_there);

}  // namespace fused_rope
