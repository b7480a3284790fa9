"""Calls the two ops that normalise and rotate, in whichever mode is current.

The arguments are in the order of custom_ops/norm_rotate/.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ._arguments import dtype_name, require_finite, require_number
from ._autograd import contiguous, wants_gradient
from ._distributed import require_sharding_rules, run_distributed, with_placeholders
from ._library import native
from ._registered import call, shapes_of
from ._static import is_distributed
from ._to_static import refuse_shards_under_jit

FLOAT8 = "float8_e4m3fn"
# What the op calls float8, if this Paddle has it.
_float8_attribute = FLOAT8 if hasattr(paddle, FLOAT8) else None


class NormOp(NamedTuple):
    name: str
    x: str
    constants: tuple[str, ...]
    outputs: tuple[str, ...]


RMS_NORM_ROPE = NormOp("fused_rms_norm_rope", "x", ("cos", "sin"), ("out",))
SPLIT_QKV = NormOp(
    "fused_rope_split_qkv",
    "qkv",
    ("frequencies@OPTIONAL", "position_ids@OPTIONAL"),
    ("q", "k", "v"),
)


def common_attributes(x: Tensor, eps: float, scale: float, out_dtype: object) -> dict[str, Any]:
    if not 0 <= require_number("eps", eps) < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    scale = require_finite("scale", scale)
    return {"eps": float(eps), "scale": scale, "out_dtype": _out_dtype(x, out_dtype)}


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
    op: NormOp,
    variables: tuple[Tensor, ...],
    constants: tuple[Tensor | None, ...],
    attributes: dict[str, Any],
) -> tuple[Tensor, ...]:
    """`variables` are x and then the weights."""
    eager, values = paddle.in_dynamic_mode(), tuple(attributes.values())
    distributed = any(map(is_distributed, variables + constants))
    recording = eager and wants_gradient(variables)
    if recording and attributes["out_dtype"]:
        raise ValueError(
            f"out_dtype must not be {FLOAT8} where a gradient is wanted: it is for inference. "
            "Use paddle.no_grad()."
        )
    # Also in eager mode: the op would take too few grouped heads for a shard of them.
    if op is SPLIT_QKV or distributed or not eager:
        native.check_norm_shapes(op.name, shapes_of(variables + constants), values)
    if eager and not recording and not distributed:
        return native.run_norm_op(op.name, tuple(map(contiguous, variables + constants)), values)

    if eager:
        constants = tuple(x if x is None else x.detach() for x in constants)
    else:
        refuse_shards_under_jit(distributed)
    if distributed:
        require_sharding_rules()
        constants = with_placeholders(constants)

    def run(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        inputs = {op.x: x} | {f"weight{i}": weight for i, weight in enumerate(weights)}
        inputs |= dict(zip(op.constants, constants, strict=True))
        outputs = dict.fromkeys(op.outputs, x.dtype)
        return call(f"{op.name}_{len(weights)}", inputs, attributes, outputs)

    return run_distributed(run, variables) if eager and distributed else run(*variables)
