"""From the keys of one layer to the arguments of RotaryEmbedding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._arguments import MAX_HEAD_DIM, require_integer, require_positive
from .._rope.scaling import (
    MAX_LENGTH,
    ORIGINAL_LENGTH,
    UNSCALED_KEYS,
    geometric,
    scheme_of,
    unread_keys,
)
from .axes import InBlocks, Interleaved
from .family import Family
from .grids import Grid
from .keys import BASE, SHARE, Entries, flag, integer, is_null, positive


def layer_arguments(
    config: Entries, rope: Entries, family: Family, overrides: Mapping[str, Any]
) -> Entries:
    """Reads only what `overrides` leaves open, so an override also stands in for a missing key."""
    arguments = dict(overrides)
    entries = {key: value for key, value in (config | rope).items() if key not in family.ignores}

    def read(name: str, reader: Callable[[], object]) -> None:
        if name not in arguments:
            arguments[name] = reader()

    read("pairing", lambda: _pairing(entries, family))
    if "frequencies" not in overrides:
        read("base", lambda: _base(entries, family))
        read("scaling", lambda: _scaling(rope, config, family))
    read("head_dim", lambda: _head_dim(entries, family))
    head_dim = require_integer("head_dim", arguments["head_dim"], 2, MAX_HEAD_DIM)
    if family.grid is not None:
        return _on_a_grid(family.grid, arguments)

    read("rotary_dim", lambda: _rotary_dim(entries, head_dim))
    width = arguments["rotary_dim"]
    width = None if width is None else require_integer("rotary_dim", width, 2, head_dim)
    trails = family.trailing or "qk_rope_head_dim" in entries
    read("rotary_start", lambda: head_dim - width if trails and width else 0)
    start = require_integer("rotary_start", arguments["rotary_start"], 0)
    pairs = (width or head_dim - start) // 2
    read("axes", lambda: _axes(entries, family, pairs))
    if family.backwards and "frequencies" not in arguments:
        arguments["frequencies"] = (-geometric(_take_base(arguments), pairs)).tolist()
    return arguments


def _pairing(entries: Entries, family: Family) -> str:
    if "rope_interleave" in entries:
        return "adjacent" if flag(entries, "rope_interleave") else "half"
    return family.pairing


def _head_dim(entries: Entries, family: Family) -> int:
    # Multi-head latent attention. Its `head_dim`, if it has one, is often the window's.
    if "qk_rope_head_dim" in entries and ("qk_nope_head_dim" in entries or not family.trailing):
        return integer(entries, "qk_nope_head_dim", 0) + integer(entries, "qk_rope_head_dim")
    if "head_dim" in entries:
        return integer(entries, "head_dim")
    return integer(entries, "hidden_size") // integer(entries, "num_attention_heads")


def _base(entries: Entries, family: Family) -> float:
    if is_null(entries.get(BASE)):
        # If a kind of layer has its own key for the base and that is null, name that key.
        key = next((x for x in family.base_keys()[1:] if entries.get(x, 1) is None), BASE)
        raise ValueError(
            f"config must have the key {key!r}, which is missing or null. "
            "Pass base=, unless that is because the model does not rotate."
        )
    ratio = positive(entries, "rope_ratio") if "rope_ratio" in family.defaults else 1
    return positive(entries, BASE) * ratio


def _scaling(rope: Entries, config: Entries, family: Family) -> Entries | None:
    if config.get("yarn"):  # Whether it changes the amplitude depends on the program that runs it.
        raise ValueError("config has Mistral's own 'yarn' block, which is not read: pass scaling=")
    scaling = {key: value for key, value in rope.items() if key not in UNSCALED_KEYS}
    is_plain = not scaling or (family.grid and scaling.get("rope_type") == "axial")
    scheme = "default" if is_plain else scheme_of(scaling)
    ratio = positive(config, "compression_ratio") if "compression_ratio" in family.defaults else 1
    if scheme in ("default", "mrope"):
        return None if ratio == 1 else {"rope_type": "linear", "factor": ratio}
    if ratio != 1:
        raise ValueError(
            f"config['compression_ratio'] must be 1 with {scheme} scaling, got {ratio}"
        )

    # Phi-3 keeps the original length at the top level too.
    scaling |= {key: config[key] for key in (MAX_LENGTH, ORIGINAL_LENGTH) if key in config}
    if scheme == "yarn" and MAX_LENGTH in config:
        scaling.setdefault(ORIGINAL_LENGTH, config[MAX_LENGTH])
    if scheme == "proportional":
        scaling[SHARE] = (config | rope).get(SHARE)
    unread = unread_keys(scaling)  # from_config has its own warning for these.
    return {key: value for key, value in scaling.items() if key not in unread}


def _rotary_dim(entries: Entries, head_dim: int) -> int | None:
    for key in ("qk_rope_head_dim", "rotary_dim"):
        if key in entries:
            return integer(entries, key)
    if SHARE not in entries:
        return None
    if is_null(entries[SHARE]):  # transformers takes it for 1, and not for the type's default.
        raise ValueError(
            f"config[{SHARE!r}] is null, but this type of model usually rotates a part of the "
            "head. Give it a value, or pass rotary_dim=."
        )
    share = positive(entries, SHARE)
    if share > 1:
        raise ValueError(f"config[{SHARE!r}] must be at most 1, got {share}")
    # Under proportional scaling the whole head is the window, and its slow pairs stand still.
    return None if entries.get("rope_type") == "proportional" else int(head_dim * share)


def _axes(entries: Entries, family: Family, pairs: int) -> list[int] | None:
    if family.axes is not None:
        return family.axes(entries, pairs)
    if "mrope_section" not in entries:
        return None
    take_turns = flag(entries, "mrope_interleaved") or flag(entries, "interleaved")
    return (Interleaved() if take_turns else InBlocks())(entries, pairs)


def _on_a_grid(grid: Callable[[int, float], Grid], arguments: Entries) -> Entries:
    base = 1.0 if "frequencies" in arguments else _take_base(arguments)  # Any base gives the axes.
    frequencies, axes = grid(arguments["head_dim"], base)
    return {
        "frequencies": frequencies.tolist(),
        "axes": axes,
        "rotary_dim": 2 * len(axes),
    } | arguments


def _take_base(arguments: Entries) -> float:
    """Removes base and scaling, which the layer does not take beside frequencies."""
    if scaling := arguments.pop("scaling"):
        raise ValueError(f"this type of model takes no scaling, got {scaling}")
    return require_positive("base", arguments.pop("base"))
