"""The keys of a config: their other spellings, and reading one with a check."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .._arguments import require_flag, require_integer, require_positive

Entries = dict[str, Any]  # A config, a dict within one, or arguments of the layer.

BASE = "rope_theta"
SHARE = "partial_rotary_factor"
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
INDEXED = "indexed_attention"
CROSS = "cross_attention"
DEPTH = "num_hidden_layers"
ROPE_DICTS = ("rope_parameters", "rope_scaling")

# If a config has several spellings of a key, the usual one wins, and then the first listed.
OTHER_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "decoder_num_attention_heads"),
    "head_dim": ("attention_head_dim", "kv_channels", "head_size", "d_head"),
    BASE: ("rotary_emb_base", "rotary_base"),
    SHARE: ("rotary_pct", "rope_pct", "rotary_percent", "rotary_emb_fraction"),
    "compress_rope_theta": ("csa_compress_rotary_base",),
}

_SUGGESTS_ROPE = re.compile(
    r"(?<!p)rope|rotary|theta|yarn|ntk|nope|alibi|xpos(?!ition)|mscale|base_freq|freq_allocation"
    r"|compression_ratio|interpolation_factor|^scaling_factor$|position_embeddings?_type",
    re.IGNORECASE,
)


def suggests_rope(key: object) -> bool:
    return bool(_SUGGESTS_ROPE.search(str(key)))


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def without_nulls(config: Mapping[str, Any]) -> Entries:
    return {key: value for key, value in config.items() if not is_null(value)}


def required(config: Entries, key: str) -> Any:
    if is_null(config.get(key)):
        raise ValueError(f"config must have the key {key!r}, which is missing or null")
    return config[key]


def integer(config: Entries, key: str, least: int = 1, most: int = 2**31 - 1) -> int:
    value = required(config, key)
    whole = isinstance(value, float) and value.is_integer()
    return require_integer(f"config[{key!r}]", int(value) if whole else value, least, most)


def positive(config: Entries, key: str) -> float:
    return require_positive(f"config[{key!r}]", required(config, key))


def flag(config: Entries, key: str, default: bool = False) -> bool:
    return require_flag(f"config[{key!r}]", config.get(key, default))


def listed(config: Entries, key: str) -> list[Any]:
    """An absent list is empty."""
    value = config.get(key, [])
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise TypeError(f"config[{key!r}] must be a list or null, got {value!r}")
    return list(value)


def counts(config: Entries, key: str) -> list[int]:
    """A list of whole numbers from 0."""
    entries = [int(x) if isinstance(x, float) and x % 1 == 0 else x for x in listed(config, key)]
    return [require_integer(f"each of config[{key!r}]", entry, 0) for entry in entries]


def nested(config: Entries, key: str) -> Entries:
    """An absent dict is empty."""
    value = config.get(key, {})
    if not isinstance(value, Mapping):
        raise TypeError(f"config[{key!r}] must be a dict or null, got {value!r}")
    return dict(value)
