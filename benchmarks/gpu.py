"""Data on the GPU and the timing of work there. None of Paddle's own kernels is involved."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.device.cuda.graphs import CUDAGraph

from benchmarks.nvcc import Library

DTYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float8_e4m3fn": ml_dtypes.float8_e4m3fn,
}
REPLAYS = 9
COLD_BYTES = 2**29  # Many times the cache of any card.
_seeds = itertools.count()

# Does the work once on the i-th set of inputs, and returns what it made.
Step = Callable[[int], object]


@dataclasses.dataclass(frozen=True)
class Timing:
    microseconds: float  # The median.
    noise: float  # The interquartile range, as a share of that.

    def __add__(self, other: Timing) -> Timing:
        return Timing(self.microseconds + other.microseconds, max(self.noise, other.noise))


@functools.cache
def _harness() -> Library:
    return Library("harness")


@functools.cache
def _scratch() -> Tensor:
    return random([COLD_BYTES // 4], "float32")


def stream() -> int:
    return int(paddle.device.cuda.current_stream().cuda_stream)


def item_bytes(dtype: str) -> int:
    return int(np.dtype(DTYPES[dtype]).itemsize)


def random(shape: Sequence[int], dtype: str) -> Tensor:
    x = paddle.empty(shape, dtype)
    _harness().call("fill", x.data_ptr(), math.prod(shape), [*DTYPES].index(dtype), next(_seeds))
    return x


def upload(array: NDArray[Any], dtype: str) -> Tensor:
    rounded = np.ascontiguousarray(array, DTYPES[dtype])
    return paddle.to_tensor(rounded.view(np.uint16) if dtype == "bfloat16" else rounded)


def read_rows(address: int, rows: int, width: int, pitch: int, dtype: str) -> NDArray[np.float64]:
    host, size = np.empty((rows, width), DTYPES[dtype]), item_bytes(dtype)
    _harness().call(
        "read_rows", host.ctypes.data, address, rows, width * size, max(pitch, width) * size
    )
    return host.astype(np.float64)


def input_sets(traffic: int) -> int:
    """How many sets of inputs to take turns with, so that none is still cached at its next."""
    return min(max(COLD_BYTES // traffic + 1, 2), launches(traffic))


def launches(traffic: int) -> int:
    """Enough in one graph that starting it costs nothing."""
    return min(max(2**32 // traffic, 1), 64)


def time_replays(replay: Callable[[], None], on_stream: int, count: int) -> Timing:
    samples, milliseconds = [], ctypes.c_float()
    replay()
    for _ in range(REPLAYS):
        _harness().call("start_timer", _scratch().data_ptr(), COLD_BYTES, on_stream)
        replay()
        _harness().call("stop_timer", ctypes.addressof(milliseconds), on_stream)
        samples.append(milliseconds.value * 1000 / count)
    low, median, high = statistics.quantiles(samples)
    return Timing(median, (high - low) / median)


def time_graph(work: Callable[[], object], count: int) -> Timing:
    """Times `work`, which makes `count` launches, as a CUDA graph."""
    _scratch()
    graph = CUDAGraph()
    graph.capture_begin()
    results = work()  # Kept, so that each launch writes to memory of its own.
    graph.capture_end()
    timing = time_replays(graph.replay, stream(), count)
    del results
    graph.reset()
    return timing


def time_steps(step: Step, traffic: int) -> Timing:
    count = launches(traffic)
    return time_graph(lambda: [step(i) for i in range(count)], count)


def time_calls(step: Step, count: int, synchronize: Callable[[], None]) -> float:
    """Microseconds per call in a plain Python loop, the wait for the GPU included."""
    samples = []
    for _ in range(5):
        synchronize()
        start = time.perf_counter()
        for i in range(count):
            step(i)
        synchronize()
        samples.append((time.perf_counter() - start) * 1e6 / count)
    return statistics.median(samples)


@functools.cache
def time_copy(traffic: int) -> Timing:
    """Reads half of `traffic` and writes the other half.

    It takes the faster of cudaMemcpyAsync and a plain kernel: at some sizes the first is slow.
    """
    size = traffic // 32 * 16
    sources = [random([size // 2], "bfloat16") for _ in range(input_sets(traffic))]

    def step(function: str, i: int) -> Tensor:
        source, target = sources[i % len(sources)], paddle.empty([size // 2], "bfloat16")
        _harness().call(function, target.data_ptr(), source.data_ptr(), size, stream())
        return target

    timings = [time_steps(functools.partial(step, x), traffic) for x in ("copy", "copy_by_kernel")]
    return min(timings, key=lambda timing: timing.microseconds)


class _Root(paddle.autograd.PyLayer):
    """Hands backward its gradients as they are, where paddle.grad would time a copy of each."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[[], list[Tensor]], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return paddle.empty([1])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(ctx.gradients())


class _Sink(paddle.autograd.PyLayer):
    """Keeps the gradient that arrives, where a leaf would time a copy of it."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, x: Callable[[], Tensor], kept: dict[int, Tensor]) -> Tensor:
        ctx.kept, ctx.index = kept, len(kept)
        kept[ctx.index] = None
        return x().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        ctx.kept[ctx.index] = gradient


def prepare_backward(
    forward: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Sequence[Tensor]],
    gradients: Sequence[Sequence[Tensor]],
) -> Callable[[], list[Tensor]]:
    """Runs `forward(i, *inputs[i])` for each i. The result runs backward for them all."""
    kept: dict[int, Tensor] = {}
    anchor, seed = paddle.empty([1]), paddle.empty([1])
    anchor.stop_gradient = False
    outputs = [
        out
        for i, operands in enumerate(inputs)
        for out in forward(i, *(_Sink.apply(anchor, lambda x=x: x, kept) for x in operands))
    ]
    root = _Root.apply(lambda: [g for each in gradients for g in each], *outputs)

    def backward() -> list[Tensor]:
        root.backward(seed)
        return list(kept.values())

    return backward
