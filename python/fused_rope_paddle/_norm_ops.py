"""Calls the two ops that normalise and rotate, in whichever mode is current.

The arguments are in the order of custom_ops/norm_rotate/.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from ._arguments import dtype_name, require_finite, require_number
from ._autograd import contiguous, wants_gradient
from ._distributed import any_distributed
from ._library import native
from ._modes import call_in_any_mode
from ._registered import shapes_of

FLOAT8 = "float8_e4m3fn"
# What the op calls float8, if this Paddle has it.
_float8_attribute = FLOAT8 if hasattr(paddle, FLOAT8) else None


RMS_NORM_ROPE, SPLIT_QKV = "fused_rms_norm_rope", "fused_rope_split_qkv"


def common_attributes(
    x: Tensor, eps: float, scale: float, out_dtype: object
) -> tuple[float, float, str]:
    if not 0 <= require_number("eps", eps) < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    return float(eps), require_finite("scale", scale), _out_dtype(x, out_dtype)


def _out_dtype(x: Tensor, out_dtype: object) -> str:
    if out_dtype is None:
        return ""
    given, own = (dtype_name(dtype) for dtype in (out_dtype, x.dtype))
    if given == own:
        return ""
    if given != FLOAT8:
        raise ValueError(f"out_dtype must be None, {own} or {FLOAT8}, got {out_dtype!r}")
    if _float8_attribute is None:
        raise ValueError(
            f"out_dtype must be None or {own} in Paddle {paddle.version.full_version}, "
            f"which has no {FLOAT8}"
        )
    return _float8_attribute


def run_norm_op(
    op: str,
    variables: tuple[Tensor, ...],
    constants: tuple[Tensor | None, ...],
    attributes: tuple[object, ...],
) -> Sequence[Tensor]:
    """`variables` are x and then the weights. `attributes` start with the common ones."""
    eager, inputs = paddle.in_dynamic_mode(), variables + constants
    distributed = any_distributed(inputs)
    recording = eager and wants_gradient(variables)
    if eager and not recording and not distributed:
        return native.run_norm_op(op, tuple(map(contiguous, inputs)), attributes)
    _, _, to_float8, *_ = attributes
    if recording and to_float8:
        raise ValueError(
            f"out_dtype must not be {FLOAT8} where a gradient is wanted: it is for inference. "
            "Use paddle.no_grad()."
        )
    # Also in eager mode: the op would take too few grouped heads for a shard of them.
    if "grouped" in attributes or distributed or not eager:
        native.check_norm_shapes(op, shapes_of(inputs), attributes)
    name = f"{op}_{len(variables) - 1}"
    return call_in_any_mode(name, variables, constants, attributes, distributed)
