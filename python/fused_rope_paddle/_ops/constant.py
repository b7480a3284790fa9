"""Numbers that a program holds: custom_ops/ops/constant.cc."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from .._compat.registry import in_legacy_graph
from .dispatch import Inputs, Op


class _Constant(Op):
    def _warn_of_lost_gradients(self, inputs: Inputs) -> None:
        """Its input only chooses the device, so it loses no gradient."""


def constant(array: NDArray[np.float64], beside: Tensor, read_only: bool) -> Tensor:
    """`array` as a matrix on the device of `beside`. `read_only`: only our ops will read it."""
    (matrix,) = _Constant(
        "fused_rope_constant",
        rows=len(np.atleast_2d(array)),
        hex=array.astype(">f8").tobytes().hex(),
        read_only=read_only and not in_legacy_graph(),  # 2.6 may overwrite any result.
    )(beside)
    matrix.stop_gradient = True
    return matrix
