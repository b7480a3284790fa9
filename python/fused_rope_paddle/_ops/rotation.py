"""The rotation of q, k and v by their positions: custom_ops/ops/rotate.cc."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .._compat.distributed import global_positions
from .._compat.to_static import extent
from .dispatch import Attributes, Inputs, Op
from .token_order import check_tables

LAYOUTS = ("bshd", "sbhd", "bhsd", "thd")
PAIRINGS = ("half", "adjacent")
# After a pairing, it has the op refuse tables whose shape could mean two things. The op checks, and
# not Python, because a program may learn the shapes only when it runs.
UNAMBIGUOUS = ",unambiguous"


def seq_dim(layout: str) -> int:
    return layout.replace("t", "s").index("s")


class Rotation(Op):
    """Its inputs are the operands, then cos, sin, radians, frequencies and position_ids."""

    def prepare(self, inputs: Inputs, is_distributed: bool) -> tuple[Inputs, Attributes]:
        *others, cos, _, radians, _, ids = inputs
        if not is_distributed or ids is not None:
            return inputs, {}
        dim, table = seq_dim(str(self.attributes["layout"])), radians if cos is None else cos
        if table is not None:
            check_tables(_rows(table), others[0], dim)
        seq = extent(others[0], dim)
        if _has_a_row_for_each(table, seq):
            return inputs, {}
        return (*inputs[:-1], global_positions(seq)), {}


def _has_a_row_for_each(table: Tensor | None, seq: int | Tensor) -> bool:
    """If so, the table is sharded like the sequence, and the op needs no ids.

    A program gets ids all the same. The op checks their length, so a misplaced shard cannot pass.
    """
    return paddle.in_dynamic_mode() and table is not None and _rows(table) == seq


def _rows(table: Tensor) -> int:
    return int(table.shape[table.ndim > 2])
