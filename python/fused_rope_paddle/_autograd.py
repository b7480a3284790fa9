"""Gives tensors that were computed outside autograd a backward function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

# From the outputs' gradients, as they lie and None where unused, to the inputs' gradients.
Backward = Callable[[Sequence[Tensor | None]], Sequence[Tensor]]


def wants_gradient(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if not tensor.stop_gradient:
            return bool(paddle.is_grad_enabled())
    return False


def record(inputs: Sequence[Tensor], outputs: Sequence[Tensor], backward: Backward) -> None:
    """Makes `outputs` depend on `inputs`, saving neither. An output may be its own input.

    One PyLayer would do, but for paddle.grad: it forbids a PyLayer to return a gradient that was
    not asked for, and does not say which those are. So _Join calls `backward` once and returns
    nothing, and each input's _Deliver, which runs only if it is wanted, returns its share.
    """
    shares: dict[int, Tensor] = {}
    links = [_Deliver.apply(x, shares, i) for i, x in enumerate(inputs) if not x.stop_gradient]
    # The outputs go in a function because Paddle takes every tensor argument for an input.
    _Join.apply(lambda: tuple(outputs), backward, shares, *links)


# Stands for an edge of the graph. Its value is never read.
_LINK = Tensor(value=np.zeros(1, "float32"), place=paddle.CPUPlace())


class _Deliver(PyLayer):
    @staticmethod
    def forward(ctx: Any, _: Tensor, shares: dict[int, Tensor], index: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shares, ctx.index = shares, index
        return _LINK.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> Tensor | None:
        return ctx.shares.pop(ctx.index, None)


class _Join(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        outputs: Callable[[], tuple[Tensor, ...]],
        backward: Backward,
        shares: dict[int, Tensor],
        *links: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.compute, ctx.shares, ctx.links = backward, shares, len(links)
        return outputs()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        if any(gradient is not None for gradient in gradients):
            ctx.shares.update(enumerate(ctx.compute(gradients)))
        return (None,) * int(ctx.links)
