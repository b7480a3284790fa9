"""Calls a registered op as the current mode needs it: eager or static, plain or distributed."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ._autograd import without_gradients
from ._distributed import require_sharding_rules, run_distributed, with_placeholders
from ._registered import call
from ._to_static import refuse_shards_under_jit


def call_in_any_mode(
    op: str,
    variables: tuple[Tensor, ...],
    constants: tuple[Tensor | None, ...],
    attributes: tuple[object, ...],
    distributed: bool,
    kept: int | None = None,
) -> Sequence[Tensor]:
    """Only `variables` get gradients. `kept` counts the outputs, if the rest are for backward."""
    if distributed:
        require_sharding_rules()
    if not paddle.in_dynamic_mode():
        refuse_shards_under_jit(distributed)
        if distributed:
            constants = with_placeholders(constants)
        return call(op, variables + constants, attributes)[:kept]
    if not distributed:
        return call(op, variables + without_gradients(constants), attributes)[:kept]
    aliases = with_placeholders(x if x is None else x.detach() for x in constants)
    return run_distributed(lambda *xs: call(op, xs + aliases, attributes)[:kept], variables)


def extent(x: Tensor, dim: int) -> int | Tensor:
    """The length of a dimension: a number if the program knows it, else a tensor."""
    return x.shape[dim] if x.shape[dim] >= 0 else paddle.shape(x)[dim]
