// An op as Paddle knows it by name, in programs and on distributed tensors: the op itself, and its
// gradients of the first and second order.
#pragma once

#include "custom_ops/op.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace fused_rope {

using StoredAttributes = std::vector<paddle::any>;
using Context = paddle::CustomOpKernelContext;

std::unique_ptr<Op> ParseOp(const Schema& schema, const StoredAttributes& stored);

// Adds the op to Paddle's table of custom ops, from which its loader takes them.
void RegisterNamedOp(const Schema& schema, const std::string& name);

// All of them, under their own names.
void RegisterNamedOps();

// The kernel of each second derivative that does not exist. Left out, it would count as zero.
void RaiseForSecondDerivative(Context*);

void SetOutputs(Context* context, const Tensors& outputs);

// For the gradient op of a node whose saved tensors are gone.
void RequireSaved(bool are_there);

}  // namespace fused_rope
