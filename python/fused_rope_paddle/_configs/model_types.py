"""Looks up a config's model type, and refuses a model that does not rotate."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .families import FAMILIES
from .family import UNKNOWN, Family
from .keys import ROPE_DICTS, Entries, flag, suggests_rope, without_nulls
from .towers import looks_like_a_tower, tower_of
from .variants import variant_of

ROPE_SWITCHES = (
    "use_rope",
    "use_mem_rope",
    "use_rotary_embedding",
    "use_rotary_emb",
    "rotary",
    "use_rope2d",
)
ALIBI_SWITCHES = ("alibi", "use_alibi")
EMBEDDING_TYPES = ("position_embedding_type", "position_embeddings_type")
_NOT_ROPE = re.compile("absolute|alibi|learned|nope|none|relative|sin", re.IGNORECASE)


def family_of(given: Entries) -> Family:
    config = without_nulls(given)
    if tower := tower_of(config):
        return tower
    name = str(config.get("model_type"))
    if name not in FAMILIES:
        name = re.sub("_text(_model)?$", "", name)
    family = variant_of(name, config) or FAMILIES.get(name, UNKNOWN)
    # A vision config that has the whole model's type must not get the text's rotation.
    return UNKNOWN if family.axes and looks_like_a_tower(config) else family


def require_rotation(config: Entries, family: Family, has_pairing: bool) -> None:
    if family is UNKNOWN and has_pairing:
        # Configs derived from BERT's say "absolute" even with RoPE. Trust the caller's pairing.
        config = {k: x for k, x in config.items() if k not in EMBEDDING_TYPES or x != "absolute"}
    reason = _why_it_does_not_rotate(config, family)
    if reason is not None:
        raise ValueError(
            f"config must be that of a model with RoPE, but this one does not rotate: {reason}"
        )


def _why_it_does_not_rotate(config: Entries, family: Family) -> str | None:
    if family.rotating == "none":
        return f"this {config['model_type']!r} tells positions apart in another way"
    # A known type's code may ignore a switch, as ModernBERT does its "absolute".
    obeyed = config.keys() if family is UNKNOWN else config.keys() & family.defaults.keys()
    keys = [key for key in ALIBI_SWITCHES if flag(config, key)]
    keys += [key for key in ("use_mla_nope",) if key in obeyed and flag(config, key)]
    keys += [key for key in ROPE_SWITCHES if key in obeyed and not config[key]]
    keys += [key for key in EMBEDDING_TYPES if key in obeyed and _NOT_ROPE.match(str(config[key]))]
    if config.get("qk_rope_head_dim") == 0 and flag(config, "use_mla", default=True):
        keys.append("qk_rope_head_dim")
    return f"{keys[0]!r} is {config[keys[0]]!r}" if keys else None


def require_known(config: Entries, family: Family) -> None:
    """The pairing is in the model's code alone, so only a known type can tell it."""
    name = config.get("model_type")
    if family.unsupported:
        raise ValueError(
            f"config must be one that the layer can follow, but {name!r} {family.unsupported}"
        )
    if family is not UNKNOWN:
        return
    advice = "Pass pairing='half' or pairing='adjacent'."
    if not name and looks_like_a_tower(config):
        advice = "If this is a vision_config, add the 'model_type' of the whole model."
    elif not any(map(suggests_rope, config)):
        parts = [key for key, part in config.items() if _has_rope_dict(part)]
        if parts:
            advice = f"It has several parts: pass one of {parts}."
        else:
            advice = (
                f"It has no RoPE keys, so by its config it does not rotate. If it does: {advice}"
            )
    raise ValueError(
        f"config must have a known 'model_type' to tell the pairing, got {name!r}. {advice}"
    )


def _has_rope_dict(part: object) -> bool:
    return isinstance(part, Mapping) and any(key in part for key in ROPE_DICTS)
