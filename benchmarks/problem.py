"""A work's tensors, the check of its results against the float64 oracle, and its timing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from benchmarks import gpu
from benchmarks.backward import prepare_backward
from benchmarks.records import Figures
from benchmarks.work import Array, Floats, Function, Random, Sample, Work

SEED = 1  # Of dropout, in a call that is checked.
TOLERANCE = {"float16": 2**-8, "bfloat16": 2**-6, "float32": 2e-5, "float8_e4m3fn": 2**-3}
PEER_SLACK = 4  # They round between their steps.


def require_close(name: str, actual: Floats, expected: Floats, tolerance: float) -> None:
    """`tolerance` is a share of the largest value. float16's smallest step is allowed too."""
    error, allowed = np.abs(actual - expected).max(), tolerance * np.abs(expected).max() + 2**-24
    if not error <= allowed:
        raise AssertionError(f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed")


class Problem:
    """Sets of random inputs and gradients to take turns with. The first set is the one checked."""

    def __init__(self, work: Work, random: Random, sets: int | None = None) -> None:
        self.work, sets = work, sets or gpu.input_sets(work.traffic)
        outputs = work.outputs if work.variables else []
        self.inputs = [work.make_inputs(random) for _ in range(sets)]
        self.incoming = [[x.make(random) for x in outputs] for _ in range(sets)]
        last = np.array(work.shape[:2]) - 1
        drawn = np.random.default_rng(0).integers(last + 1, size=(4, 2))
        self._tokens = np.vstack([[0, 0], drawn, last])
        self._sample = Sample(
            self._tokens,
            self.read(work.inputs, self.inputs[0]),
            self.read(outputs, self.incoming[0]),
        )

    def read(self, arrays: Sequence[Array], tensors: Sequence[Any]) -> list[Floats]:
        return [array.read(x, self._tokens) for array, x in zip(arrays, tensors, strict=True)]

    def check(
        self, outputs: Sequence[Any] = (), gradients: Sequence[Any] = (), is_peer: bool = False
    ) -> None:
        work, sample = self.work, self._sample
        if is_peer and outputs:
            sample = dataclasses.replace(sample, peer_outputs=self.read(work.outputs, outputs))
        for name, arrays, tensors, oracle in [
            ("output", work.outputs, outputs, work.forward),
            ("gradient", work.inputs[: work.variables], gradients, work.backward),
        ]:
            if tensors:
                actual = self.read(arrays, tensors)
                for i, expected in enumerate(oracle(sample)):
                    tolerance = TOLERANCE[arrays[i].dtype] * (PEER_SLACK if is_peer else 1)
                    require_close(f"{name} {i}", actual[i], expected, tolerance)

    def prepare_backward(self, function: Function, count: int = 1) -> Callable[[], list[Tensor]]:
        turns = [i % len(self.inputs) for i in range(count)]
        inputs, incoming = ([x[i] for i in turns] for x in (self.inputs, self.incoming))
        return prepare_backward(function, self.work.variables, inputs, incoming)

    def step(self, function: Function) -> gpu.Step:
        return lambda i: function(*self.inputs[i % len(self.inputs)])

    def check_ours(self, function: Function) -> None:
        def gradients() -> list[Tensor]:
            paddle.seed(SEED)
            return self.prepare_backward(function)()

        paddle.seed(SEED)
        self.check(function(*self.inputs[0]))
        if not self.work.variables:
            return
        runs = gradients(), gradients()
        self.check(gradients=runs[0])
        first, second = (self.read(self.work.inputs[: self.work.variables], x) for x in runs)
        for i, pair in enumerate(zip(first, second, strict=True)):
            if not np.array_equal(*pair):
                raise AssertionError(f"gradient {i} holds NaN, or differs between two runs")


def measure(work: Work) -> Figures:
    problem, function = Problem(work, gpu.random), work.fused()
    problem.check_ours(function)
    time_forward = gpu.time_steps if work.can_be_captured else gpu.time_queued
    forward, noise = time_forward(problem.step(function), work.traffic)
    figures = {"forward": forward, "forward copy": gpu.time_copy(work.traffic)}
    if work.variables:
        count = gpu.launches(work.backward_traffic)
        backward = gpu.time_graph(problem.prepare_backward(function, count), count)
        figures["backward"], noise = backward.microseconds, max(noise, backward.noise)
        figures["backward copy"] = gpu.time_copy(work.backward_traffic)
    return figures | {"noise": round(noise, 3)}
