"""Chooses how a rotation reaches the kernel."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ._autograd import disguised, taking_strided_gradients, wants_gradient, without_gradients
from ._distributed import any_distributed, global_positions
from ._library import native
from ._modes import call_in_any_mode, extent
from ._registered import call, check_rotation_shapes, describe_rotation
from ._signature import Angles, Attributes, seq_dim


def rotate(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> Sequence[Tensor]:
    """The operands and angle inputs must be tensors; all else about them is checked here."""
    distributed = any_distributed(operands + angles)
    if distributed or not paddle.in_dynamic_mode():
        check_rotation_shapes(operands, angles, attributes)  # Before anything is resharded.
        angles = placing_shards(operands[0], angles, attributes) if distributed else angles
        op, values = describe_rotation(operands, attributes)
        return call_in_any_mode(op, operands, angles, values, distributed)
    if not wants_gradient(operands):  # Paddle's dispatch costs several decode steps of GPU time.
        return native.rotate(operands, angles, attributes)
    op, values = describe_rotation(operands, attributes)
    outputs = call(op, (*map(disguised, operands), *without_gradients(angles)), values)
    return list(map(taking_strided_gradients, outputs))


def placing_shards(q: Tensor, angles: Angles, attributes: Attributes) -> Angles:
    """A shard learns where it lies only from an input that the rule can shard along with it."""
    if angles.position_ids is not None:
        return angles
    seq = extent(q, seq_dim(attributes.layout))
    table = angles.radians if angles.cos is None else angles.cos
    # Not in a program: there the op checks the length of ids, so a misplaced shard cannot pass.
    if paddle.in_dynamic_mode() and table is not None and table.shape[table.ndim > 2] == seq:
        return angles
    return angles._replace(position_ids=global_positions(seq))
