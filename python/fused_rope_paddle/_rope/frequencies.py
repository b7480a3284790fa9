"""Brings a layer's frequencies to the kernel, for the length and the device of each call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._compat.constants import from_numpy
from .._ops.constant import constant
from .scaling import Spectrum, geometric


class Frequencies:
    """A spectrum as the op takes it: a base, or a float64 matrix with a row for each axis.

    The matrix is not a buffer of the layer, because mixed precision would round one.
    """

    def __init__(self, spectrum: Spectrum, base: float, axes: Sequence[int] | None) -> None:
        self.spectrum, self._base = spectrum, base
        pairs = len(spectrum.frequencies)
        owners = np.zeros(pairs, int) if axes is None else np.array(axes)
        mask = owners == np.arange(owners.max() + 1)[:, None]
        self._base_suffices = len(mask) == 1 and np.array_equal(
            spectrum.frequencies, geometric(base, pairs)
        )

        # Even the scalars are tensors: Paddle rounds a Python number in arithmetic to float32.
        self._arrays = {"short": spectrum.frequencies * mask}
        if spectrum.limit is not None:
            self._arrays["limit"] = np.array([spectrum.limit], np.float64)
        if spectrum.long_frequencies is not None:
            self._arrays["long"] = spectrum.long_frequencies * mask
        if spectrum.growth:
            self._arrays["growth"] = np.array([spectrum.growth])
            self._arrays["exponents"] = -np.arange(pairs) / pairs * spectrum.power
        self._by_device: dict[int, dict[str, Tensor]] = {}
        if paddle.in_dynamic_mode() and (spectrum.limit or not self._base_suffices):
            self._on_device_of(paddle.empty([1]))  # Upload now: a CUDA graph could not capture it.

    def fixed(self, q: Tensor) -> Tensor | None:
        """The op's frequencies, if the spectrum has no limit."""
        return None if self._base_suffices else self._for_op("short", q)

    def for_length(self, q: Tensor, length: int | Tensor) -> tuple[Tensor | None, float]:
        """The op's frequencies and base, when the highest position is `length` - 1."""
        spectrum = self.spectrum
        if not isinstance(length, int):
            return self._select_on_device(q, length), self._base
        excess = 0 if spectrum.limit is None else max(length - spectrum.limit, 0)
        if excess and spectrum.long_frequencies is not None:
            return self._for_op("long", q), self._base
        if self._base_suffices:
            return None, self._base * (1 + spectrum.growth * excess) ** spectrum.power
        if excess:
            return self._select_on_device(q, paddle.full([1], length, "int64")), self._base
        return self._for_op("short", q), self._base

    def _select_on_device(self, q: Tensor, length: Tensor) -> Tensor:
        """Chooses with tensor ops, so that the host need not wait to read `length`."""
        if paddle.in_dynamic_mode():
            # Detached, because Paddle would make these very tensors distributed beside a shard.
            constants = {name: x.detach() for name, x in self._on_device_of(q).items()}
        else:
            constants = {name: constant(x, q, read_only=False) for name, x in self._arrays.items()}
        length = length.astype("float64")
        length.stop_gradient = True  # In a program, even integers may claim to want a gradient.
        # Not clip, which leaves float64 as it is under oneDNN, and so in the default predictor.
        excess = paddle.maximum(length, constants["limit"]) - constants["limit"]
        if "long" in constants:
            return paddle.where(excess > 0, constants["long"], constants["short"])
        one = paddle.ones_like(excess)  # paddle2onnx would add a Python number in float32.
        return constants["short"] * (one + constants["growth"] * excess) ** constants["exponents"]

    def _for_op(self, name: str, q: Tensor) -> Tensor:
        if paddle.in_dynamic_mode():
            return self._on_device_of(q)[name]
        return constant(self._arrays[name], q, read_only=True)

    def _on_device_of(self, x: Tensor) -> dict[str, Tensor]:
        place = x.place
        device = place.gpu_device_id() if place.is_gpu_place() else -1
        if device not in self._by_device:
            self._by_device[device] = {
                name: from_numpy(array, place) for name, array in self._arrays.items()
            }
        return self._by_device[device]
