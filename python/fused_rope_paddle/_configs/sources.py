"""From a file, a dict or an object to the keys of one model."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from .families import MISLABELLED_TEXT, NOPE, ROPE, TEXT_DEFAULTS
from .family import Family
from .keys import (
    OTHER_SPELLINGS,
    ROPE_DICTS,
    SHARE,
    Entries,
    flag,
    is_null,
    suggests_rope,
    without_nulls,
)
from .towers import HEADS, WIDTHS, tower_sizes

# Where a model of several parts keeps its language model.
_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config", "thinker_config")
# For these a null says "there is none", and so does not stand for the type's default.
_NULL_IS_A_VALUE = ("head_dim", "rotary_dim", "sliding_window", "attention_chunk_size")
# Each key for a size, with its usual name.
_SIZES = {key: keys[-1] for keys in (WIDTHS, HEADS) for key in (*keys, *OTHER_SPELLINGS[keys[-1]])}


def load(source: object) -> Entries:
    if isinstance(source, (str, os.PathLike)):
        source = _read(Path(source))
    return _as_dict(source, "config")


def _read(path: Path) -> object:
    path = path / "config.json" if path.is_dir() else path
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"config must be JSON, but {path} is not: {error}") from None


def _as_dict(source: object, name: str) -> Entries:
    if hasattr(source, "to_dict"):
        source = source.to_dict()
    elif not isinstance(source, Mapping) and hasattr(source, "__dict__"):
        source = {key: getattr(source, key) for key in dir(source) if key[0] != "_"}
    if not isinstance(source, Mapping):
        raise TypeError(f"{name} must be a dict, a path or an object, got {type(source).__name__}")
    return dict(source)


def nesting(config: Entries) -> list[Entries]:
    """The config and those inside it, down to the language model's."""
    for key in _LANGUAGE_MODELS:
        if not is_null(config.get(key)):
            inner = _as_dict(config[key], f"config[{key!r}]")
            if is_null(inner.get("model_type")) or config.get("model_type") in MISLABELLED_TEXT:
                inner["model_type"] = config.get("model_type")
            return [config, *nesting(inner)]
    return [config]


def completed(given: Entries, family: Family, enclosing: list[Entries]) -> Entries:
    """Each key under its usual name, the type's defaults for what is absent, and no nulls.

    The exception is a null that the default must not hide, which stays so that it is reported.
    """
    config = without_nulls(given)
    if isinstance(config.get("attn_config"), Mapping):  # DBRX and MPT.
        attention = without_nulls(config.pop("attn_config"))
        config = {key: value for key, value in attention.items() if suggests_rope(key)} | config
    for usual, others in OTHER_SPELLINGS.items():
        for other in others:
            if other in config:
                config.setdefault(usual, config[other])

    defaults = _defaults(given, config, family, enclosing)
    if ROPE not in defaults and not flag(config, "use_mla", default=True):
        config = {key: value for key, value in config.items() if key not in (NOPE, ROPE)}
    config = defaults | config
    return config | tower_sizes(config) if family.grid else config


def _defaults(given: Entries, config: Entries, family: Family, enclosing: list[Entries]) -> Entries:
    defaults = dict(family.defaults)
    if enclosing or family.grid:  # transformers saves a nested config without its defaults.
        outer_type = str(enclosing[-1].get("model_type")) if enclosing else ""
        defaults = family.sizes_and_base() | defaults | TEXT_DEFAULTS.get(outer_type, {})
    if "rope_scaling" in given or "rope_parameters" in config:
        defaults.pop("rope_scaling", None)
    for key in given.keys() - config.keys():
        if key in _NULL_IS_A_VALUE:
            defaults.pop(key, None)
        elif key in family.base_keys() or (key == "embed_dim" and key in defaults):
            defaults[key] = None
        elif size := _SIZES.get(key):  # A null size is unknown, so no default may replace it.
            defaults.pop(size, None)
    if SHARE in defaults and _has_a_null_share(given):
        defaults[SHARE] = None
    return defaults


def _has_a_null_share(given: Entries) -> bool:
    dicts = [given, *(given.get(key) for key in ROPE_DICTS)]
    return any(isinstance(x, Mapping) and is_null(x.get(SHARE, 1)) for x in dicts)
