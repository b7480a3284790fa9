"""Prepares a call on distributed tensors, so that the sharding rule can do without traffic."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from .._build_info import HAS_SHARDING_RULES
from .autograd import refuse_third_derivative
from .constants import from_numpy
from .native import native

_ONE_AT_A_TIME = "on distributed tensors, {} needs a call with one output"


def is_distributed(x: Tensor | None) -> bool:
    return x is not None and hasattr(x, "is_dist") and x.is_dist()


def require_sharding_rules() -> None:
    if not HAS_SHARDING_RULES:
        raise NotImplementedError(
            "got a distributed tensor, but this build of fused_rope_paddle has no sharding rules: "
            f"they need Paddle 3.1 or later, and this is Paddle {paddle.version.full_version}"
        )


def with_placeholders(inputs: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """None beside a distributed tensor crashes Paddle, so our ops take this shape for None."""
    placeholder = paddle.empty([0] * 5)
    return tuple(placeholder if x is None else x for x in inputs)


def wants_gradient(tensors: Iterable[Tensor]) -> bool:
    return paddle.is_grad_enabled() and not all(x.stop_gradient for x in tensors)


def is_contiguous_shard(x: Tensor) -> bool:
    return bool(x.is_dist() and x._local_value().is_contiguous())


def as_plain(x: Tensor) -> Tensor:
    """The whole of x as a plain tensor. Unlike unshard_dtensor, it lets gradients through."""
    mesh = x.process_mesh
    everywhere = [dist.Replicate()] * mesh.ndim
    whole = dist.reshard(x, mesh, everywhere)
    return dist.auto_parallel.api.dtensor_to_local(whole, mesh, everywhere)


def call_eagerly(
    op: Callable[..., Sequence[Tensor]],
    variables: Sequence[Tensor],
    constants: Sequence[Tensor | None],
) -> Sequence[Tensor]:
    """Calls a named op. Only `variables` get gradients."""
    recording = wants_gradient(variables)
    # Detached where possible: Paddle ignores no_grad here, and makes plain inputs distributed.
    outputs = op(
        *(x if recording and not x.stop_gradient else x.detach() for x in variables),
        *with_placeholders(x if x is None else x.detach() for x in constants),
    )
    if not recording:
        return outputs
    outputs = tuple(map(_accepting_any_gradient, outputs))
    if len(outputs) == 1:
        refuse_third_derivative(outputs[0])
        return outputs
    outputs = _FirstOrderOnly.apply(*outputs)
    _refuse_second_backward(outputs[0])
    return tuple(_accepting_any_gradient(_with_node_for_hooks(x)) for x in outputs)


def _accepting_any_gradient(output: Tensor) -> Tensor:
    """An unused output crashes distributed backward, so it gets sharded zeros."""
    native.accept_any_gradient(output)
    return output


def _with_node_for_hooks(x: Tensor) -> Tensor:
    """A PyLayer drops what the hooks on its outputs return, so this puts a step after it.

    The step is a reshard that changes nothing. Other ops would gather uneven shards.
    """
    if _has_empty_shard(x):  # Its gradient would crash the reshard.
        x.register_hook = _refuse_hook
        return x
    placements = []
    for placement in x.placements:
        # Where two axes shard one dimension, Paddle shows the details only as text.
        found = re.fullmatch(r"Shard\(dim=(\d+), shard_order=(\d+)\)", str(placement))
        placements.append(
            dist.Shard(int(found[1]), shard_order=int(found[2])) if found else placement
        )
    return dist.reshard(x, x.process_mesh, placements)


def _has_empty_shard(x: Tensor) -> bool:
    """Whether any rank's shard is empty, so that all ranks decide alike."""
    smallest = list(x.shape)
    for placement, ranks in zip(x.placements, x.process_mesh.shape, strict=True):
        for dim in filter(placement.is_shard, range(x.ndim)):
            smallest[dim] -= -(-smallest[dim] // ranks) * (ranks - 1)
    return bool(min(smallest) <= 0)


def _refuse_hook(hook: object) -> None:
    raise NotImplementedError(_ONE_AT_A_TIME.format("a hook on an output with an empty shard"))


def global_positions(seq: int | Tensor, descending: bool = False) -> Tensor:
    """0 to seq - 1 as ids, which the sharding rule slices as it does the sequence."""
    bounds = (seq - 1, -1, -1) if descending else (0, seq, 1)
    if paddle.in_dynamic_mode():
        return _arange(bounds, paddle.get_device())
    return paddle.arange(*bounds, dtype="int64")


@functools.lru_cache(maxsize=16)
def _arange(bounds: tuple[int, int, int], device: str) -> Tensor:
    """`device` keys the cache. Not paddle.arange, which a CUDA graph's capture would not run."""
    return from_numpy(np.arange(*bounds, dtype=np.int64))


class _FirstOrderOnly(PyLayer):
    """Refuses create_graph, which only a PyLayer can see."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        # Under paddle.grad, Paddle 3.1 and 3.2 crash as they make zeros for an unused output.
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        if paddle.is_grad_enabled():  # The next derivative would crash on an unused gradient.
            raise NotImplementedError(_ONE_AT_A_TIME.format("create_graph"))
        return gradients


def _refuse_second_backward(output: Tensor) -> None:
    """A PyLayer's second backward crashes, so a hook, which runs before it, raises instead."""
    passes = itertools.count()

    def hook(_: Tensor | None) -> None:
        if next(passes):
            raise NotImplementedError(_ONE_AT_A_TIME.format("a second backward"))

    output.register_hook(hook)
