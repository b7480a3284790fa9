"""Data on the GPU and the timing of work there. None of Paddle's own kernels is involved."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.device.cuda.graphs import CUDAGraph

from benchmarks.nvcc import ROOT, Library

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


class Timing(NamedTuple):
    microseconds: float  # The median.
    noise: float  # The interquartile range, as a share of that.


@functools.cache
def _harness() -> Library:
    return Library("harness", [ROOT])


@functools.cache
def _scratch() -> Tensor:
    return random([COLD_BYTES // 4], "float32")


def is_available() -> bool:
    return bool(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count())


def stream() -> int:
    return int(paddle.device.cuda.current_stream().cuda_stream)


def item_bytes(dtype: str) -> int:
    return int(np.dtype(DTYPES[dtype]).itemsize)


def random(shape: Sequence[int], dtype: str) -> Tensor:
    x = paddle.empty(shape, dtype)
    _harness().call("fill", x.data_ptr(), math.prod(shape), [*DTYPES].index(dtype), next(_seeds))
    return x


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


def time_replays(replay: Callable[[], None], count: int, on_stream: int, scratch: Any) -> Timing:
    """`replay` makes `count` launches. `scratch`, of COLD_BYTES, is read to empty the cache."""
    samples, milliseconds = [], ctypes.c_float()
    replay()
    for _ in range(REPLAYS):
        _harness().call("start_timer", scratch.data_ptr(), COLD_BYTES, on_stream)
        replay()
        _harness().call("stop_timer", ctypes.addressof(milliseconds), on_stream)
        samples.append(milliseconds.value * 1000 / count)
    low, median, high = statistics.quantiles(samples)
    return Timing(median, (high - low) / median)


def time_graph(work: Callable[[], object], count: int) -> Timing:
    """Times `work`, which makes `count` launches, as a CUDA graph."""
    scratch, graph = _scratch(), CUDAGraph()
    graph.capture_begin()
    try:
        results = work()  # Kept, so that each launch writes to memory of its own.
    finally:
        graph.capture_end()  # Else every later row would fail too.
    timing = time_replays(graph.replay, count, stream(), scratch)
    del results
    graph.reset()
    return timing


def time_steps(step: Step, traffic: int) -> Timing:
    count = launches(traffic)
    return time_graph(lambda: [step(i) for i in range(count)], count)


def time_queued(step: Step, traffic: int) -> Timing:
    """For what no graph can hold. Each step must take the GPU longer than it takes the host."""
    count = launches(traffic)

    def queue() -> None:
        for i in range(count):
            step(i)

    return time_replays(queue, count, stream(), _scratch())


@functools.cache
def time_copy(traffic: int) -> float:
    """Microseconds to read half of `traffic` and write the other half.

    It takes the faster of cudaMemcpyAsync and a plain kernel: at some sizes the first is slow.
    """
    size = traffic // 32 * 16
    pitch = -(-size // 4096) * 4096  # Each launch has a part of its own, aligned as a tensor is.
    source = random([launches(traffic) * pitch // 4], "float32")
    target = paddle.empty(source.shape, "float32")

    def step(function: str, i: int) -> None:
        addresses = (x.data_ptr() + i * pitch for x in (target, source))
        _harness().call(function, *addresses, size, stream())

    steps = (functools.partial(step, function) for function in ("copy", "copy_by_kernel"))
    return min(time_steps(each, traffic).microseconds for each in steps)
