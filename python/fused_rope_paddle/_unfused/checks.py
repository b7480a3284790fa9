"""The checks of values that the ops make on the CPU. A program or a GPU cannot, there or here."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor


def _can_be_read(x: Tensor) -> bool:
    return bool(paddle.in_dynamic_mode() and x.place.is_cpu_place())


def require_rows(ids: Tensor, table: Tensor) -> None:
    """Ids are [1, 1 or batch, seq]."""
    if not _can_be_read(ids):
        return
    given, rows = ids.numpy()[0], table.shape[table.ndim > 2]
    for batch, token in np.argwhere((given < 0) | (given >= rows)):
        raise ValueError(
            f"position_ids must be in [0, {rows}), the rows of the tables, got "
            f"{given[batch, token]} at batch {batch}, token {token}"
        )


def require_bounds(cu_seqlens: Tensor, num_tokens: int) -> None:
    if not _can_be_read(cu_seqlens):
        return
    bounds = cu_seqlens.numpy()
    if bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, got {bounds[0]}")
    for i in np.flatnonzero(bounds[1:] < bounds[:-1]):
        raise ValueError(f"cu_seqlens must not decrease, got {bounds[i + 1]} after {bounds[i]}")
    if bounds[-1] > num_tokens:
        raise ValueError(
            f"cu_seqlens must end at num_tokens, {num_tokens}, or before, got {bounds[-1]}"
        )
