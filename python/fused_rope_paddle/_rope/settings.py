"""The arguments of RotaryEmbedding, checked."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from .._arguments import (
    MAX_HEAD_DIM,
    is_tensor,
    require_choice,
    require_finite,
    require_integer,
    require_positive,
)
from .._ops.rotation import LAYOUTS, PAIRINGS
from .scaling import UNSCALED_KEYS, Spectrum, make_spectrum, scheme_of, unread_keys

DEFAULT_BASE = 10000.0
_MAX_AXES = 64


class FrozenDict(dict[str, Any]):
    """It cannot be edited, since the layer would not notice. Its copies are plain dicts."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("scaling cannot be edited in place: assign a new dict")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclasses.dataclass(frozen=True)
class Settings:
    head_dim: int
    base: float | None  # None beside frequencies that came from no known base.
    pairing: str
    rotary_dim: int
    rotary_start: int
    scaling: Mapping[str, Any] | None
    axes: tuple[int, ...] | None
    layout: str
    frequencies: tuple[float, ...] | None  # In place of what base and scaling would give.
    amplitude: float  # With those. It is 1 but in layers that release 0.1 pickled.
    ntk_exponent: float | None  # Only in those, where it may be that of an earlier rotary_dim.

    def as_arguments(self) -> dict[str, Any]:
        """Plain data, from which `checked_settings` makes them again."""
        return vars(self) | {"scaling": None if self.scaling is None else dict(self.scaling)}

    def changed(self, name: str, value: Any) -> Settings:
        """The window need not fit the head: it may be changed next, and each call checks that."""
        if self.frequencies is not None and (
            name == "scaling" or (name == "base" and value != self.base)
        ):
            raise ValueError(f"{name} cannot change in a layer that was given its frequencies")
        arguments = self.as_arguments() | {name: value}
        if name in ("rotary_dim", "scaling"):
            arguments["ntk_exponent"] = None
        settings = checked_settings(**arguments)
        if name in ("base", "rotary_dim", "scaling"):
            settings.refuse_what_scaling_cannot_set()
        if name == "scaling":
            settings.warn_of_unread_keys()
        return settings

    @property
    def op_base(self) -> float:
        """The op wants one even beside frequencies."""
        return DEFAULT_BASE if self.base is None else self.base

    def spectrum(self) -> Spectrum:
        if self.frequencies is None:
            return make_spectrum(self.scaling, self.op_base, self.rotary_dim // 2)
        return Spectrum(np.array(self.frequencies), self.amplitude)

    def require_window_to_fit(self) -> None:
        if self.rotary_dim > self.head_dim - self.rotary_start:
            raise _bad_width(self.rotary_dim, self.head_dim - self.rotary_start)

    def refuse_what_scaling_cannot_set(self) -> None:
        """A config's `rope_parameters` holds these too, and ignoring them would be wrong."""
        scaling = self.scaling or {}
        if scaling.get("rope_theta") not in (None, self.base):
            raise ValueError(
                f"base must equal scaling['rope_theta'], {scaling['rope_theta']}, got {self.base}"
            )
        share = scaling.get("partial_rotary_factor")
        if (
            share
            and scheme_of(scaling) != "proportional"
            and int(self.head_dim * share) != self.rotary_dim
        ):
            raise ValueError(
                f"rotary_dim must agree with scaling['partial_rotary_factor'], {share}, "
                f"got {self.rotary_dim}"
            )
        if scaling.get("mrope_section") is not None and self.axes is None:
            raise ValueError("axes must be given with scaling['mrope_section']: use from_config")

    def warn_of_unread_keys(self) -> None:
        """A mistyped key would otherwise leave its default in force."""
        given = {key: x for key, x in (self.scaling or {}).items() if x is not None}
        if given and (unread := {*unread_keys(given)} - UNSCALED_KEYS):
            warnings.warn(
                f"{scheme_of(given)} scaling does not apply these keys: {sorted(unread, key=str)}",
                stacklevel=3,
            )


def checked_settings(
    *,
    head_dim: int,
    base: float | None,
    pairing: str,
    rotary_dim: int | None,
    rotary_start: int,
    scaling: Mapping[str, Any] | None,
    axes: Sequence[int] | None,
    layout: str,
    frequencies: Any,
    amplitude: float = 1.0,
    ntk_exponent: float | None = None,
) -> Settings:
    head_dim = require_integer("head_dim", head_dim, 2, MAX_HEAD_DIM)
    rotary_start = require_integer("rotary_start", rotary_start, 0)
    if frequencies is not None:
        frequencies = _checked_frequencies(frequencies)
        if scaling is not None:
            raise ValueError("scaling must be None with frequencies: scale those yourself")
    if rotary_dim is not None:
        width = require_integer("rotary_dim", rotary_dim, 2, MAX_HEAD_DIM)
    else:
        width = head_dim - rotary_start if frequencies is None else 2 * len(frequencies)
    if width % 2 or width <= 0:
        raise _bad_width(width, head_dim - rotary_start)
    if frequencies is not None and 2 * len(frequencies) != width:
        raise ValueError(
            f"frequencies must list a number for each of rotary_dim's {width // 2} pairs, "
            f"got {len(frequencies)}"
        )
    return Settings(
        head_dim,
        None if base is None and frequencies is not None else require_positive("base", base),
        require_choice("pairing", pairing, PAIRINGS),
        width,
        rotary_start,
        None if scaling is None else _frozen(scaling),
        None if axes is None else _checked_axes(axes, width // 2),
        require_choice("layout", layout, LAYOUTS),
        frequencies,
        amplitude,
        ntk_exponent,
    )


def _bad_width(width: int, room: int) -> ValueError:
    return ValueError(
        f"rotary_dim must be even and from 2 to head_dim - rotary_start, which is {room}, "
        f"got {width}"
    )


def _frozen(scaling: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(scaling, Mapping):
        raise TypeError(f"scaling must be a dict or None, got {type(scaling).__name__}")
    lists = {key: np.asarray(x).tolist() if np.ndim(x) == 1 else x for key, x in scaling.items()}
    return FrozenDict({key: (*x,) if isinstance(x, list) else x for key, x in lists.items()})


def _checked_axes(axes: Sequence[int], pairs: int) -> tuple[int, ...]:
    if np.ndim(axes) != 1 or len(axes) != pairs:
        raise ValueError(f"axes must list an axis for each of the {pairs} pairs, got {axes!r}")
    return tuple(require_integer("each of axes", axis, 0, _MAX_AXES - 1) for axis in axes)


def _checked_frequencies(frequencies: Any) -> tuple[float, ...]:
    if is_tensor(frequencies):
        if not frequencies.stop_gradient:
            raise ValueError(
                "frequencies must not want a gradient. To learn them, make tables of them and "
                "call apply_rotary_pos_emb."
            )
        frequencies = frequencies.astype("float64").numpy()
    if np.ndim(frequencies) != 1 or not 0 < len(frequencies) <= MAX_HEAD_DIM // 2:
        raise ValueError(f"frequencies must list a number for each pair, got {frequencies!r}")
    return tuple(require_finite("each of frequencies", x) for x in frequencies)
