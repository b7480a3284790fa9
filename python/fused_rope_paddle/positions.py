"""Positions for packed batches, grids and context parallelism. Make them once a step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ._arguments import is_tensor, require_integer
from ._compat.constants import from_numpy
from ._compat.context_parallel import note_zigzag
from ._compat.to_static import untranslated
from ._documents import zigzag_in_documents
from ._ops.dispatch import Op

_PACKED_POSITIONS = Op("fused_rope_packed_positions")


@untranslated
def packed_positions(cu_seqlens: Tensor, num_tokens: int) -> Tensor:
    """Each packed token's position in its own sequence, as int64 `[num_tokens]`.

    On a GPU the host does not wait for it, so there the values of cu_seqlens are not checked.

    Args:
        cu_seqlens: int32 or int64: 0, and then where each sequence ends. Sequences may be empty.
        num_tokens: The tokens in all. Those after the last sequence are padding, at position 0.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import packed_positions
        >>> packed_positions(paddle.to_tensor([0, 3, 3, 5]), 6).tolist()
        [0, 1, 2, 0, 1, 0]
    """
    if paddle.in_dynamic_mode() or not is_tensor(num_tokens):  # A program may leave it open.
        num_tokens = require_integer("num_tokens", num_tokens, 0)
    return _PACKED_POSITIONS(cu_seqlens, paddle.empty([num_tokens, 0]))[0]


@untranslated
def grid_positions(*extents: int) -> Tensor:
    """The position of each token of an image or a video on each axis, as int64 `[axes, 1, tokens]`.

    Args:
        extents: The length of each axis. The last changes fastest, as when an image's patches are
            flattened.

    Examples:
        >>> from fused_rope_paddle import grid_positions
        >>> grid_positions(2, 3).tolist()
        [[[0, 0, 0, 1, 1, 1]], [[0, 1, 2, 0, 1, 2]]]
    """
    if not extents:
        raise ValueError("extents must give the length of at least one axis, got none")
    eager = paddle.in_dynamic_mode()
    known = [x for x in extents if eager or not is_tensor(x)]  # A program may leave some open.
    tokens = math.prod(require_integer("each of extents", extent, 0) for extent in known)
    require_integer("the product of extents", tokens, 0)
    if eager:
        return from_numpy(np.indices(extents, np.int64).reshape(len(extents), 1, tokens))
    # A program computes its ids: a CUDA graph would replay their upload from freed memory.
    axes = [paddle.arange(extent, dtype="int64") for extent in extents]
    shape = [len(extents), 1, tokens if len(known) == len(extents) else -1]
    return paddle.stack(paddle.meshgrid(*axes)).reshape(shape)


@untranslated
def zigzag_positions(
    seq_len: int,
    world_size: int,
    rank: int | None = None,
    *,
    cu_seqlens: Tensor | Sequence[int] | NDArray[Any] | None = None,
) -> Tensor:
    """The positions of one rank's tokens in ring attention, as int64 `[seq_len / world_size]`.

    The sequence is cut into `2 * world_size` chunks. The rank has the chunks `rank` and `2 *
    world_size - 1 - rank`, which evens out the work of causal attention.

    With dynamic NTK or LongRoPE, also give the layer the whole sequence's `seq_len`. Otherwise each
    rank would choose its frequencies by its own highest position.

    Args:
        seq_len: The length of the whole sequence.
        world_size: How many ranks share it.
        rank: None gives every rank's positions in turn, as `[seq_len]`. That is the order of a
            distributed tensor that `dist.PrepareContextParallel` has made.
        cu_seqlens: Pass this if the sequence holds packed documents that are each cut into chunks
            on their own. It holds 0, and then the end of each document. Positions restart in each
            document, and any later tokens are padding, at position 0. Each length must be a
            multiple of `2 * world_size`. On a GPU or in a program the lengths are not checked, and
            a bad one fails as an index out of range in Paddle's gather.

    Examples:
        >>> from fused_rope_paddle import zigzag_positions
        >>> zigzag_positions(8, 2, 0).tolist(), zigzag_positions(8, 2, 1).tolist()
        ([0, 1, 6, 7], [2, 3, 4, 5])
    """
    chunks = 2 * require_integer("world_size", world_size, 1)
    if rank is not None and require_integer("rank", rank, 0) >= world_size:
        raise ValueError(f"rank must be below world_size, {world_size}, got {rank}")
    is_open = not paddle.in_dynamic_mode() and is_tensor(seq_len)  # A program may leave it so.
    if not is_open and require_integer("seq_len", seq_len, 0) % chunks:
        raise ValueError(f"seq_len must be a multiple of 2 * world_size, {chunks}, got {seq_len}")
    if cu_seqlens is not None:
        ranks = range(world_size) if rank is None else [rank]
        return zigzag_in_documents(cu_seqlens, seq_len, world_size, ranks)
    if paddle.in_dynamic_mode():
        return from_numpy(_zigzag(np, np.arange(seq_len), world_size, rank))
    ids = _zigzag(paddle, paddle.arange(seq_len, dtype="int64"), world_size, rank)
    if rank is None:
        note_zigzag(ids, world_size)
    return ids


def _zigzag(library: ModuleType, tokens: Any, world_size: int, rank: int | None) -> Any:
    """`tokens` is an array of `library`, which is NumPy or Paddle."""
    chunks = tokens.reshape([2 * world_size, -1])
    by_rank = library.stack([chunks[:world_size], library.flip(chunks[world_size:], 0)], 1)
    return (by_rank if rank is None else by_rank[rank]).flatten()
