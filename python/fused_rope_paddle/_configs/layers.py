"""A model's layers: which of them rotate, and with which keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._arguments import require_choice, require_integer
from .family import UNKNOWN, Family
from .keys import (
    BASE,
    CROSS,
    DEPTH,
    FULL,
    LINEAR,
    SHARE,
    SLIDING,
    Entries,
    counts,
    flag,
    integer,
    listed,
    nested,
    suggests_rope,
    without_nulls,
)
from .rope_dicts import rope_dicts
from .schedules import OF_UNKNOWN_TYPES

# Keys that stand in for others on one kind of layer.
KIND_KEYS = {
    FULL: {"global_head_dim": "head_dim"},
    SLIDING: {
        "swa_head_dim": "head_dim",
        "swa_qk_nope_head_dim": "qk_nope_head_dim",
        "swa_qk_rope_head_dim": "qk_rope_head_dim",
    },
}
# Lists with a value for each layer, and the keys that those stand in for.
LAYER_LISTS = {"layer_rope_theta": BASE, "partial_rotary_factors": SHARE}
_OLDER_KIND_NAMES = {"attention": FULL}
# Lists with a flag for each layer. Despite the first one's name, a 1 means that it rotates.
SWITCH_LISTS = ("no_rope_layers", "use_rope_layers")
INDEX_LISTS = ("rope_scaling_layers", "no_rope_layer_indices")
_WITHOUT_SELF_ATTENTION = (LINEAR, CROSS, "mamba", "recurrent", "conv", "mlp", "moe")
_MAX_LAYERS = 2**14


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: str
    index: int | None  # None if the config describes kinds of layer, and not each layer.
    config: Entries
    rope: Entries | None  # Its `rope_parameters`. None if it does not rotate.

    @property
    def attends(self) -> bool:
        return self.kind not in _WITHOUT_SELF_ATTENTION


class Layers:
    def __init__(self, config: Entries, family: Family) -> None:
        if isinstance(config.get(BASE), (list, tuple)):
            config = config | {"layer_rope_theta": config[BASE], BASE: None}
        self._config, self._family = config, family
        self.dicts = rope_dicts(config, family)
        self._rotates = _rotation_switches(config)
        self._own_keys = _keys_by_index(config)
        self._kinds = _listed_kinds(config, self._rotates)

    def chosen(self, layer_type: object, layer_index: object) -> list[Layer]:
        """The layers of this type and index. None matches any."""
        index = None if layer_index is None else require_integer("layer_index", layer_index, 0)
        kinds = self._kinds or self._scheduled_kinds(index)
        places = self._places(kinds)
        if index is not None:
            count = len(kinds) or self._count()
            count = count or integer({DEPTH: _MAX_LAYERS} | self._config, DEPTH)
            if index >= count:
                raise ValueError(f"layer_index must be below {count}, got {index}")
            places = [(kind, index) for kind, at in places if at in (index, None)]
        if layer_type is not None:
            kind = _usual_name(layer_type)
            if self._never_rotates(kind):
                return [Layer(kind, None, self._config, None)]
            choices = {name for name, _ in places}
            if index is None:
                choices.update(self.dicts.by_kind if self._kinds else self._possible_kinds())
            require_choice("layer_type", kind, sorted(choices))
            places = [place for place in places if place[0] == kind] or [(kind, None)]
        return [self._layer(kind, at) for kind, at in places]

    def _scheduled_kinds(self, index: int | None) -> list[str]:
        """Each layer's kind by the type's pattern. Empty without a pattern or a depth."""
        config, schedule = self._config, self._family.schedule
        if self._family is UNKNOWN and index is not None:
            schedule = OF_UNKNOWN_TYPES
        if schedule is None:
            return []
        if DEPTH in config:
            count = _layer_count(config, DEPTH)
        else:
            up_to_the_index = 0 if index is None else min(index + 1, _MAX_LAYERS)
            count = self._count() or schedule.depth or up_to_the_index
        return [_usual_name(kind) for kind in schedule.pattern(config, count)]

    def _count(self) -> int:
        """How many layers the config's lists describe one by one."""
        config = self._config
        lengths = [len(listed(config, key)) for key in LAYER_LISTS]
        lengths += [len(self._rotates), max(self._own_keys, default=-1) + 1]
        index_lists = [key for key in INDEX_LISTS if key in config]
        if (self._own_keys or index_lists) and DEPTH in config:
            lengths.append(_layer_count(config, DEPTH))
        elif index_lists:
            raise ValueError(f"config must have {DEPTH!r} beside {index_lists[0]!r}")
        return max(lengths)

    def _possible_kinds(self) -> list[str]:
        sliding = [SLIDING] if "sliding_window" in self._config else []
        return list(self.dicts.by_kind) or [FULL, *sliding, *self._family.other_kinds]

    def _places(self, kinds: list[str]) -> list[tuple[str, int | None]]:
        if kinds:
            return [(kind, index) for index, kind in enumerate(kinds)]
        indices = list[int | None](range(self._count())) or [None]
        return [(kind, index) for index in indices for kind in self._possible_kinds()]

    def _never_rotates(self, kind: str) -> bool:
        return kind in _WITHOUT_SELF_ATTENTION and kind not in self._family.kinds

    def _layer(self, kind: str, index: int | None) -> Layer:
        config = self._config
        if index is not None and self._own_keys:
            config = config | self._own_keys.get(index, {})
        else:
            stand_ins = KIND_KEYS.get(kind, {}).items()
            config = config | {usual: config[own] for own, usual in stand_ins if own in config}
        if described := self._family.kinds.get(kind):
            config = {key: x for key, x in config.items() if key not in described.reads}
            config |= without_nulls(described.reads)
        rope = self._rope_of_kind(kind, index)
        if rope is not None and index is not None:
            rope = self._rope_at(index, rope)
        return Layer(kind, index, config, rope)

    def _rope_of_kind(self, kind: str, index: int | None) -> Entries | None:
        by_kind, rotating = self.dicts.by_kind, self._family.rotating
        if self._never_rotates(kind):
            return None
        if rotating == "sliding, if there is a window":
            rotating = "sliding" if "sliding_window" in self._config else "all"
        is_exempt = "layer_rope_theta" in self._config or self._in_dense_prefix(index)
        if rotating == "sliding" and kind != SLIDING and not is_exempt:
            return None
        if by_kind and kind not in by_kind:
            raise ValueError(f"config['rope_parameters'] must have an entry for {kind!r}")
        return by_kind[kind] if by_kind else self.dicts.shared

    def _in_dense_prefix(self, index: int | None) -> bool:
        """Cohere's mixtures of experts begin with dense layers, which rotate without a window."""
        key = "prefix_dense_sliding_window_pattern"
        if index is None or key not in self._family.defaults or self._config[key] != 1:
            return False
        if "mlp_layer_types" in self._config:
            return bool(_entry(self._config, "mlp_layer_types", index) == "dense")
        return index < integer(self._config, "first_k_dense_replace", 0)

    def _rope_at(self, index: int, rope: Entries) -> Entries | None:
        config = self._config
        switches = _switch_list(config)
        if self._rotates and not _entry({switches: self._rotates}, switches, index):
            return None
        if index in counts(config, "no_rope_layer_indices"):
            return None
        if "rope_scaling_layers" in config and index not in counts(config, "rope_scaling_layers"):
            rope = {key: rope[key] for key in (BASE, SHARE) if key in rope}
        own = {
            usual: _entry(config, key, index) for key, usual in LAYER_LISTS.items() if key in config
        }
        return None if own.get(BASE, 1) in (0, None) else rope | own


def _entry(config: Entries, key: str, index: int) -> Any:
    entries = listed(config, key)
    if index >= len(entries):
        raise ValueError(f"config[{key!r}] must have an entry for layer {index}, got {entries}")
    return entries[index]


def _layer_count(config: Entries, key: str) -> int:
    return integer(config, key, most=_MAX_LAYERS)


def _usual_name(kind: object) -> str:
    if not isinstance(kind, str):
        raise TypeError(f"layer_type and each of config['layer_types'] must be a str, got {kind!r}")
    return _OLDER_KIND_NAMES.get(kind, kind)


def _switch_list(config: Entries) -> str:
    return next((key for key in SWITCH_LISTS if listed(config, key)), SWITCH_LISTS[0])


def _rotation_switches(config: Entries) -> list[bool]:
    """Whether each layer rotates. Empty if the config does not say."""
    key = _switch_list(config)
    if switches := listed(config, key):
        return [flag({key: switch}, key) for switch in switches]
    if "no_rope_layer_interval" not in config:
        return []
    interval = _layer_count(config, "no_rope_layer_interval")
    count = _layer_count(config, DEPTH)
    return [(index + 1) % interval != 0 for index in range(count)]


def _listed_kinds(config: Entries, rotates: list[bool]) -> list[str]:
    # Dory lists the MLP of each layer as if it were a layer too.
    kinds = [_usual_name(kind) for kind in listed(config, "layer_types") if kind != "mlp"]
    if not kinds and "attention_chunk_size" in config:  # Llama 4 chunks the layers that rotate.
        return ["chunked_attention" if switch else FULL for switch in rotates]
    return kinds


def _keys_by_index(config: Entries) -> dict[int, Entries]:
    by_index = {}
    for index, own in nested(config, "per_layer_config").items():
        if not (str(index).isdecimal() and int(index) < _MAX_LAYERS and isinstance(own, Mapping)):
            raise ValueError(
                f"config['per_layer_config'] must map indices to dicts, got {index!r}: {own!r}"
            )
        by_index[int(index)] = without_nulls(own)
        for key in by_index[int(index)]:
            if suggests_rope(key) and not key.endswith("_dim"):
                raise ValueError(f"config['per_layer_config'] may change widths, but not {key!r}")
    return by_index
