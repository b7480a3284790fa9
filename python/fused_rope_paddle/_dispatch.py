"""Chooses how a rotation reaches the kernel."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._autograd import constant, disguised, taking_strided_gradients, wants_gradient
from ._distributed import prepare_angles, run_distributed
from ._library import native
from ._registered import run_op
from ._signature import Angles, Attributes
from ._static import rotate_static


def rotate(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> tuple[Tensor, ...]:
    """The operands and angle inputs must be tensors; all else about them is checked here."""
    if not paddle.in_dynamic_mode():
        return rotate_static(operands, angles, attributes)
    if any(x is not None and x.is_dist() for x in operands + angles):
        prepared = prepare_angles(operands, angles, attributes)
        return run_distributed(lambda *inputs: run_op(inputs, prepared, attributes), operands)
    if not wants_gradient(operands):  # Paddle's dispatch costs several decode steps of GPU time.
        return native.rotate(operands, angles, attributes)
    outputs = run_op(tuple(map(disguised, operands)), Angles(*map(constant, angles)), attributes)
    return tuple(map(taking_strided_gradients, outputs))
