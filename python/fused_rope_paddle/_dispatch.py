"""Chooses how a rotation reaches the kernel."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ._autograd import disguised, taking_strided_gradients, wants_gradient, without_gradients
from ._distributed import any_distributed, prepare_angles, run_distributed
from ._library import native
from ._registered import run_op
from ._signature import Angles, Attributes
from ._static import rotate_static


def rotate(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> Sequence[Tensor]:
    """The operands and angle inputs must be tensors; all else about them is checked here."""
    if not paddle.in_dynamic_mode():
        return rotate_static(operands, angles, attributes)
    if any_distributed(operands + angles):
        prepared = prepare_angles(operands, angles, attributes)
        return run_distributed(lambda *inputs: run_op(inputs, prepared, attributes), operands)
    if not wants_gradient(operands):  # Paddle's dispatch costs several decode steps of GPU time.
        return native.rotate(operands, angles, attributes)
    outputs = run_op(tuple(map(disguised, operands)), without_gradients(angles), attributes)
    return list(map(taking_strided_gradients, outputs))
