"""Chooses how a rotation reaches the kernel."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._autograd import wants_gradient
from ._distributed import rotate_distributed
from ._library import native
from ._registered import run_op
from ._signature import Angles, Attributes
from ._static import rotate_static
from ._views import rotate_views


def rotate(
    operands: tuple[Tensor, ...],
    angles: Angles,
    attributes: Attributes,
    strided_gradients: bool = False,
) -> tuple[Tensor, ...]:
    """The operands and angle inputs must be tensors; all else about them is checked here."""
    if not paddle.in_dynamic_mode():
        return rotate_static(operands, angles, attributes)
    for x in operands + angles:
        if x is not None and x.is_dist():
            return rotate_distributed(operands, angles, attributes)
    if not wants_gradient(operands):  # Paddle's dispatch costs several decode steps of GPU time.
        return native.rotate(operands, angles, attributes)
    if strided_gradients or not all(x is None or x.is_contiguous() for x in operands + angles):
        return rotate_views(operands, angles, attributes)
    angles = Angles(*(x if x is None or x.stop_gradient else x.detach() for x in angles))
    return run_op(operands, angles, attributes)
