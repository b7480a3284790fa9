// Registers fused_rope_no_second_derivative, which stands for the gradient of `x` in a static
// program and raises if it ever runs. `gradient` only places it in the backward part.
#include "custom_ops/op_boundary.h"

PD_BUILD_OP(fused_rope_no_second_derivative)
    .Inputs({"x", "gradient"})
    .Outputs({"out"})
    .SetKernelFn(fused_rope::RaiseForSecondDerivative)
    .SetInferShapeFn([](auto& shapes, auto&, auto&) { return std::vector(1, shapes[0]); })
    .SetInferDtypeFn([](auto& dtypes, auto&, auto&) { return std::vector{dtypes[0]}; });
