"""What a model type fixes in its code, and so leaves out of config.json."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from .grids import Grid
from .keys import BASE, Entries, without_nulls
from .patterns import Schedule


@dataclasses.dataclass(frozen=True)
class Kind:
    """How a kind of layer rotates when `rope_parameters` has no entry for it."""

    base: float
    base_key: str | None = None  # The top-level key that replaces that base.
    scaled: bool = False  # Whether a top-level `rope_scaling` is meant for these layers.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    entry: str | None = None  # Its name in `rope_parameters`, if that is not the kind's.
    # What these layers read in place of the config's keys. None hides a key from them.
    reads: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Family:
    # Its config class's defaults. These three fill gaps only in a nested or a vision config.
    base: float | None = None
    hidden_size: int | None = None
    heads: int | None = None
    # Defaults for any config. A key that only some types have is read only if it is here.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    pairing: str = "half"
    trailing: bool = False  # The window ends the head.
    backwards: bool = False  # Its angles are negative.
    # From the config and the number of pairs to each pair's axis.
    axes: Callable[[Entries, int], list[int]] | None = None
    # For a vision tower: from the head's width and the base to each pair's frequency and axis.
    grid: Callable[[int, float], Grid] | None = None
    # Its kinds of layer, if they rotate differently. A kind with None does not rotate.
    kinds: Mapping[str, Kind | None] = dataclasses.field(default_factory=dict)
    other_kinds: tuple[str, ...] = ()  # More kinds, for a config that does not list the layers.
    schedule: Schedule | None = None  # Which layer is of which kind, if `layer_types` is absent.
    rotating: Literal["all", "sliding", "sliding, if there is a window", "none"] = "all"
    # Keys of its config that its code does not read, though they would bear on the rotation.
    ignores: tuple[str, ...] = ()
    # Keys of its config that sound like RoPE, but say nothing new about the rotation of q and k.
    harmless: tuple[str, ...] = ()
    # What it does that the layer cannot, worded to follow "it" in an error.
    unsupported: str | None = None

    def base_keys(self) -> list[str]:
        """The top-level keys that hold a base."""
        own = [kind.base_key for kind in self.kinds.values() if kind and kind.base_key]
        return list(dict.fromkeys([BASE, *own]))

    def sizes_and_base(self) -> Entries:
        return without_nulls(
            {BASE: self.base, "hidden_size": self.hidden_size, "num_attention_heads": self.heads}
        )


UNKNOWN = Family()
