"""Brings the forms of `rope_parameters` and `rope_scaling` into one: a dict for each layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from .._arguments import require_choice
from .family import Family, Kind
from .keys import BASE, ROPE_DICTS, Entries, listed, nested, required, without_nulls

# Megatron and PaddleFleet keep YaRN's keys at the top level.
TOP_LEVEL_YARN = {
    "rope_type": "rope_type",
    "rotary_scaling_factor": "factor",
    **{key: key for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
}


@dataclasses.dataclass(frozen=True)
class RopeDicts:
    shared: Entries  # The keys that are not under any kind of layer.
    by_kind: dict[str, Entries | None]  # Empty if all share. None: that kind does not rotate.


def rope_dicts(config: Entries, family: Family) -> RopeDicts:
    shared = _top_level_scaling(config)
    entries: dict[str, Entries | None] = {}
    for key in ROPE_DICTS:
        rope = nested(config, key)
        kinds = [name for name, value in rope.items() if _is_entry(name, value)]
        for name in kinds:
            entry = rope.pop(name)
            entries[name] = None if entry is None else _tidied(entry)
        shared |= _tidied(rope)

    by_kind = dict(entries)
    for name, kind in family.kinds.items():
        if kind is None:
            by_kind.setdefault(name, None)
        elif (entry := entries.get(kind.entry or name, {})) is None:
            by_kind[name] = None
        else:
            by_kind[name] = _of_kind(name, kind, entry, shared, config)
    return RopeDicts(shared, by_kind)


def _is_entry(name: object, value: object) -> bool:
    return isinstance(value, Mapping) or (value is None and str(name).endswith("_attention"))


def _tidied(given: Mapping[str, object]) -> Entries:
    rope = without_nulls(given)
    # "type" becomes "rope_type", or another dict's "rope_type" would override it in a merge.
    if "type" in rope and rope.setdefault("rope_type", rope["type"]) == rope["type"]:
        del rope["type"]
    if rope.get("rope_type") == "yarn" and "long_factor" in rope:  # As early Phi-3 configs say.
        rope["rope_type"] = "longrope"
    return rope


def _top_level_scaling(config: Entries) -> Entries:
    if "rope_scaling_type" in config:  # PaddleNLP's keys. Its NTK types are not transformers'.
        scheme = require_choice("rope_scaling_type", config["rope_scaling_type"], ["linear"])
        return {"rope_type": scheme, "factor": required(config, "rope_scaling_factor")}
    if config.get("rope_type") == "yarn" and not any(config.get(key) for key in ROPE_DICTS):
        return {new: config[old] for old, new in TOP_LEVEL_YARN.items() if old in config}
    return {}


def _of_kind(name: str, kind: Kind, entry: Entries, shared: Entries, config: Entries) -> Entries:
    scaling = {key: value for key, value in shared.items() if key != BASE}
    if entry and scaling.get("rope_type") == "default":  # Must not undo the entry's own scaling.
        scaling = {}
    if not entry and kind.base_key is None and (shared or config.get(BASE)):
        raise ValueError(
            f"config['rope_parameters'] must have an entry for {name!r}: "
            "this type of model has no one base for all its layers"
        )
    base = (config | shared).get(kind.base_key or BASE, kind.base)
    scaled_kinds = listed(config, "yarn_only_types")  # Step 3.5's key.
    is_scaled = name in scaled_kinds if scaled_kinds else kind.scaled
    return {BASE: base} | (entry or dict(kind.defaults)) | (scaling if is_scaled else {})
