"""The ops of model code in PyTorch, as they are and under torch.compile.

Compiling takes far longer than timing. So the rows are shared among processes, which compile at
once, and then time one row at a time while the others wait.
"""

from __future__ import annotations

import functools
import importlib.util
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import paddle

from benchmarks import gpu
from benchmarks.problem import Problem
from benchmarks.records import COMPILED, EAGER, Figures, Job
from benchmarks.work import Entry, Function, Work, asking_for

MAX_PROCESSES = 14  # Each takes a few GiB of the card's memory.
_T = TypeVar("_T")


def jobs(groups: Mapping[str, Sequence[Entry]]) -> Iterator[Job]:
    """Starts the processes, which leave the GPU alone until the first job is asked for."""
    rows = asking_for(COMPILED, groups)
    count = min(len(rows), MAX_PROCESSES, max(len(os.sched_getaffinity(0)) - 2, 1))
    context = multiprocessing.get_context("spawn")
    processes = [ProcessPoolExecutor(1, context) for _ in range(count)]
    imports = [process.submit(_import_torch) for process in processes]

    def in_process(i: int, task: Callable[[Work], _T]) -> _T:
        return processes[i % count].submit(_run, task, rows[i][1].work.for_torch()).result()

    def prepare(i: int) -> None:
        if imports[i % count].result():
            in_process(i, _compile)

    def measure(i: int, prepared: Future[None], peer: str) -> Figures:
        prepared.result()
        return in_process(i, functools.partial(_measure, peer))

    def when_compiled() -> Iterator[Job]:
        paddle.device.cuda.empty_cache()
        with ThreadPoolExecutor(len(rows) or 1) as waiting:
            prepared = [waiting.submit(prepare, i) for i in range(len(rows))]
        if all(x.exception() or x.result() for x in imports):
            for i, (group, entry) in enumerate(rows):
                for peer in (x for x in entry.peers if x in (COMPILED, EAGER)):
                    yield Job(group, entry.name, functools.partial(measure, i, prepared[i], peer))
        else:
            print(f"Missing, {COMPILED}: it needs PyTorch with CUDA")
        with ThreadPoolExecutor(count or 1) as waiting:
            list(waiting.map(ProcessPoolExecutor.shutdown, processes))

    return when_compiled()


def _import_torch() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    os.nice(10)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other processes have the other cores.
    import torch

    importlib.import_module("torch._inductor.compile_fx")  # It takes seconds.
    torch._dynamo.config.recompile_limit = 256  # Rows share their code.
    torch._functorch.config.donated_buffer = False  # Backward runs many times on one forward.
    return bool(torch.cuda.is_available())


@functools.cache
def _stream() -> Any:
    """Backward runs on its forward's stream, and a graph cannot capture the default one."""
    import torch

    return torch.cuda.Stream()


def _run(task: Callable[[Work], _T], work: Work) -> _T:
    import torch

    try:
        with torch.cuda.stream(_stream()):
            return task(work)
    except Exception as error:  # Many of PyTorch's own cannot pass between processes.
        raise RuntimeError("".join(traceback.format_exception_only(error)).strip()) from error
    finally:
        torch.cuda.empty_cache()


@functools.cache
def _function(work: Work, peer: str) -> Function:
    import torch

    chain: Function = work.chain()
    # For one shape, which is its fastest.
    return torch.compile(chain, dynamic=False, fullgraph=True) if peer == COMPILED else chain


def _random(shape: Sequence[int], dtype: str) -> Any:
    import torch

    return torch.empty(list(shape), dtype=getattr(torch, dtype), device="cuda").uniform_(-1, 1)


def _record(problem: Problem, function: Function, turn: int) -> tuple[Any, Callable[[], Any]]:
    """Runs forward on a set of inputs. Returns the outputs, and what runs their backward."""
    import torch

    inputs, count = problem.inputs[turn], problem.work.variables
    leaves = [x.detach().requires_grad_() for x in inputs[:count]]
    outputs = function(*leaves, *inputs[count:])
    incoming = problem.incoming[turn]
    return outputs, lambda: torch.autograd.grad(outputs, leaves, incoming, retain_graph=True)


def _check(problem: Problem, function: Function) -> None:
    problem.check(function(*problem.inputs[0]), is_peer=True)
    outputs, backward = _record(problem, function, 0)
    problem.check(outputs, backward(), is_peer=True)


def _compile(work: Work) -> None:
    _check(Problem(work, _random, sets=1), _function(work, COMPILED))


def _time(step: gpu.Step, traffic: int) -> float:
    import torch

    count, graph = gpu.launches(traffic), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_stream()):
        results = [step(i) for i in range(count)]
    scratch = _random([gpu.COLD_BYTES // 4], "float32")
    timing = gpu.time_replays(graph.replay, count, _stream().cuda_stream, scratch)
    del results
    return timing.microseconds


def _measure(peer: str, work: Work) -> Figures:
    problem, function = Problem(work, _random), _function(work, peer)
    _check(problem, function)
    forward = _time(problem.step(function), work.traffic)
    backwards = [_record(problem, function, turn)[1] for turn in range(len(problem.inputs))]
    backward = _time(lambda i: backwards[i % len(backwards)](), work.backward_traffic)
    return {f"{peer} forward": forward, f"{peer} backward": backward}
