"""Each token's cos and sin, from its position or from tables. They broadcast against the data."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from .._compat.to_static import extent
from .tensors import Extent, count, nan_unless, numbers, shape_of


def of_base(base: float, width: Extent, beside: Tensor) -> Tensor:
    """The frequencies base ** (-2 * i / width), as float64 [1, pairs]."""
    if isinstance(width, int):
        return numbers([base ** (-np.arange(0, width, 2) / width)], beside)
    exponents = -2 * count(width // 2, beside).astype("float64") / width.astype("float64")
    return paddle.exp(exponents * numbers([[math.log(base)]], beside))


def in_layout(ids: Tensor, layout: str) -> Tensor:
    """From [1 or axes, 1 or batch, seq] to the data's layout, with axes in place of head_dim."""
    if layout == "thd":
        return ids.transpose([2, 1, 0])
    return ids.unsqueeze(-1).transpose(["dbsh".index(dim) for dim in layout])


def radians_at(ids: Tensor, offset: int, frequencies: Tensor) -> Tensor:
    """A column for each pair. The ids are `in_layout`, and the frequencies [axes, pairs]."""
    positions = numbers(offset, ids) + ids.astype("float64")
    return (positions.unsqueeze(-1) * frequencies).sum(-2)


def cos_and_sin(radians: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Whole turns are taken off in float64, so float32 is as accurate at any position."""
    turn = numbers(2 * math.pi, like)
    turns = radians.astype("float64") / turn  # Its only use: the predictor may overwrite it.
    radians = (turn * (turns - paddle.floor(turns))).astype(like.dtype)
    return paddle.cos(radians), paddle.sin(radians)


def looked_up(table: Tensor, ids: Tensor, layout: str) -> Tensor:
    """The table is [rows, width] or [1 or batch, rows, 1, width]. The ids are `in_layout`."""
    rows, width = extent(table, 0 if table.ndim == 2 else 1), extent(table, -1)
    has_row = (ids >= 0) & (ids < rows)
    index = ids * has_row.astype("int64")
    if table.ndim == 4:
        first_rows = count(extent(table, 0), ids) * paddle.full([1], rows, "int64")
        index = index + in_layout(first_rows.reshape([1, -1, 1]), layout)
    found = paddle.gather(table.flatten(0, -2), index.flatten())
    return nan_unless(has_row, found.reshape([*shape_of(index)[:-1], width]))
