"""Finds the keys that may bear on the rotation, and that the layer does not follow."""

from __future__ import annotations

import dataclasses
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping

from .._rope.scaling import UNSCALED_KEYS, unread_keys
from .axes import InBlocks
from .family import UNKNOWN, Family
from .keys import (
    BASE,
    OTHER_SPELLINGS,
    ROPE_DICTS,
    SHARE,
    Entries,
    flag,
    positive,
    suggests_rope,
    without_nulls,
)
from .layers import INDEX_LISTS, KIND_KEYS, LAYER_LISTS, SWITCH_LISTS
from .model_types import ALIBI_SWITCHES, EMBEDDING_TYPES, ROPE_SWITCHES
from .rope_dicts import TOP_LEVEL_YARN, RopeDicts
from .schedules import USUAL_KEYS

_APPLIED = {
    *(SHARE, *OTHER_SPELLINGS[SHARE], *ROPE_DICTS),
    *("rotary_dim", "qk_rope_head_dim", "qk_nope_head_dim", "rope_interleave", "yarn"),
    *("mrope_section", "mrope_interleaved", "rope_scaling_type"),
    *("no_rope_layer_interval", *SWITCH_LISTS, *INDEX_LISTS, *LAYER_LISTS),
    *(key for keys in KIND_KEYS.values() for key in keys),
    *ALIBI_SWITCHES,
}
# Keys about the rotation's kernel or precision, or about another part of the model.
_HARMLESS = re.compile(
    r"fus(e|ed|ion)(_|$)|precision|fp32|dtype|cache|ignore_keys|^original_rope$|^use_long_seq"
    r"|^(dsa_)?index|vision|visual|audio|^label2id$"
)
# Keys, and the values with which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(ROPE_SWITCHES, (True,)),
    **dict.fromkeys(EMBEDDING_TYPES, ("rope", "rotary", "mrope", "rope_gpt_neox")),
    **dict.fromkeys(("no_rope_freq", "rope_3d", "use_dynamic_ntk", "use_scaled_rope"), (False,)),
    **dict.fromkeys(("compression_ratio", "rope_ratio", "scaling_factor"), (1,)),
    **dict.fromkeys(("rope_scaling_factor", "rotary_scaling_factor"), (1,)),
    **dict.fromkeys(("rope_type", "type"), ("default", "mrope", "rope")),
    "freq_allocation": (0,),
    **dict.fromkeys(("rotary_value", "use_mrope"), (False,)),
    "rope_mode": ("3d",),
    # The options of Step's vision tower.
    "rope_freqs_for": ("lang",),
    "rope_theta_rescale_factor": (1,),
}
_SUGGESTS_A_PATTERN = re.compile(
    r"^(?!.*(moe|mlp|expert|index|mtp|sparsity|target)).*"
    r"(_pattern|_interval|every_n_layers|layer_group_size|layer_(ids|indices|period)|block_types"
    r"|(attention|attn)_layers|compress_ratios)$"
)
# Other libraries' flags for adjacent pairs. The code of the known types reads none of them.
_SAY_ADJACENT = ("rope_interleaved", "rotary_interleaved", "rotary_emb_interleaved")


@dataclasses.dataclass(frozen=True)
class Reading:
    """What from_config was given, and what it made of that."""

    enclosing: list[Entries]
    given: Entries  # The language model's config as it came, less its nulls.
    config: Entries  # With the usual spellings and the type's defaults.
    family: Family
    dicts: RopeDicts
    rope: Entries  # The `rope_parameters` of the chosen layers.
    overrides: Entries
    arguments: Entries


def unapplied_keys(reading: Reading) -> list[str]:
    """Phrases for a warning. A check is skipped if the caller overrides what it is about."""
    checks: dict[Callable[[Reading], Iterator[str]], set[str]] = {
        _unknown: set(),
        _outside_the_language_model: set(),
        _overruled: set(),
        _unread_by_the_scheme: {"scaling", "frequencies"},
        _beside_the_kinds: {"scaling", "frequencies"},
        _at_odds_with_the_window: {"head_dim", "rotary_dim", "rotary_start"},
        _at_odds_with_the_axes: {"axes"},
    }
    due = [
        check for check, settled_by in checks.items() if settled_by.isdisjoint(reading.overrides)
    ]
    return list(dict.fromkeys(phrase for check in due for phrase in check(reading)))


def unread_patterns(reading: Reading) -> list[str]:
    """Keys by which a model of an unknown type may say which layer is which."""
    config = reading.config
    if reading.family is not UNKNOWN or config.get("layer_types"):
        return []
    read = next((key for key in USUAL_KEYS if key in config), None)
    unread = [key for key in config if key != read and _SUGGESTS_A_PATTERN.match(str(key))]
    return [_named(key, config[key]) for key in unread if not suggests_rope(key)]


def _named(key: str, value: object) -> str:
    return f"{key}={reprlib.repr(value)}"


def _is_neutral(key: str, value: object) -> bool:
    return isinstance(value, (str, int, float)) and value in _NEUTRAL.get(key, ())


def _is_borne_out(key: str, value: object, arguments: Entries) -> bool:
    """Whether the key only describes what the layer does anyway."""
    if key in EMBEDDING_TYPES:
        return value == "rope_gptj" and arguments["pairing"] == "adjacent"
    return key == "use_mrope" and arguments.get("axes") is not None


def _base_keys(family: Family) -> set[str]:
    keys = set(family.base_keys())
    return keys | {other for key in keys for other in OTHER_SPELLINGS.get(key, ())}


def _unknown(reading: Reading) -> Iterator[str]:
    """RoPE-like keys that nothing reads, at the top level or in a dict that is no sub-config."""
    config, family = without_nulls(reading.config), reading.family
    known = {*_APPLIED, *_base_keys(family), *family.defaults, *family.harmless}
    if "rope_scaling_type" in config:
        known.add("rope_scaling_factor")
    if config.get("rope_type") == "yarn" == reading.dicts.shared.get("rope_type"):
        known.update(TOP_LEVEL_YARN)
    for key, value in config.items():
        if key in known or _HARMLESS.search(str(key)) or _is_neutral(key, value):
            continue
        if _is_borne_out(key, value, reading.arguments):
            continue
        if key in _SAY_ADJACENT:
            if flag(config, key) == (reading.arguments["pairing"] == "half"):
                yield _named(key, value)
        elif suggests_rope(key):
            yield _named(key, value)
        elif isinstance(value, Mapping) and "model_type" not in value:
            inner = without_nulls(value)
            yield from (_named(f"{key}.{x}", inner[x]) for x in inner if suggests_rope(x))


def _outside_the_language_model(reading: Reading) -> Iterator[str]:
    """Keys of an enclosing config that the language model's own do not repeat."""
    inner = reading.given | reading.config | reading.dicts.shared | reading.rope
    inner["type"] = inner.get("rope_type")
    for outer in reading.enclosing:
        for key, value in without_nulls(outer).items():
            if not suggests_rope(key) or _HARMLESS.search(str(key)):
                continue
            stated = without_nulls(value) if isinstance(value, Mapping) else {key: value}
            if any(inner.get(name) != x and not _is_neutral(name, x) for name, x in stated.items()):
                yield f"{_named(key, value)} (outside the language model's config)"


def _overruled(reading: Reading) -> Iterator[str]:
    """Keys that another spelling, or `rope_parameters`, overrides on every layer."""
    ropes = [rope for rope in reading.dicts.by_kind.values() if rope] or [reading.dicts.shared]
    spellings = {
        BASE: sorted(_base_keys(reading.family)),
        SHARE: [SHARE, *OTHER_SPELLINGS[SHARE]],
        "mrope_section": ["mrope_section"],
    }
    for usual, keys in spellings.items():
        in_force = [(reading.config | rope).get(usual) for rope in ropes]
        for key in keys:
            value = reading.given.get(key)
            is_by_layer = usual == BASE and isinstance(value, (list, tuple))
            if value is not None and value not in in_force and not is_by_layer:
                yield f"{_named(key, value)} (beside {_named(usual, in_force[0])})"


def _unread_by_the_scheme(reading: Reading) -> Iterator[str]:
    scaling = {key: value for key, value in reading.rope.items() if key not in UNSCALED_KEYS}
    if scaling.get("rope_type", "axial") == "axial":
        scaling["rope_type"] = "default"
    yield from (_named(key, scaling[key]) for key in unread_keys(scaling))


def _beside_the_kinds(reading: Reading) -> Iterator[str]:
    """Scaling for all layers, in a config whose kinds of layer each have their own."""
    if any(kind and kind.scaled for kind in reading.family.kinds.values()):
        return  # The type says which layers it is for.
    for key, value in reading.dicts.shared.items():
        differs = any(rope and rope.get(key) != value for rope in reading.dicts.by_kind.values())
        if differs and not _is_neutral(key, value):
            yield _named(key, value)


def _at_odds_with_the_window(reading: Reading) -> Iterator[str]:
    stated, head_dim = reading.given | reading.rope, reading.arguments["head_dim"]
    width = reading.arguments["rotary_dim"] or head_dim
    if "qk_rope_head_dim" in reading.config and not flag(reading.config, "use_mla", default=True):
        yield _named("use_mla", stated["use_mla"])
    if stated.get("rotary_dim", width) != width:
        yield _named("rotary_dim", stated["rotary_dim"])
    # The known types with latent attention each take the share of a different width.
    is_latent = "qk_rope_head_dim" in reading.family.defaults
    sets_width = SHARE in stated and stated.get("rope_type") != "proportional" and not is_latent
    if sets_width and int(head_dim * positive(stated, SHARE)) != width:
        yield _named(SHARE, stated[SHARE])


def _at_odds_with_the_axes(reading: Reading) -> Iterator[str]:
    stated, axes = reading.given | reading.rope, reading.family.axes
    if axes is None and "mrope_section" in stated:
        return  # The flags themselves have chosen the axes.
    take_turns = axes is not None and not isinstance(axes, InBlocks)
    for key in ("mrope_interleaved", "interleaved"):
        if key in stated and flag(stated, key) != take_turns:
            yield _named(key, stated[key])
