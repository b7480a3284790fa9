"""Automatic mixed precision, which casts Paddle's own ops and leaves custom ones alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from paddle import Tensor
from paddle.base import core, framework

from .._arguments import dtype_name, is_tensor

_get_state = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)  # The latter in 2.6.


def is_amp_on() -> bool:
    state = _get_state()
    return state is not None and state._amp_level.value != 0  # Comparing enums is slower.


def amp_settings() -> str:
    """AMP's level, dtype and promotion as a key, which is empty while AMP is off."""
    state = _get_state()
    level = state is not None and state._amp_level.value
    return f"{level} {state._amp_dtype} {state._use_promote}" if level else ""


@contextlib.contextmanager
def without_amp() -> Iterator[None]:
    """Suspends AMP, which at some levels casts even ops that only make a view, like transpose."""
    if not is_amp_on():
        yield
        return
    state = _get_state()
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        state._amp_level = level


def cast_as_for(
    built_in: str, operands: tuple[Tensor, ...], tables: tuple[Tensor | None, ...]
) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
    """Casts a drop-in's inputs as AMP, which must be on, would cast those of Paddle's op."""
    state = _get_state()
    allowed, blocked = (core if hasattr(core, "_get_amp_op_list") else state)._get_amp_op_list()
    narrows_all = state._amp_level == core.AmpLevel.O2 and not state._use_promote
    promotes = built_in not in allowed and not narrows_all
    has_float32 = any(is_tensor(x) and dtype_name(x.dtype) == "float32" for x in operands + tables)
    dtype = "float32" if built_in in blocked or (promotes and has_float32) else state._amp_dtype
    with without_amp():
        # Tables are never narrowed: float32 ones go with any of these dtypes.
        tables = tuple(_cast(x, "float32", unless=dtype) for x in tables)
        return tuple(_cast(x, dtype, unless=dtype) for x in operands), tables


def _cast(x: Tensor, dtype: str, unless: str) -> Tensor:
    """Anything but a floating-point tensor passes unchanged, for the op to refuse."""
    castable = {"float16", "bfloat16", "float32"} - {dtype, unless}
    return x.astype(dtype) if is_tensor(x) and dtype_name(x.dtype) in castable else x
