"""Times the Python calls on a decoding step, beside a bare call of the op that each stands for."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor

from benchmarks.results import Timing
from fused_rope_paddle import (
    RotaryEmbedding,
    _registered,
    fused_rotary_position_embedding,
    masked_softmax_dropout,
    rms_norm_rope,
)

HEADER = (
    f"Microseconds on the host.\n{'call':34}{'gradient':10}{'Python':>8}{'bare op':>8}{'ratio':>8}"
)


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    records_gradient: bool
    python: Timing
    bare: Timing

    @property
    def ratio(self) -> float:
        return self.python.microseconds / self.bare.microseconds

    def format(self) -> str:
        times = f"{self.python.microseconds:8.1f}{self.bare.microseconds:8.1f}{self.ratio:8.2f}"
        return f"{self.name:34}{'recorded' if self.records_gradient else 'none':10}{times}"


def time_in_turns(
    steps: Sequence[Callable[[int], object]], rounds: int, calls: int
) -> list[Timing]:
    """By the host's clock. Taking turns exposes each step to the same changes in the machine."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, samples, strict=True):
            start = time.perf_counter()
            for i in range(calls):
                step(i)
            own.append((time.perf_counter() - start) * 1e6 / calls)
    return [Timing.of(own) for own in samples]


def measure_all() -> Iterator[Call]:
    def random(*shape: int) -> Tensor:
        return paddle.to_tensor(np.random.default_rng(0).standard_normal(shape, np.float32))

    q, k, qkv = random(1, 1, 32, 128), random(1, 1, 8, 128), random(1, 1, 48 * 128)
    table, layer = random(1, 128), RotaryEmbedding(128)
    calls: dict[str, Callable[[int], object]] = {
        "fused_rotary_position_embedding": lambda _: fused_rotary_position_embedding(
            q, k, None, table, table
        ),
        "RotaryEmbedding": lambda _: layer(q, k, 1000),
        "split_qkv": lambda _: layer.split_qkv(qkv, 32, 8, 1000),
        "rms_norm_rope": lambda _: rms_norm_rope(q, table, table),
        "masked_softmax_dropout": lambda _: masked_softmax_dropout(q, p=0.1),
    }
    for name, call in calls.items():
        yield from _measure(name, call, [q, k, qkv])


def _measure(name: str, call: Callable[[int], object], variables: list[Tensor]) -> Iterator[Call]:
    run, arguments = _registered._run_custom_op, None
    for recording in (True, False):  # Only the first goes to the op, and shows its arguments.
        for x in variables:
            x.stop_gradient = not recording
        with mock.patch.object(_registered, "_run_custom_op", wraps=run) as spy:
            call(0)
        arguments = arguments or spy.call_args.args
        python, bare = time_in_turns([call, lambda _, args=arguments: run(*args)], 15, 200)  # type: ignore[misc]
        yield Call(name, recording, python, bare)
