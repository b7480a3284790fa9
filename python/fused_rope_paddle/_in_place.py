"""The rotation in place. Whatever cannot be done so is refused before anything is written."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._autograd import disguised, taking_strided_gradients, wants_gradient, without_gradients
from ._dispatch import placing_shards
from ._distributed import any_distributed, require_sharding_rules
from ._library import native
from ._modes import call_in_any_mode
from ._registered import call, check_rotation_shapes, describe_rotation
from ._signature import OPERAND_NAMES, Angles, Attributes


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

    if any_distributed(operands + angles):
        require_sharding_rules()
        check_rotation_shapes(operands, angles, attributes)
        _require_no_resharding(operands, attributes.layout)
        op, values = describe_rotation(operands, attributes)
        angles = placing_shards(operands[0], angles, attributes)
        histories = call_in_any_mode(f"{op}_inplace", operands, angles, values, distributed=True)
    elif recording:
        op, values = describe_rotation(operands, attributes)
        inputs = tuple(disguised(x.detach() if x.stop_gradient else x) for x in operands)
        outputs = call(f"{op}_inplace", inputs + without_gradients(angles), values)
        histories = tuple(x.detach() for x in operands)
        for history, output in zip(histories, outputs, strict=True):
            native.adopt_history(history, output)  # The output itself may be a disguise.
        histories = tuple(map(taking_strided_gradients, histories))
    else:
        native.rotate_in_place(operands, angles, attributes)
    for i, x in enumerate(operands):
        x._bump_inplace_version()  # An op that saved the old values must notice.
        if recording and not x.stop_gradient:  # Paddle gives the history to the outputs alone.
            native.adopt_history(x, histories[i])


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
