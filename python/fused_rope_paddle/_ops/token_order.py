"""Refuses positions that could be wrong under context parallelism. Nothing is communicated."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from .._arguments import is_tensor
from .._compat import context_parallel as plans
from .._compat.distributed import is_distributed

_PLAN = "context parallelism has put the tokens in zigzag order"
_have_read_a_gpu: weakref.WeakSet[object] = weakref.WeakSet()


def is_split_by_fleet(x: Tensor) -> bool:
    """Whether x may be only this rank's part of a sequence, with nothing to say which part."""
    return not is_distributed(x) and plans.fleet_degree() > 1


def check_positions(caller: object, name: str, positions: object, x: Tensor, seq_dim: int) -> None:
    """`name` is what `caller` calls its positions, and `seq_dim` is x's."""
    if positions is not None and not is_distributed(x):
        return
    takes_offset = name == "positions"
    whole = f"{name}=0" if takes_offset else f"{name}=paddle.arange(seq_len)"
    if positions is None and is_split_by_fleet(x):
        n = plans.fleet_degree()
        stretch = f"rank * seq_len // {n}" if takes_offset else "paddle.arange(start, end)"
        raise ValueError(
            f"{name} must be given, since fleet splits each sequence over {n} ranks. Pass "
            f"{name}=zigzag_positions(seq_len, {n}, rank) for ring attention's two chunks, "
            f"{name}={stretch} for one stretch, or {whole} where this rank has the whole sequence."
        )
    plan = plans.zigzag_around(x, seq_dim) if seq_dim < x.ndim else None
    if plan is None:
        return
    if not plan.is_split:  # It may be another sequence, such as an image's.
        if positions is None:
            raise ValueError(
                f"{name} must be given: {_PLAN}. Pass {name}=zigzag_positions(seq_len, "
                f"{plan.ranks}), with the rank too for a local shard, or {whole} for a whole "
                "sequence that was not reordered."
            )
        return
    ids = positions if is_tensor(positions) and positions.ndim > 0 else None
    if ids is None or not _follow_the_tokens(caller, ids, plan):
        line = f"{name}={_advice(x.shape[seq_dim], plan.ranks)}"
        if ids is None:
            raise ValueError(f"{name} must be ids, not a count or an offset: {_PLAN}. Pass {line}.")
        raise ValueError(
            f"{name} must be in the tokens' order: {_PLAN}. Pass {line}. Give other ids to the "
            "layer that has dist.PrepareContextParallel by position, since it does not reorder "
            "keywords, or reorder them inside it with shard_seq_load_balance(ids, ids.ndim - 1) "
            "from paddle.distributed.auto_parallel.ring_attention."
        )


def check_drop_in(
    op: object, q: Tensor, seq_dim: int, cos: Tensor | None, ids: Tensor | None
) -> None:
    """Tables without ids may hold these tokens' own rows, so they are left to `check_tables`."""
    if is_tensor(q) and (cos is None or ids is not None):
        check_positions(op, "position_ids", ids, q, seq_dim)


def check_tables(rows: int, x: Tensor, seq_dim: int) -> None:
    """Without ids, tables longer than x cannot have been reordered for its tokens."""
    seq = x.shape[seq_dim]
    if rows > seq >= 0 and (plan := plans.zigzag_around(x, seq_dim)) and plan.is_split:
        raise ValueError(
            f"the tables must have one row for each token, got {rows} for {seq}: {_PLAN}. Take "
            f"the rows at the positions {_advice(seq, plan.ranks)}, or pass those as position_ids."
        )


def _advice(seq: int, ranks: int) -> str:
    return f"zigzag_positions({seq if seq >= 0 else 'seq_len'}, {ranks})"


def _follow_the_tokens(caller: object, ids: Tensor, plan: plans.Zigzag) -> bool:
    if plans.is_split(ids, ids.ndim - 1):  # The plan shards whatever it has reordered.
        return not plan.came_by_keyword(ids)
    if not isinstance(ids, Tensor):
        return plans.is_made_from_zigzag(ids, plan.ranks) or any(
            _is_zigzag(x, plan.ranks)
            for x in plans.tensors_behind(ids)
            if x.ndim and x.shape[-1] == ids.shape[-1]
        )
    if not plans.is_on_gpu(ids):
        return _is_zigzag(ids, plan.ranks)
    # Reading a GPU's ids stalls the host, so each caller is trusted once they have been right.
    if caller not in _have_read_a_gpu and _is_zigzag(ids, plan.ranks):
        _have_read_a_gpu.add(caller)
    return caller in _have_read_a_gpu


def _is_zigzag(ids: Tensor, ranks: int) -> bool:
    """Whether the ids count through their documents once they are put back in the text's order."""
    given = plans.local_values(ids)
    if given is None or given.size == 0:
        return True
    if given.shape[-1] % (2 * ranks):
        return False
    return _holds_zigzag(given.tobytes(), given.dtype, given.shape[-1], ranks)


@functools.lru_cache(maxsize=2)  # Each layer of a step asks about the same ids.
def _holds_zigzag(data: bytes, dtype: np.dtype[Any], seq: int, ranks: int) -> bool:
    given = np.frombuffer(data, dtype).reshape(-1, seq)
    pairs = given.reshape(-1, ranks, 2, seq // (2 * ranks))
    text = np.concatenate([pairs[:, :, 0], pairs[:, ::-1, 1]], axis=1).reshape(given.shape)
    return _counts(text) and not _counts(given)  # If both do, either could be the text.


def _counts(ids: NDArray[Any]) -> bool:
    return bool(((np.diff(ids) == 1) | (ids[..., 1:] == 0)).all())
