"""What benchmarks.gpu is for Paddle, for the peers that need PyTorch."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import gpu
from benchmarks.results import Timing


@functools.cache
def is_available() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return bool(torch.cuda.is_available())


def random(shape: Sequence[int], dtype: str) -> Any:
    import torch

    return torch.empty(list(shape), dtype=getattr(torch, dtype), device="cuda").uniform_(-1, 1)


def compiled(function: Callable[..., Any]) -> Any:
    """Compiled for one shape, which is its fastest."""
    import torch

    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def time_steps(step: gpu.Step, traffic: int) -> Timing:
    import torch

    step(0)
    count, graph = gpu.launches(traffic), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [step(i) for i in range(count)]
    timing = gpu.time_replays(graph.replay, torch.cuda.current_stream().cuda_stream, count)
    del results, graph
    torch.cuda.empty_cache()
    return timing


def time_both_ways(
    name: str,
    chain: Callable[..., Any],
    make: Callable[[], tuple[Sequence[Any], Sequence[Any]]],
    variables: int,
    traffic: int,
) -> dict[str, Timing]:
    """Forward and backward, taking turns with several sets of inputs, so that none is cached.

    `make` gives inputs, of which the first `variables` get gradients, and those of the outputs.
    """
    import torch

    sets = [make() for _ in range(gpu.input_sets(traffic))]
    forward = time_steps(lambda i: chain(*sets[i % len(sets)][0]), traffic)
    graphs = []
    for inputs, gradients in sets:
        leaves = [x.requires_grad_() for x in inputs[:variables]]
        graphs.append((chain(*inputs), leaves, gradients))
    backward = gpu.time_queued(
        lambda i: torch.autograd.grad(*graphs[i % len(sets)], retain_graph=True),
        traffic,
        torch.cuda.current_stream().cuda_stream,
    )
    return {name: forward, f"{name} backward": backward}


def rotated(x: Any, cos: Any, sin: Any, pairing: str) -> Any:
    """The chain of ops in model code."""
    import torch

    if pairing == "adjacent_to_half":
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    if pairing == "adjacent":
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)
    return x * cos + turned * sin
