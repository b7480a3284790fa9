"""Prepares a call on distributed tensors, so that the sharding rule can do without traffic."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from ._autograd import record, wants_gradient
from ._library import HAS_SHARDING_RULES
from ._registered import check_shapes, run_op
from ._signature import Angles, Attributes, seq_dim


def require_sharding_rules() -> None:
    if not HAS_SHARDING_RULES:
        raise NotImplementedError(
            "got a distributed tensor, but this build of fused_rope_paddle has no sharding rules: "
            f"they need Paddle 3.3, and this is Paddle {paddle.version.full_version}"
        )


def with_placeholders(angles: Angles) -> Angles:
    """None beside a distributed tensor crashes Paddle. custom_ops/shape.h takes this for None."""
    placeholder = paddle.empty([0] * 5)
    return Angles(*(placeholder if x is None else x for x in angles))


def prepare_angles(operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes) -> Angles:
    """Checks the call, and returns angle inputs with which every shard knows where it lies."""
    require_sharding_rules()
    check_shapes(operands, angles, attributes)  # Before anything is resharded.
    seq = operands[0].shape[seq_dim(attributes.layout)]
    if not _has_entry_per_token(angles, seq):
        angles = angles._replace(position_ids=_arange(seq, paddle.get_device()))
    return with_placeholders(Angles(*(x if x is None else x.detach() for x in angles)))


def rotate_distributed(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> tuple[Tensor, ...]:
    angles = prepare_angles(operands, angles, attributes)
    # The op gets aliases: Paddle makes its plain inputs distributed in place, and ignores no_grad.
    aliases = tuple(x.detach() for x in operands)
    if not wants_gradient(operands):
        return run_op(aliases, angles, attributes)

    def backward(gradients: Sequence[Tensor | None]) -> list[Tensor]:
        gradients = _with_zeros_if_unused(gradients)  # For the sake of a second derivative.
        return [g if d else _gathered(g) for g, d in zip(gradients, distributed, strict=True)]

    distributed = [x.is_dist() or x.stop_gradient for x in operands]
    record(operands, aliases, backward)
    return _with_zeros_if_unused(run_op(aliases, angles, attributes))


def _has_entry_per_token(angles: Angles, seq: int) -> bool:
    """A shard learns where it lies only from an input that the rule can shard along with it."""
    table = angles.radians if angles.cos is None else angles.cos
    if angles.position_ids is not None or table is None:
        return angles.position_ids is not None
    return bool(table.shape[0 if table.ndim == 2 else 1] == seq)


@functools.lru_cache(maxsize=8)
def _arange(length: int, device: str) -> Tensor:
    """`device` is the current one, and only keys the cache."""
    return paddle.arange(length, dtype="int64")


def _gathered(gradient: Tensor) -> Tensor:
    """The gradient of a plain operand, which is the same on every rank."""
    return paddle.distributed.unshard_dtensor(gradient)


def _with_zeros_if_unused(outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An unused output crashes distributed backward, but a PyLayer gets sharded zeros for it."""
    needed = len(outputs) > 1 and wants_gradient(outputs)
    return tuple(_Identity.apply(*outputs) if needed else outputs)


class _Identity(PyLayer):
    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients
