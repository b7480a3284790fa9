"""Checks and times the CPU kernels, beside Tensor.clone and Paddle's unfused ops."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from benchmarks.host import time_in_turns
from benchmarks.records import Figures, Job, row_name
from fused_rope_paddle import fused_rotary_position_embedding, masked_softmax_dropout
from tests.support import oracle
from tests.support.helpers import assert_close, sample, tensor

SHAPE, SCORES = (1, 2048, 32, 128), (4, 16, 512, 512)
SETS, ROUNDS = 8, 15
UNFUSED = "unfused Paddle"


def jobs() -> Iterator[Job]:
    for dtype in ("float32", "bfloat16"):
        for source, pairing in [("tables", "half"), ("tables", "adjacent"), ("base", "half")]:
            name = row_name(f"Rotation in {dtype}", list(SHAPE), f"{source}, {pairing}")
            yield Job("cpu", name, functools.partial(_rotation, dtype, source, pairing))
    yield Job("cpu", row_name("Softmax", list(SCORES), "float32"), _softmax)


def _keep_freed_memory() -> None:
    """Else page faults are most of every time, on the runs where glibc happens to unmap."""
    trim_threshold, mmap_max = -1, -4
    for option, value in [(trim_threshold, 2**31 - 1), (mmap_max, 0)]:
        ctypes.CDLL(None).mallopt(option, value)


def _saved_mib(forward: Callable[[int], object]) -> float:
    """Of the tensors that `forward` saves for backward."""
    sizes = []

    def note(x: Tensor) -> Tensor:
        sizes.append(math.prod(x.shape) * x.element_size())
        return x

    with paddle.autograd.saved_tensors_hooks(note, lambda x: x):
        forward(0)
    return float(sum(sizes) / 2**20)


def _rotation(dtype: str, source: str, pairing: str) -> Figures:
    _keep_freed_memory()
    x = sample(np.random.default_rng(0), SHAPE, dtype)
    rotation = oracle.Rotation.by_base(np.arange(SHAPE[1]), SHAPE[3], pairing)
    cos, sin = (tensor(t[None], "float32") for t in (rotation.cos, rotation.sin))
    options: dict[str, Any] = {"sin": sin, "cos": cos} if source == "tables" else {}
    options["use_neox_rotary_style"] = pairing == "adjacent"
    sets = [tensor(x, dtype) for _ in range(SETS)]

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
    assert_close(unfused(0), expected)
    steps = [ours, lambda i: sets[(i + SETS // 2) % SETS].clone()]
    (forward, copy), (theirs,) = time_in_turns(steps, ROUNDS, SETS), time_in_turns([unfused], 3, 1)
    return {"forward": forward, "forward copy": copy, f"{UNFUSED} forward": theirs}


def _softmax() -> Figures:
    _keep_freed_memory()
    rng = np.random.default_rng(0)
    x, padding = sample(rng, SCORES), np.where(rng.random((4, 1, 1, 512)) < 0.8, 0, -np.inf)
    scores, mask = tensor(x, "float32"), tensor(padding, "float32")

    def ours(_: int, p: float = 0.1) -> Tensor:
        return masked_softmax_dropout(scores, mask, p=p, scale=0.125)

    def unfused(_: int, p: float = 0.1) -> Tensor:
        return paddle.nn.functional.dropout(paddle.nn.functional.softmax(scores * 0.125 + mask), p)

    for function in (ours, unfused):
        assert_close(function(0, p=0.0), oracle.Softmax(x, padding, 0.125).forward())
    forward, copy, theirs = time_in_turns([ours, lambda _: scores.clone(), unfused], 5, 1)
    scores.stop_gradient = False
    saved = {"saved MiB": _saved_mib(ours), f"{UNFUSED} saved MiB": _saved_mib(unfused)}
    return {"forward": forward, "forward copy": copy, f"{UNFUSED} forward": theirs} | saved
