"""The rotation of q, k and v by their positions: custom_ops/ops/rotate.cc."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .._compat.distributed import global_positions
from .._compat.to_static import extent
from .dispatch import Attributes, Inputs, Op

LAYOUTS = ("bshd", "sbhd", "bhsd", "thd")
PAIRINGS = ("half", "adjacent")


def seq_dim(layout: str) -> int:
    return layout.replace("t", "s").index("s")


class Rotation(Op):
    """Its inputs are the operands, then cos, sin, radians, frequencies and position_ids."""

    def prepare(self, inputs: Inputs, is_distributed: bool) -> tuple[Inputs, Attributes]:
        *others, cos, _, radians, _, ids = inputs
        if not is_distributed or ids is not None:
            return inputs, {}
        seq = extent(others[0], seq_dim(str(self.attributes["layout"])))
        if _has_a_row_for_each(radians if cos is None else cos, seq):
            return inputs, {}
        return (*inputs[:-1], global_positions(seq)), {}


def _has_a_row_for_each(table: Tensor | None, seq: int | Tensor) -> bool:
    """Then the table is sharded like the sequence, and tells each shard its place.

    A program gets ids all the same. The op checks their length, so a misplaced shard cannot pass.
    """
    return paddle.in_dynamic_mode() and table is not None and table.shape[table.ndim > 2] == seq
