"""Zigzag positions for packed documents, each of which is cut on its own."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ._arguments import dtype_name, is_tensor
from ._compat.constants import from_numpy
from ._compat.distributed import is_distributed


def zigzag_in_documents(
    cu_seqlens: Any, seq_len: int | Tensor, world_size: int, ranks: Sequence[int]
) -> Tensor:
    """The positions of each of `ranks` in turn."""
    bounds, eager = _as_array(cu_seqlens), paddle.in_dynamic_mode()
    if isinstance(bounds, np.ndarray):
        _check(bounds, seq_len, 2 * world_size)
        if eager:
            bounds = np.append(bounds, seq_len)
            return from_numpy(np.concatenate(_positions(np, bounds, seq_len, world_size, ranks)))
        # Not to_tensor: a CUDA graph would replay its upload from freed memory.
        bounds = paddle.concat([paddle.full([1], end, "int64") for end in bounds.tolist()])
    bounds = paddle.concat([bounds.astype("int64"), paddle.full([1], seq_len, "int64")])
    bounds = _checked_on_device(bounds, 2 * world_size)
    return paddle.concat(_positions(paddle, bounds, seq_len, world_size, ranks))


def _as_array(cu_seqlens: Any) -> Any:
    """A NumPy array if the host can read the values without waiting, or else the tensor."""
    if is_tensor(cu_seqlens):
        if is_distributed(cu_seqlens):
            raise ValueError("cu_seqlens must be a plain tensor or a list, got a distributed one")
        bounds = cu_seqlens
    elif isinstance(cu_seqlens, (list, tuple, np.ndarray)):
        bounds = np.array(cu_seqlens) if len(cu_seqlens) else np.zeros(0, np.int64)
    else:
        raise TypeError(
            f"cu_seqlens must be a paddle.Tensor or a list, got {type(cu_seqlens).__name__}"
        )
    if (dtype := dtype_name(bounds.dtype)) not in ("int32", "int64"):
        raise TypeError(f"cu_seqlens must be int32 or int64, got {dtype}")
    if bounds.ndim != 1 or bounds.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [documents + 1], got {list(bounds.shape)}")
    is_on_host = isinstance(bounds, Tensor) and not bounds.place.is_gpu_place()
    return bounds.numpy() if is_on_host and paddle.in_dynamic_mode() else bounds


def _check(bounds: NDArray[Any], seq_len: int | Tensor, chunks: int) -> None:
    if bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, got {bounds[0]}")
    lengths = np.diff(bounds).astype(np.int64)
    if len(bad := np.flatnonzero((lengths < 0) | (lengths % chunks != 0))):
        raise ValueError(
            f"cu_seqlens must rise by multiples of 2 * world_size, {chunks}, got {lengths[bad[0]]} "
            f"tokens in document {bad[0]}. Pad each document to such a length."
        )
    if not is_tensor(seq_len) and bounds[-1] > seq_len:
        raise ValueError(f"cu_seqlens must end at seq_len, {seq_len}, or before, got {bounds[-1]}")


def _checked_on_device(bounds: Tensor, chunks: int) -> Tensor:
    """Makes a bad bound fail in Paddle's gather, so that the host need not read the bounds."""
    steps = bounds - paddle.concat([bounds[:1] * 2, bounds[:-1]])  # The first must be 0.
    is_bad = (steps < 0) | (bounds < 0) | (steps % chunks != 0)
    index = paddle.ones_like(bounds).cumsum(0) - 1
    return paddle.gather(bounds, paddle.where(is_bad, paddle.full_like(index, 2**31 - 1), index))


def _positions(
    library: ModuleType, bounds: Any, seq_len: Any, world_size: int, ranks: Sequence[int]
) -> list[Any]:
    """`library` is NumPy or Paddle. The last of `bounds` ends the padding."""
    starts = bounds // world_size  # Where each document starts among one rank's tokens.
    tokens = library.arange(seq_len // world_size, dtype="int64")
    following = library.searchsorted(starts, tokens + 1)  # Each token's document, plus 1.
    start, end = library.take(starts, following - 1), library.take(starts, following)
    within, chunk = tokens - start, (end - start) // 2
    is_second, is_text = (x.astype("int64") for x in (within >= chunk, tokens < starts[-2]))
    # A rank's first chunk has `rank` others before it, and its second 2 * world_size - 1 - rank.
    return [
        (within + chunk * (rank + is_second * (2 * (world_size - 1 - rank)))) * is_text
        for rank in ranks
    ]
