"""Runs and times backward through Paddle's autograd, with none of the copies that it would add."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from benchmarks.gpu import launches, time_graph
from benchmarks.results import Timing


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


def time_backward(
    forward: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Sequence[Tensor]],
    gradients: Sequence[Sequence[Tensor]],
    traffic: int,
) -> Timing:
    """Takes turns with the sets of inputs and their gradients."""
    order = [i % len(inputs) for i in range(launches(traffic))]
    backward = prepare_backward(forward, [inputs[i] for i in order], [gradients[i] for i in order])
    return time_graph(backward, len(order))


def saved_bytes(forward: Callable[[], object]) -> int:
    """Of the tensors that `forward` saves for backward."""
    sizes = []

    def note(x: Tensor) -> Tensor:
        sizes.append(math.prod(x.shape) * x.element_size())
        return x

    with paddle.autograd.saved_tensors_hooks(note, lambda x: x):
        forward()
    return sum(sizes)
