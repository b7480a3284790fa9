// Gives the outputs of an eager call their place in the graph of gradients.
//
// Only a custom op can make a node of that graph, and each eager call of any custom op copies
// Paddle's whole eager registry. So ours are not in it. They run directly, and then one of two
// small recorder ops takes their finished outputs and makes the node. (A PyLayer would crash on a
// second backward, and drop what hooks return.)
#pragma once

#include "custom_ops/compat/eager/objects.h"
#include "custom_ops/core/run.h"

namespace fused_rope {

// Adds both recorders to Paddle's table of custom ops. _native.pyi describes the functions.
void RegisterRecorders(py::function run_custom_op, py::function transpose,
                       py::function transpose_without_amp, py::function as_plain);

// `inputs` and `outputs` are as Forward left them, with those for backward. Returns the op's own
// outputs.
py::list Record(std::shared_ptr<const Op> op, const Tensors& inputs, Tensors outputs,
                Orders orders);

// The gradient code of transpose and of custom ops fails on two gradients, which this replaces.
// None, which a PyLayer such as recompute's returns for an input that it did not use, becomes
// zeros. A distributed one, which a plain output gets if it goes on to meet distributed tensors, is
// gathered.
void AcceptAnyGradient(const Tensor& output);

}  // namespace fused_rope
