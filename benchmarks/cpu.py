"""Checks and times the CPU kernels, beside Tensor.clone and Paddle's unfused ops."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from benchmarks.backward import saved_bytes
from benchmarks.host import time_in_turns
from benchmarks.results import Job, Row
from fused_rope_paddle import fused_rotary_position_embedding, masked_softmax_dropout
from tests.support import oracle
from tests.support.helpers import assert_close, sample, tensor

SHAPE, SCORES = (1, 2048, 32, 128), (4, 16, 512, 512)
SETS, ROUNDS = 8, 15
UNFUSED = "unfused Paddle"


def jobs(with_unfused: bool) -> Iterator[Job]:
    for dtype in ("float32", "bfloat16"):
        for source, pairing in [("tables", "half"), ("tables", "adjacent"), ("base", "half")]:
            yield "cpu", functools.partial(_rotation, dtype, source, pairing, with_unfused)
    if with_unfused:
        yield "cpu", _softmax


def _keep_freed_memory() -> None:
    """Else page faults are most of every time, on the runs where glibc happens to unmap."""
    trim_threshold, mmap_max = -1, -4
    for option, value in [(trim_threshold, 2**31 - 1), (mmap_max, 0)]:
        ctypes.CDLL(None).mallopt(option, value)


def _on_cpu(array: np.typing.ArrayLike, dtype: str) -> Tensor:
    return tensor(array, dtype, place=paddle.CPUPlace())


@paddle.base.dygraph.guard(paddle.CPUPlace())  # type: ignore[untyped-decorator]
def _rotation(dtype: str, source: str, pairing: str, with_unfused: bool) -> Row:
    _keep_freed_memory()
    x = sample(np.random.default_rng(0), SHAPE, dtype)
    rotation = oracle.Rotation.by_base(np.arange(SHAPE[1]), SHAPE[3], pairing)
    cos, sin = (_on_cpu(t[None], "float32") for t in (rotation.cos, rotation.sin))
    options: dict[str, Any] = {"sin": sin, "cos": cos} if source == "tables" else {}
    options["use_neox_rotary_style"] = pairing == "adjacent"
    sets = [_on_cpu(x, dtype) for _ in range(SETS)]

    def ours(i: int) -> Tensor:
        return fused_rotary_position_embedding(sets[i % SETS], **options)[0]

    def unfused(i: int) -> Tensor:
        q = sets[i % SETS]
        q = q if dtype == "float32" else q.astype("float32")  # It has no bfloat16 arithmetic.
        if pairing == "half":
            first, second = q.chunk(2, -1)
            turned = paddle.concat([-second, first], -1)
        else:
            turned = paddle.stack([-q[..., 1::2], q[..., ::2]], -1).reshape(SHAPE)
        out = q * cos + turned * sin
        return out if dtype == "float32" else out.astype(dtype)

    expected = rotation.forward(x)
    assert_close(ours(0), expected)
    forward, copy = time_in_turns(
        [ours, lambda i: sets[(i + SETS // 2) % SETS].clone()], ROUNDS, SETS
    )
    row = Row("cpu", ",".join(map(str, SHAPE)), f"CPU, {source}, {pairing}, {dtype}", forward, copy)
    if with_unfused:
        assert_close(unfused(0), expected)
        (row.peers[UNFUSED],) = time_in_turns([unfused], 3, 1)
    return row


@paddle.base.dygraph.guard(paddle.CPUPlace())  # type: ignore[untyped-decorator]
def _softmax() -> Row:
    _keep_freed_memory()
    rng = np.random.default_rng(0)
    x, padding = sample(rng, SCORES), np.where(rng.random((4, 1, 1, 512)) < 0.8, 0, -np.inf)
    scores, mask = _on_cpu(x, "float32"), _on_cpu(padding, "float32")

    def ours(_: int, p: float = 0.1) -> Tensor:
        return masked_softmax_dropout(scores, mask, p=p, scale=0.125)

    def unfused(_: int, p: float = 0.1) -> Tensor:
        return paddle.nn.functional.dropout(paddle.nn.functional.softmax(scores * 0.125 + mask), p)

    for function in (ours, unfused):
        assert_close(function(0, p=0.0), oracle.Softmax(x, padding, 0.125).forward())
    forward, copy, theirs = time_in_turns([ours, lambda _: scores.clone(), unfused], 5, 1)
    row = Row("cpu softmax", ",".join(map(str, SCORES)), "CPU, softmax, float32", forward, copy)
    row.peers[UNFUSED] = theirs
    scores.stop_gradient = False
    row.saved_bytes = {
        "ours": saved_bytes(lambda: ours(0)),
        UNFUSED: saved_bytes(lambda: unfused(0)),
    }
    return row
