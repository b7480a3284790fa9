"""The rotation of views in eager mode. The registered ops only ever see copies of those."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from ._autograd import record, wants_gradient
from ._library import native
from ._signature import Angles, Attributes


def rotate_views(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes, transposed: bool = False
) -> tuple[Tensor, ...]:
    outputs = native.rotate(operands, angles, attributes, transposed)
    if wants_gradient(operands):
        _record_rotation(operands, outputs, angles, attributes, transposed)
    return outputs


def _record_rotation(
    operands: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    angles: Angles,
    attributes: Attributes,
    transposed: bool,
) -> None:
    wanted = [i for i, x in enumerate(operands) if not x.stop_gradient]
    shapes = [list(operands[i].shape) for i in wanted]
    versions = [(x, x.inplace_version) for x in angles if x is not None]

    # The rotation is linear, so its gradient is its transpose, to any order.
    def backward(gradients: Sequence[Tensor | None]) -> list[Tensor]:
        if any(x.inplace_version != version for x, version in versions):
            raise RuntimeError("the rotation's tables or positions were changed before backward")
        arrived = tuple(g for g in gradients if g is not None)
        rotated = iter(rotate_views(arrived, angles, attributes, not transposed))
        return [
            native.zeros(arrived[0], shape) if g is None else next(rotated)
            for g, shape in zip(gradients, shapes, strict=True)
        ]

    record([operands[i] for i in wanted], [outputs[i] for i in wanted], backward)
