"""Small steps that work alike in eager mode, in a program with open shapes, and in ONNX."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from .._arguments import dtype_name
from .._compat.constants import from_numpy
from .._compat.to_static import extent

Extent: TypeAlias = int | Tensor  # A tensor where a program learns it only when it runs.


def numbers(values: ArrayLike, beside: Tensor) -> Tensor:
    """As float64, with every bit. Arithmetic with a Python number may be done in float32."""
    rest = np.array(values, np.float64, ndmin=1)
    if paddle.in_dynamic_mode():
        return from_numpy(rest, beside.place)
    if np.abs(rest).max(initial=0) > np.finfo(np.float32).max:
        raise ValueError(f"frequencies must fit in float32 to be saved unfused, got {rest.max()}")
    terms = []  # `assign` rounds to float32 too, but a sum of three of those holds a float64.
    for _ in range(3):
        terms.append(rest.astype(np.float32))
        rest = rest - terms[-1]
    return paddle.assign(np.stack(terms)).astype("float64").sum(0)


def times(x: Tensor, factor: float) -> Tensor:
    """Not `x * factor`, which the predictor loses after a float64 product."""
    return x if factor == 1 else numbers(factor, x).astype(x.dtype) * x


def count(n: Extent, beside: Tensor) -> Tensor:
    """0 to n - 1, as int64."""
    if paddle.in_dynamic_mode():
        return from_numpy(np.arange(n, dtype=np.int64), beside.place)
    return paddle.arange(n, dtype="int64")


def widened(x: Tensor) -> Tensor:
    """To the dtype of the arithmetic."""
    return x.astype("float32") if dtype_name(x.dtype) in ("float16", "bfloat16") else x


def without_gradient(x: Tensor) -> Tensor:
    """Unlike `detach`, it leaves no op in a program that paddle2onnx lacks."""
    if not x.stop_gradient:
        x = paddle.assign(x)
        x.stop_gradient = True
    return x


def shape_of(x: Tensor) -> list[Extent]:
    return [extent(x, dim) for dim in range(x.ndim)]


def as_declared(x: Tensor) -> Tensor:
    """Paddle does not hold an input to its InputSpec, and a length of 1 would broadcast."""
    return x if paddle.in_dynamic_mode() else x.reshape(shape_of(x))


def cut(x: Tensor, start: Extent, end: Extent, dim: int = -1) -> Tensor:
    return paddle.slice(x, [dim % x.ndim], [start], [end])


def nan_unless(condition: bool | Tensor, x: Tensor) -> Tensor:
    """For what the kernel's op checks when a program runs. ONNX has no way to raise."""
    if isinstance(condition, bool):  # Then the op has checked it already.
        return x
    one_or_zero = condition.astype(x.dtype)
    return one_or_zero / one_or_zero * x  # A saved program that holds a NaN does not load.
