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

from ._autograd import wants_gradient
from ._build_info import HAS_SHARDING_RULES
from ._constants import from_numpy

_ONE_AT_A_TIME = "on distributed tensors, {} needs a call with one output"


def any_distributed(tensors: Iterable[Tensor | None]) -> bool:
    for x in tensors:  # noqa: SIM110  A generator would take four times as long.
        if x is not None and hasattr(x, "is_dist") and x.is_dist():
            return True
    return False


def require_sharding_rules() -> None:
    if not HAS_SHARDING_RULES:
        raise NotImplementedError(
            "got a distributed tensor, but this build of fused_rope_paddle has no sharding rules: "
            f"they need Paddle 3.3, and this is Paddle {paddle.version.full_version}"
        )


def with_placeholders(inputs: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """None beside a distributed tensor crashes Paddle. custom_ops/shape.h takes this for None."""
    placeholder = paddle.empty([0] * 5)
    return tuple(placeholder if x is None else x for x in inputs)


def run_distributed(
    op: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Calls a registered op on its differentiable inputs."""
    recording = wants_gradient(inputs)
    # Aliases where they can be: Paddle makes plain inputs distributed, and ignores no_grad.
    outputs = op(*(x if recording and not x.stop_gradient else x.detach() for x in inputs))
    if not recording or len(outputs) == 1:
        return outputs
    outputs = _ZerosIfUnused.apply(*outputs)
    _refuse_second_backward(outputs[0])
    return tuple(map(_one_step_on, outputs))  # A PyLayer would drop what the caller's hooks return.


def _one_step_on(x: Tensor) -> Tensor:
    """The same memory, further along the graph. Other ops would gather uneven shards."""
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
    """On any rank, so that all ranks build the same graph."""
    smallest = list(x.shape)
    for placement, ranks in zip(x.placements, x.process_mesh.shape, strict=True):
        for dim in filter(placement.is_shard, range(x.ndim)):
            smallest[dim] -= -(-smallest[dim] // ranks) * (ranks - 1)
    return bool(min(smallest) <= 0)


def _refuse_hook(hook: object) -> None:
    raise NotImplementedError(_ONE_AT_A_TIME.format("a hook on an output with an empty shard"))


def global_positions(seq: int | Tensor, descending: bool = False) -> Tensor:
    """As ids, for the rule to slice like the sequence."""
    bounds = (seq - 1, -1, -1) if descending else (0, seq, 1)
    if paddle.in_dynamic_mode():
        return _arange(bounds, paddle.get_device())
    return paddle.arange(*bounds, dtype="int64")


@functools.lru_cache(maxsize=16)
def _arange(bounds: tuple[int, int, int], device: str) -> Tensor:
    """`device` is the current one. Under a CUDA graph, paddle.arange would cache it unwritten."""
    return from_numpy(np.arange(*bounds, dtype=np.int64))


class _ZerosIfUnused(PyLayer):
    """An unused output crashes distributed backward, but a PyLayer gets sharded zeros for it."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        if paddle.is_grad_enabled():  # An unused gradient would crash the next order.
            raise NotImplementedError(_ONE_AT_A_TIME.format("create_graph"))
        return gradients


def _refuse_second_backward(output: Tensor) -> None:
    """A PyLayer crashes when it runs again, but runs the hooks of its outputs first."""
    passes = itertools.count()

    def hook(_: Tensor | None) -> None:
        if next(passes):
            raise NotImplementedError(_ONE_AT_A_TIME.format("a second backward"))

    output.register_hook(hook)
