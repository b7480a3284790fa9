"""Positions for packed and for context-parallel batches. Make them once a step, for all layers."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ._arguments import is_tensor, require_integer
from ._compat.constants import from_numpy
from ._compat.to_static import untranslated
from ._ops.dispatch import Op

_PACKED_POSITIONS = Op("fused_rope_packed_positions")


@untranslated
def packed_positions(cu_seqlens: Tensor, num_tokens: int) -> Tensor:
    """Each packed token's position in its own sequence, as int64 [num_tokens].

    On a GPU this is one launch and the host does not wait, so there the values go unchecked.

    Args:
        cu_seqlens: int32 or int64: 0, then where each sequence ends. Sequences may be empty.
        num_tokens: The tokens in all. Those after the last sequence are padding, at position 0.
    """
    if paddle.in_dynamic_mode() or not is_tensor(num_tokens):  # A program may leave it open.
        num_tokens = require_integer("num_tokens", num_tokens, 0)
    return _PACKED_POSITIONS(cu_seqlens, paddle.empty([num_tokens, 0]))[0]


@untranslated
def zigzag_positions(seq_len: int, world_size: int, rank: int) -> Tensor:
    """The positions of one rank's tokens, as int64 [seq_len / world_size].

    The sequence is cut into 2 * world_size chunks, and the rank has chunks `rank` and
    2 * world_size - 1 - `rank`, which evens out the work of causal attention.
    """
    chunks = 2 * require_integer("world_size", world_size, 1)
    if require_integer("rank", rank, 0) >= world_size:
        raise ValueError(f"rank must be below world_size, {world_size}, got {rank}")
    if not paddle.in_dynamic_mode() and is_tensor(seq_len):  # A program may leave it open.
        within = paddle.arange(seq_len // chunks, dtype="int64")
        return paddle.concat([within + i * (seq_len // chunks) for i in (rank, chunks - 1 - rank)])
    if require_integer("seq_len", seq_len, 0) % chunks:
        raise ValueError(f"seq_len must be a multiple of 2 * world_size, {chunks}, got {seq_len}")
    length = seq_len // chunks
    starts = np.array([[rank], [chunks - 1 - rank]], np.int64) * length
    return from_numpy((starts + np.arange(length)).ravel())
