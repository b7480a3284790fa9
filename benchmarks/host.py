"""Times the Python calls on tiny tensors: beside Paddle's `q + k`, or a patch's original."""

from __future__ import annotations

import functools
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import fused_rope_paddle as library
from benchmarks import model_code
from benchmarks.nvcc import ROOT
from benchmarks.records import Figures, Job, row_name

CALL, PATCHED, FOREIGN = "Call", "Patched", "Another library's op"
STATES = ("no gradient", "recording a gradient")
LAYERS = 28


def time_in_turns(steps: Sequence[Callable[[int], object]], rounds: int, calls: int) -> list[float]:
    """Median microseconds. Taking turns exposes each step to the same changes in the machine."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, samples, strict=True):
            start = time.perf_counter()
            for i in range(calls):
                step(i)
            own.append((time.perf_counter() - start) * 1e6 / calls)
    return [statistics.median(own) for own in samples]


def _random(*shape: int, state: str = STATES[0]) -> Tensor:
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return paddle.to_tensor(values, stop_gradient=state == STATES[0])


def _calls(state: str) -> Iterator[Job]:
    q, k, qkv = (_random(1, 1, *heads, state=state) for heads in ([4, 16], [4, 16], [4 * 16]))
    table, layer = _random(1, 16), library.RotaryEmbedding(16)
    drop_in = library.fused_rotary_position_embedding
    calls: dict[str, Callable[[int], object]] = {
        "RotaryEmbedding": lambda _: layer(q, k),
        "RotaryEmbedding, an offset": lambda _: layer(q, k, 1000),
        "fused_rotary_position_embedding": lambda _: drop_in(q, k, None, table, table),
        "apply_rotary_pos_emb": lambda _: library.apply_rotary_pos_emb(q, k, table, table),
        "split_qkv": lambda _: layer.split_qkv(qkv, 2, 1, 1000),
        "rms_norm_rope": lambda _: library.rms_norm_rope(q, table, table),
        "masked_softmax_dropout": lambda _: library.masked_softmax_dropout(q, p=0.1),
    }

    def measure(call: Callable[[int], object]) -> Figures:
        own, beside = time_in_turns([call, lambda _: q + k], 31, 200)
        return {"call": own, "beside": beside}

    for name, call in calls.items():
        yield Job("host", row_name(CALL, name, state), functools.partial(measure, call))


def _patched(state: str) -> Iterator[Job]:
    """Each is one layer's share of a step at one token."""
    q, k = (_random(1, 4, 1, 16, state=state) for _ in "qk")
    long, one, three = ([_random(*x, 16) for _ in "cs"] for x in ([4096], [1, 1], [3, 1, 1]))
    ids, offsets = paddle.to_tensor([[9]]), itertools.cycle(range(1, 4096))
    cases: dict[str, tuple[Any, Callable[[], list[Any]]]] = {
        "Llama": (model_code.rope_of_llama, lambda: one),
        "rows by ids": (model_code.rope_by_ids, lambda: [*long, ids]),
        "a new offset each step": (model_code.rope_at_an_offset, lambda: [*long, next(offsets)]),
        "Qwen2.5-VL": (model_code.rope_in_sections, lambda: [*three, [2, 3, 3]]),
    }

    def measure(rotation: Any, others: Callable[[], list[Any]]) -> Figures:
        patched, original = (model_code.Layers(rotation, LAYERS) for _ in range(2))
        steps = [lambda _: patched(q, k, *others()), lambda _: original(q, k, *others())]
        with library.patch(patched):
            own, beside = time_in_turns(steps, 31, 4)
        return {"call": own / LAYERS, "beside": beside / LAYERS}

    for name, case in cases.items():
        yield Job("host", row_name(PATCHED, name, state), functools.partial(measure, *case))


def _foreign() -> Figures:
    command = [sys.executable, "-m", "benchmarks.foreign_op"]
    after, before = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    return {"call": statistics.median(after), "beside": statistics.median(before)}


def jobs() -> Iterator[Job]:
    for kind, state in itertools.product((_calls, _patched), STATES):
        yield from kind(state)
    yield Job("host", row_name(FOREIGN, "after and before our import", STATES[0]), _foreign)
