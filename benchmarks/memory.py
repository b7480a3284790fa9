"""Measures what a rotation allocates, by the counters of Paddle's allocator."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable, Iterator

import paddle
from paddle.device import cuda

from benchmarks import gpu
from benchmarks.backward import prepare_backward
from benchmarks.rope import Problem
from benchmarks.rope_cases import Case, cases

HEADER = (
    "Memory, as shares of the bytes of q and k.\n"
    f"{'shape':22}{'variant':22}{'forward':>10}{'kept':>10}{'backward':>10}"
)


@dataclasses.dataclass(frozen=True)
class Usage:
    """Shares of the bytes of q and k."""

    shape: str
    variant: str
    forward: float  # The peak.
    kept: float  # What backward keeps alive, once the caller lets go of inputs and outputs.
    backward: float  # The peak.

    def format(self) -> str:
        shares = "".join(f"{x:10.4f}" for x in (self.forward, self.kept, self.backward))
        return f"{self.shape:22}{self.variant:22}{shares}"


def _in_use() -> int:
    gc.collect()
    return int(cuda.memory_allocated())


def _peak(work: Callable[[], object]) -> int:
    # Paddle 2.6 cannot reset its peak, so fill the memory up to it.
    ballast = paddle.empty([cuda.max_memory_allocated() - _in_use() + 1], "uint8")
    before = _in_use()
    work()
    del ballast
    return int(cuda.max_memory_allocated()) - before


def measure(case: Case) -> Usage:
    problem = Problem(case)
    problem.check("forward", problem.operands[0], lambda: problem.step(0))
    forward = _peak(lambda: problem.step(0))

    before = _in_use()
    inputs = [gpu.random(x.shape, case.dtype) for x in problem.operands[0]]
    backward = prepare_backward(problem.rotate, [inputs], problem.operands[:1])
    del inputs
    kept = _in_use() - before

    size = case.operand_traffic / 2
    return Usage(str(case.shape), case.variant, forward / size, kept / size, _peak(backward) / size)


def measure_all() -> Iterator[Usage]:
    return (measure(case) for case in cases() if case.group == "drop-in")
