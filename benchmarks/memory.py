"""Measures what calls allocate, by the counters of Paddle's allocator."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator

import paddle
from paddle.device import cuda

from benchmarks import gpu
from benchmarks.problem import Problem
from benchmarks.records import Figures, Job
from benchmarks.rotation import ACROSS_HEADS, BY_HEAD, ByTables
from benchmarks.work import Entry, Shape, Work


def _peak(call: Callable[[], object]) -> int:
    gc.collect()
    # Paddle 2.6 cannot reset its peak, so fill the memory up to it.
    ballast = paddle.empty([cuda.max_memory_allocated() - cuda.memory_allocated() + 1], "uint8")
    before = int(cuda.memory_allocated())
    call()
    del ballast
    return int(cuda.max_memory_allocated()) - before


def _measure(work: Work) -> Figures:
    """Each peak as a share of the bytes of the results."""
    problem, function = Problem(work, gpu.random, sets=1), work.fused()
    problem.check_ours(function)
    forward = _peak(lambda: function(*problem.inputs[0]))
    backward = _peak(problem.prepare_backward(function))
    return {
        "forward peak": forward / sum(x.size for x in work.outputs),
        "backward peak": backward / sum(x.size for x in work.inputs[: work.variables]),
    }


def jobs() -> Iterator[Job]:
    for norm in ("", BY_HEAD, ACROSS_HEADS):
        work = ByTables(Shape(4, 4096, 32, 8, 128), norm=norm, transposed=True, projection=True)
        yield Job("memory", Entry("Views", work).name, functools.partial(_measure, work))
