"""Under auto_cast the built-in runs in low precision, and so must its drop-in."""

from __future__ import annotations

from paddle import Tensor
from paddle.base import core, framework

from ._arguments import dtype_name
from ._signature import Angles

_BUILT_IN = "fused_rotary_position_embedding"
_get_state = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)  # 3.x, or else 2.6.
_OFF = core.AmpLevel.O0


def cast_for_amp(operands: tuple[Tensor, ...], angles: Angles) -> tuple[tuple[Tensor, ...], Angles]:
    state = _get_state()
    if state is None or state._amp_level == _OFF:
        return operands, angles
    allowed, blocked = (core if hasattr(core, "_get_amp_op_list") else state)._get_amp_op_list()
    if _BUILT_IN not in {*allowed, *blocked} and state._amp_level != core.AmpLevel.O2:
        return operands, angles
    dtype = "float32" if _BUILT_IN in blocked else state._amp_dtype
    # Tables are never narrowed: float32 ones go with any of these dtypes.
    cos, sin = (
        x if x is None or dtype_name(x.dtype) == dtype else _cast(x, "float32") for x in angles[:2]
    )
    return tuple(_cast(x, dtype) for x in operands), angles._replace(cos=cos, sin=sin)


def _cast(x: Tensor, dtype: str) -> Tensor:
    return (
        x.astype(dtype)
        if dtype_name(x.dtype) in {"float16", "bfloat16", "float32"} - {dtype}
        else x
    )
