"""The rotations that a model's function is compared with. A new convention is an entry here.

Each turns a pair (a, b) of a head into (a cos - b sin, b cos + a sin), and copies what lies beyond
the tables' reach. They differ in two independent ways: which elements make a pair, and how a token
finds its row of the tables. Every combination is tried, with every way to broadcast over heads.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._arguments import is_tensor
from .._compat.to_static import extent


class Pairs(NamedTuple):
    """Arguments of `apply_rotary_pos_emb`, and the columns of a table to give it, if not all."""

    pairing: str
    per_pair: bool = False
    inverse: bool = False
    columns: Callable[[Tensor], Tensor] | None = None


def first_half(table: Tensor) -> Tensor:
    return table[..., : table.shape[-1] // 2]


PAIRS = [
    Pairs("half"),  # Llama, Qwen, Gemma, Phi-3, GLM-4.5
    Pairs("half", per_pair=True),  # gpt-oss, the towers of PaddleOCR-VL and ERNIE 4.5 VL
    Pairs("adjacent"),
    Pairs("adjacent", per_pair=True),
    Pairs("adjacent", per_pair=True, columns=first_half),  # ERNIE 4.5, GLM-OCR
    Pairs("adjacent_to_half"),  # DeepSeek-V3
]

# Takes a table, q, and one of the call's other arguments: a list or a tensor of integers, or None.
# Where it does not apply, it raises TypeError, ValueError or IndexError, or gives other values.
Rows = Callable[[Tensor, Tensor, Any], Tensor]


def first_rows(table: Tensor, q: Tensor, _: object) -> Tensor:
    """Token i of q [batch, seq, ...] takes row i of a longer table [1, rows, ...]."""
    return table[:, : extent(q, 1)]


def rows_at_ids(table: Tensor, _: Tensor, ids: Tensor) -> Tensor:
    """Token i takes row ids[i] of a table [rows, width] or [1, rows, 1, width]."""
    if not is_tensor(ids):
        raise TypeError("there are no position ids")
    return table.reshape([-1, table.shape[-1]])[ids]


def rows_by_section(table: Tensor, _: Tensor, sections: Sequence[int]) -> Tensor:
    """Multimodal positions: the table is [axes, batch, seq, width], for time, height and width.

    The first sections[0] pairs follow axis 0, the next sections[1] axis 1, and so on. A table with
    an entry for every element goes through the sections twice.
    """
    if not isinstance(sections, (list, tuple)) or min(sections) < 0 or sum(sections) == 0:
        raise TypeError("there are no sections")
    lengths = list(sections) * (table.shape[-1] // sum(sections))
    if sum(lengths) != table.shape[-1]:
        raise ValueError("the sections do not fill the table")
    blocks = zip(paddle.split(table, lengths, axis=-1), itertools.cycle(range(len(sections))))
    return paddle.concat([block[axis] for block, axis in blocks], axis=-1)


def rows_inside_unit_dimensions(table: Tensor, _: Tensor, __: object) -> Tensor:
    """Every token has its own row, in a table [1, batch, 1, seq, width]."""
    return table[0, :, 0]


ROWS: list[Rows | None] = [
    None,  # Every token has its own row already.
    first_rows,  # PaddleNLP without position ids
    rows_at_ids,  # PaddleNLP
    rows_by_section,  # Qwen2.5-VL, GLM-4.5V, PaddleOCR-VL
    rows_inside_unit_dimensions,  # DeepSeek-V3
]
