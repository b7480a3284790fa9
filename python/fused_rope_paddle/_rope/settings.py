"""The arguments of RotaryEmbedding, checked."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from operator import itemgetter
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
from .scaling import UNSCALED_KEYS, Spectrum, scheme_of, unread_keys

DEFAULT_BASE = 10000.0
SETTABLE = "head_dim", "base", "pairing", "rotary_dim", "rotary_start", "scaling", "axes", "layout"
_MAX_AXES = 64


class _FrozenDict(dict[str, Any]):
    """It cannot be edited, since the layer would not notice. Its copies are plain dicts."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("scaling cannot be edited in place: assign a new dict")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Settings:
    """The only copy of a layer's arguments, which its attributes show. It is never changed."""

    def __init__(self, *, given: Spectrum | None, **arguments: Any) -> None:
        """`arguments` are those in SETTABLE. `given` overrides what base and scaling would give."""
        base, width, scaling, axes = itemgetter("base", "rotary_dim", "scaling", "axes")(arguments)
        self.given = given
        self.head_dim = require_integer("head_dim", arguments["head_dim"], 2, MAX_HEAD_DIM)
        self.rotary_start = require_integer("rotary_start", arguments["rotary_start"], 0)
        self.rotary_dim = self._checked_width(width)
        self.base = None if base is None and given else require_positive("base", base)
        self.pairing = require_choice("pairing", arguments["pairing"], PAIRINGS)
        self.scaling = None if scaling is None else _frozen(scaling)
        self.axes = None if axes is None else _checked_axes(axes, self.rotary_dim // 2)
        self.layout = require_choice("layout", arguments["layout"], LAYOUTS)

    def as_data(self) -> dict[str, Any]:
        """For pickles, which should name no class that a later release may move."""
        given = self.given and vars(self.given) | {"frequencies": self.given.frequencies.tolist()}
        scaling = None if self.scaling is None else dict(self.scaling)
        return vars(self) | {"given": given, "scaling": scaling}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Settings:
        if given := data["given"]:
            given = Spectrum(**given | {"frequencies": np.array(given["frequencies"])})
        return cls(**data | {"given": given})

    def replace(self, **changes: Any) -> Settings:
        return Settings(**vars(self) | changes)

    def assigned(self, name: str, value: Any) -> Settings:
        """For `layer.name = value`. Calls check that the window fits, as it may be changed next."""
        if self.given and (name == "scaling" or (name == "base" and value != self.base)):
            raise ValueError(f"{name} cannot change in a layer that was given its frequencies")
        settings = self.replace(**{name: value})
        if name in ("base", "rotary_dim", "scaling"):
            settings.require_scaling_to_agree()
        if name == "scaling":
            settings.warn_of_unread_keys()
        return settings

    def require_window_to_fit(self) -> None:
        if self.rotary_dim > self.head_dim - self.rotary_start:
            raise self._bad_width(self.rotary_dim)

    def require_scaling_to_agree(self) -> None:
        """A config's `rope_parameters` may state the base, the width and the axes too."""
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
        keys = {key: x for key, x in (self.scaling or {}).items() if x is not None}
        if keys and (unread := {*unread_keys(keys)} - UNSCALED_KEYS):
            warnings.warn(
                f"{scheme_of(keys)} scaling does not apply these keys: {sorted(unread, key=str)}",
                stacklevel=3,
            )

    def _checked_width(self, width: int | None) -> int:
        pairs = len(self.given.frequencies) if self.given else 0
        if width is None:
            width = 2 * pairs or self.head_dim - self.rotary_start
        else:
            width = require_integer("rotary_dim", width, 2, MAX_HEAD_DIM)
        if width % 2 or width <= 0:
            raise self._bad_width(width)
        if pairs and 2 * pairs != width:
            raise ValueError(
                f"frequencies must list a number for each of rotary_dim's {width // 2} pairs, "
                f"got {pairs}"
            )
        return width

    def _bad_width(self, width: int) -> ValueError:
        return ValueError(
            "rotary_dim must be even and from 2 to head_dim - rotary_start, which is "
            f"{self.head_dim - self.rotary_start}, got {width}"
        )


def _frozen(scaling: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(scaling, Mapping):
        raise TypeError(
            f"scaling must be a dict or None, got {type(scaling).__name__}. If it is a "
            "subclass's own number, such as head_dim ** -0.5, keep it under another name."
        )
    lists = {key: np.asarray(x).tolist() if np.ndim(x) == 1 else x for key, x in scaling.items()}
    return _FrozenDict({key: (*x,) if isinstance(x, list) else x for key, x in lists.items()})


def _checked_axes(axes: Sequence[int], pairs: int) -> tuple[int, ...]:
    if np.ndim(axes) != 1 or len(axes) != pairs:
        raise ValueError(f"axes must list an axis for each of the {pairs} pairs, got {axes!r}")
    return tuple(require_integer("each of axes", axis, 0, _MAX_AXES - 1) for axis in axes)


def given_spectrum(frequencies: Any, base: object, scaling: object) -> Spectrum:
    """The argument `frequencies`, beside which the other two must have their defaults."""
    if is_tensor(frequencies):
        if not frequencies.stop_gradient:
            raise ValueError(
                "frequencies must not want a gradient. To learn them, make tables of them and "
                "call apply_rotary_pos_emb."
            )
        frequencies = frequencies.astype("float64").numpy()
    if np.ndim(frequencies) != 1 or not 0 < len(frequencies) <= MAX_HEAD_DIM // 2:
        raise ValueError(f"frequencies must list a number for each pair, got {frequencies!r}")
    if scaling is not None:
        raise ValueError("scaling must be None with frequencies: scale those yourself")
    if base is None or require_positive("base", base) != DEFAULT_BASE:
        raise ValueError(f"base must be left out with frequencies, got {base}")
    return Spectrum(np.array([require_finite("each of frequencies", x) for x in frequencies]))
