"""Tensors whose values the host computes."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor


def from_numpy(array: NDArray[Any], place: Any = None) -> Tensor:
    """Like paddle.to_tensor, which in Paddle 3.3 leaks a little memory on every call."""
    if not paddle.in_dynamic_mode():
        return paddle.to_tensor(array)
    x = paddle.empty([0], array.dtype.name)
    if place is None:
        place = paddle.base.framework._current_expected_place()
    if isinstance(place, paddle.base.core.Place):  # `set` takes only the specific kinds.
        place = (
            paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else paddle.CPUPlace()
        )
    x.get_tensor().set(array, place)
    return x


def static_float64(array: NDArray[np.float64]) -> Tensor:
    if paddle.framework.in_pir_mode():
        return paddle.assign(array)
    # The static graph of Paddle 2.6 keeps constants in float32.
    high = array.astype(np.float32)
    low = (array - high).astype(np.float32)
    return paddle.assign(high).astype("float64") + paddle.assign(low).astype("float64")
