"""Data on the GPU and the timing of work there. None of Paddle's own kernels is involved."""

from __future__ import annotations

import ctypes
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

from benchmarks.nvcc import ROOT, Library
from benchmarks.results import Timing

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


@functools.cache
def _harness() -> Library:
    return Library("harness", [f"-I{ROOT}"])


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


def upload(array: NDArray[Any], dtype: str) -> Tensor:
    rounded = np.ascontiguousarray(array, DTYPES[dtype])
    return paddle.to_tensor(rounded.view(np.uint16) if dtype == "bfloat16" else rounded)


def read_rows(address: int, rows: int, width: int, pitch: int, dtype: str) -> NDArray[np.float64]:
    host, size = np.empty((rows, width), DTYPES[dtype]), item_bytes(dtype)
    _harness().call(
        "read_rows", host.ctypes.data, address, rows, width * size, max(pitch, width) * size
    )
    return host.astype(np.float64)


def last_rows(x: Any, rows: int, width: int, dtype: str) -> NDArray[np.float64]:
    """Of a contiguous tensor, be it Paddle's or PyTorch's."""
    start = (math.prod(x.shape) - rows * width) * item_bytes(dtype)
    return read_rows(x.data_ptr() + start, rows, width, width, dtype)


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
    return Timing.of(samples)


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


def time_queued(step: Step, traffic: int, on_stream: int | None = None) -> Timing:
    """For what no graph can hold. Each step must take the GPU longer than it takes the host."""
    count = launches(traffic)

    def queue() -> None:
        for i in range(count):
            step(i)

    return time_replays(queue, stream() if on_stream is None else on_stream, count)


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
