"""The rotation of views in eager mode. The registered ops only ever see copies of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from ._autograd import record, wants_gradient
from ._library import native
from ._signature import Angles, Attributes

Rotate = Callable[[tuple[Tensor, ...], Angles, Attributes], tuple[Tensor, ...]]


def rotate_views(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> tuple[Tensor, ...]:
    outputs = native.rotate(operands, angles, attributes)
    if wants_gradient(operands):
        record_rotation(operands, outputs, angles, attributes, rotate_views)
    return outputs


def record_rotation(
    operands: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    angles: Angles,
    attributes: Attributes,
    rotate: Rotate,
) -> None:
    """Records a rotation that is done already. Backward will use `rotate`."""
    wanted = [i for i, x in enumerate(operands) if not x.stop_gradient]
    shapes = [list(operands[i].shape) for i in wanted]
    versions = [(x, x.inplace_version) for x in angles if x is not None]

    def backward(gradients: Sequence[Tensor | None]) -> list[Tensor]:
        if any(x.inplace_version != version for x, version in versions):
            raise RuntimeError("the rotation's tables or positions were changed before backward")
        arrived = tuple(g for g in gradients if g is not None)
        rotated = iter(rotate(arrived, angles, attributes.for_backward()))
        return [
            _zeros(arrived[0], shape) if g is None else next(rotated)
            for g, shape in zip(gradients, shapes, strict=True)
        ]

    record([operands[i] for i in wanted], [outputs[i] for i in wanted], backward)


def _zeros(like: Tensor, shape: list[int]) -> Tensor:
    """The gradient of an operand whose output went unused."""
    if not like.is_dist():
        return native.zeros(like, shape)
    return paddle.distributed.shard_tensor(
        paddle.zeros(shape, like.dtype), like.process_mesh, like.placements
    )
