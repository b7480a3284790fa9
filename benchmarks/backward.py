"""Runs backward through Paddle's autograd, with none of the copies that it would add."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor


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
    variables: int,
    inputs: Sequence[Sequence[Tensor]],
    gradients: Sequence[Sequence[Tensor]],
) -> Callable[[], list[Tensor]]:
    """Runs `forward` on each set of inputs, of which the first `variables` get gradients.

    The result runs backward for them all, from each set's `gradients` of the outputs.
    """
    kept: dict[int, Tensor] = {}
    anchor, seed = paddle.empty([1]), paddle.empty([1])
    anchor.stop_gradient = False
    outputs: list[Tensor] = []
    for each in inputs:
        tracked = [_Sink.apply(anchor, lambda x=x: x, kept) for x in each[:variables]]
        outputs += forward(*tracked, *each[variables:])
    root = _Root.apply(lambda: [g for each in gradients for g in each], *outputs)

    def backward() -> list[Tensor]:
        root.backward(seed)
        return list(kept.values())

    return backward
