"""Reads a model's config.json into the arguments of RotaryEmbedding."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._arguments import require_choice, require_integer, require_positive
from .families import FAMILIES, Family, in_blocks, interleaved
from .scaling import MAX_LENGTH, ORIGINAL_LENGTH, scheme_of

Settings = dict[str, Any]

_OLDER_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "rope_pct": "partial_rotary_factor",
    "rotary_percent": "partial_rotary_factor",
    "kv_channels": "head_dim",
}
# What `rope_parameters` may hold without naming a scaling type.
_UNSCALED_KEYS = {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}


def arguments_from_config(source: object, overrides: Mapping[str, Any]) -> Settings:
    """Reads only what `overrides` leaves open, so an override also stands in for a missing key."""
    arguments = dict(overrides)
    config = _text_config(_load(source))
    if config.get("alibi"):
        raise ValueError("config must be that of a model with RoPE, got one with 'alibi' set")
    family = _family(config, must_be_known="pairing" not in arguments)
    config = dict(family.defaults) | config
    rope = _rope_settings(config, family, arguments.pop("layer_type", None))
    settings = config | rope

    readers: dict[str, Callable[[], object]] = {
        "pairing": lambda: _pairing(config, family),
        "base": lambda: require_positive("rope_theta", _required(settings, "rope_theta")),
        "scaling": lambda: _scaling(rope, config),
        "head_dim": lambda: _head_dim(config),
        "rotary_dim": lambda: _rotary_dim(settings, arguments["head_dim"]),
        "rotary_start": lambda: _rotary_start(config, arguments),
        "axes": lambda: _axes(settings, family, arguments),
    }
    for name, read in readers.items():
        if name not in arguments:
            arguments[name] = read()
    return arguments


def _load(source: object) -> Settings:
    if isinstance(source, (str, os.PathLike)):
        path = Path(source)
        path = path / "config.json" if path.is_dir() else path
        try:
            source = json.loads(path.read_bytes())  # From bytes, it detects a BOM and UTF-16.
        except ValueError as error:
            raise ValueError(f"config must be JSON, but {path} is not: {error}") from None
    elif hasattr(source, "to_dict"):
        source = source.to_dict()
    elif not isinstance(source, Mapping) and hasattr(source, "__dict__"):
        source = {name: getattr(source, name) for name in dir(source) if name[0] != "_"}
    if not isinstance(source, Mapping):
        raise TypeError(f"config must be a dict, a path or an object, got {type(source).__name__}")
    settings = {key: value for key, value in source.items() if not _is_null(value)}
    if "model_type" in source and "rope_theta" in source:
        settings.setdefault("rope_theta", None)  # Only an absent base means the family's.
    return {new: settings[old] for old, new in _OLDER_NAMES.items() if old in settings} | settings


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _text_config(config: Settings) -> Settings:
    if "text_config" not in config:
        return config
    text = _load(config["text_config"])
    return text if "model_type" in text else text | {"model_type": config.get("model_type")}


def _required(settings: Settings, key: str) -> Any:
    if settings.get(key) is None:
        raise ValueError(f"config must have the key {key!r}, which is missing or null")
    return settings[key]


def _family(config: Settings, must_be_known: bool) -> Family:
    name = config.get("model_type")
    family = FAMILIES.get(re.sub("_text(_model)?$", "", str(name)))
    if family is None and must_be_known:
        raise ValueError(
            f"config must have a known 'model_type' to tell the pairing, got {name!r}. "
            "Pass pairing='half' or pairing='adjacent'."
        )
    return family or Family()


def _rope_settings(config: Settings, family: Family, layer_type: str | None) -> Settings:
    """`rope_parameters` or `rope_scaling`, for one kind of layer."""
    rope: Settings = {}
    if "rope_scaling_type" in config:  # PaddleNLP's keys. Its NTK types are not transformers'.
        rope["rope_type"] = require_choice(
            "rope_scaling_type", config["rope_scaling_type"], ["linear"]
        )
        rope["factor"] = _required(config, "rope_scaling_factor")
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(key, {}), Mapping):
            raise TypeError(f"config[{key!r}] must be a dict or null, got {config[key]!r}")
        layer = _load(config.get(key, {}))
        if "type" in layer:  # Or the older name would lose to the other dict's newer one.
            layer.setdefault("rope_type", layer["type"])
        rope |= layer
    by_type = {name: _load(value) for name, value in rope.items() if isinstance(value, Mapping)}
    if not by_type and family.has_local_layers:
        local = {"rope_theta": config["rope_local_base_freq"]}
        by_type = {"full_attention": rope, "sliding_attention": local}
    return by_type[require_choice("layer_type", layer_type, by_type)] if by_type else rope


def _pairing(config: Settings, family: Family) -> str:
    if "rope_interleave" in config:
        return "adjacent" if config["rope_interleave"] else "half"
    return family.pairing


def _scaling(rope: Settings, config: Settings) -> Settings | None:
    if rope.keys() <= _UNSCALED_KEYS:
        return None
    scaling = {key: value for key, value in rope.items() if key not in _UNSCALED_KEYS}
    if MAX_LENGTH in config:
        scaling[MAX_LENGTH] = config[MAX_LENGTH]
    if ORIGINAL_LENGTH in config:  # Phi-3 keeps it here.
        scaling[ORIGINAL_LENGTH] = config[ORIGINAL_LENGTH]
    if scheme_of(scaling) == "yarn" and MAX_LENGTH in config:
        scaling.setdefault(ORIGINAL_LENGTH, config[MAX_LENGTH])
    if scheme_of(scaling) == "proportional":
        scaling["partial_rotary_factor"] = (config | rope).get("partial_rotary_factor")
    return scaling


def _integer(config: Settings, key: str, least: int = 1) -> int:
    value = _required(config, key)
    whole = isinstance(value, float) and value.is_integer()
    return require_integer(f"config[{key!r}]", int(value) if whole else value, least)


def _head_dim(config: Settings) -> int:
    if "qk_rope_head_dim" in config:  # Multi-head latent attention.
        return _integer(config, "qk_nope_head_dim", 0) + _integer(config, "qk_rope_head_dim")
    if "head_dim" in config:
        return _integer(config, "head_dim")
    return _integer(config, "hidden_size") // _integer(config, "num_attention_heads")


def _rotary_dim(settings: Settings, head_dim: int) -> int | None:
    for key in ("qk_rope_head_dim", "rotary_dim"):
        if key in settings:
            return _integer(settings, key)
    # Under proportional scaling the whole head is the window, and its slow pairs stand still.
    if "partial_rotary_factor" not in settings or settings.get("rope_type") == "proportional":
        return None
    factor = require_positive("partial_rotary_factor", settings["partial_rotary_factor"])
    return int(head_dim * factor)


def _rotary_start(config: Settings, arguments: Settings) -> int:
    trails = "qk_rope_head_dim" in config and arguments["rotary_dim"] is not None
    return int(arguments["head_dim"] - arguments["rotary_dim"]) if trails else 0


def _axes(settings: Settings, family: Family, arguments: Settings) -> list[int] | None:
    if family.axes is None and "mrope_section" not in settings:
        return None
    pairs = (arguments["rotary_dim"] or arguments["head_dim"] - arguments["rotary_start"]) // 2
    if "mrope_section" not in settings and "freq_allocation" in settings:  # ERNIE-4.5-VL.
        time = _integer(settings, "freq_allocation")
        sections = [(pairs - time + 1) // 2, (pairs - time) // 2, time]
    else:
        sections = _required(settings, "mrope_section")
    if np.shape(sections) != (3,) or np.array(sections).dtype.kind != "i" or sum(sections) != pairs:
        raise ValueError(f"mrope_section must be 3 counts that sum to {pairs}, got {sections!r}")
    arrange = family.axes or (interleaved if settings.get("mrope_interleaved") else in_blocks)
    return arrange(sections)
