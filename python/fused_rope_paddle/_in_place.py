"""The rotation in place. Whatever cannot be done so is refused before anything is written."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._autograd import wants_gradient
from ._distributed import prepare_angles, rotate_distributed
from ._library import native
from ._registered import run_op
from ._signature import OPERAND_NAMES, Angles, Attributes
from ._views import record_rotation, rotate_views


def rotate_in_place(operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes) -> None:
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(
            "rotate_ needs eager mode: a static program would not update the tensor that a view "
            "came from, and it reuses memory by itself. Call the layer instead."
        )
    recording = wants_gradient(operands)
    if recording:
        for name, x in zip(OPERAND_NAMES, operands, strict=False):
            if x.is_leaf and not x.stop_gradient:
                raise ValueError(f"{name} must not be a leaf that wants a gradient, got one")

    if any(x is not None and x.is_dist() for x in operands + angles):
        prepared = prepare_angles(operands, angles, attributes)
        _require_no_resharding(operands, attributes.layout)
        run_op(tuple(x.detach() for x in operands), prepared, attributes, in_place=True)
        rotate = rotate_distributed
    else:
        native.rotate_in_place(operands, angles, attributes)
        rotate = rotate_views
    for x in operands:
        x._bump_inplace_version()  # An op that saved the old values must notice.
    if recording:
        record_rotation(operands, operands, angles, attributes, rotate)


def _require_no_resharding(operands: tuple[Tensor, ...], layout: str) -> None:
    """The op would overwrite the resharded copy, and not the caller's tensor."""

    def of_tokens(x: Tensor) -> list[object]:
        return [
            None if p.is_replicated() or p.is_shard(layout.index("h")) else p for p in x.placements
        ]

    for name, x in zip(OPERAND_NAMES, operands, strict=False):
        if not x.is_dist() or not x._local_value().is_contiguous():
            raise ValueError(
                f"{name} must be distributed and contiguous when any input is distributed, "
                "to be rotated in place, got a plain tensor or a view"
            )
        if any(p.is_partial() or p.is_shard(x.ndim - 1) for p in x.placements):
            raise ValueError(
                f"{name} must be neither partial nor sharded along head_dim to be rotated in "
                f"place, got {x.placements}"
            )
        if of_tokens(x) != of_tokens(operands[0]) or x.process_mesh != operands[0].process_mesh:
            raise ValueError(
                f"{name} must be sharded like q, {operands[0].placements}, along batch and "
                f"sequence to be rotated in place, got {x.placements}"
            )
