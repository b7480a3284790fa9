"""A model's layers: which of them rotate, and with which settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._arguments import require_choice, require_integer
from .family import Family
from .keys import (
    BASE,
    FULL,
    SHARE,
    SLIDING,
    Settings,
    flag,
    integer,
    listed,
    nested,
    suggests_rope,
    without_nulls,
)
from .rope_dicts import rope_dicts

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
_WITHOUT_SOFTMAX_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")
_MAX_LAYERS = 2**14


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: str
    index: int | None  # None if the config tells only the kinds apart.
    config: Settings
    rope: Settings | None  # Its `rope_parameters`. None if it does not rotate.

    @property
    def attends(self) -> bool:
        return self.kind not in _WITHOUT_SOFTMAX_ATTENTION


class Layers:
    def __init__(self, config: Settings, family: Family) -> None:
        if isinstance(config.get(BASE), (list, tuple)):
            config = config | {"layer_rope_theta": config[BASE], BASE: None}
        self._config, self._family = config, family
        self.dicts = rope_dicts(config, family)
        self._rotates = _rotation_switches(config)
        self._own_settings = _settings_by_index(config)
        self._kinds = _listed_kinds(config, self._rotates)

    def chosen(self, layer_type: object, layer_index: object) -> list[Layer]:
        """Every layer that fits. A None fits all."""
        places = self._places()
        if layer_index is not None:
            index = require_integer("layer_index", layer_index, 0)
            unbounded = {"num_hidden_layers": _MAX_LAYERS}
            count = self._count() or integer(unbounded | self._config, "num_hidden_layers")
            if index >= count:
                raise ValueError(f"layer_index must be below {count}, got {index}")
            places = [(kind, index) for kind, at in places if at in (index, None)]
        if layer_type is not None:
            kind = _usual_name(layer_type)
            if kind in _WITHOUT_SOFTMAX_ATTENTION:
                return [Layer(kind, None, self._config, None)]
            unused = self.dicts.by_kind if layer_index is None else ()
            require_choice("layer_type", kind, sorted({*(name for name, _ in places), *unused}))
            places = [place for place in places if place[0] == kind] or [(kind, None)]
        return [self._layer(kind, index) for kind, index in places]

    def _count(self) -> int:
        """How many layers the config describes one by one."""
        if self._kinds:
            return len(self._kinds)
        lengths = [len(listed(self._config, key)) for key in LAYER_LISTS]
        lengths += [len(self._rotates), max(self._own_settings, default=-1) + 1]
        names_layers = self._own_settings or "rope_scaling_layers" in self._config
        if names_layers and "num_hidden_layers" in self._config:
            lengths.append(_layer_count(self._config, "num_hidden_layers"))
        elif "rope_scaling_layers" in self._config:
            raise ValueError("config must have 'num_hidden_layers' beside 'rope_scaling_layers'")
        return max(lengths)

    def _places(self) -> list[tuple[str, int | None]]:
        if self._kinds:
            return [(kind, index) for index, kind in enumerate(self._kinds)]
        sliding = [SLIDING] if "sliding_window" in self._config else []
        kinds = list(self.dicts.by_kind) or [FULL, *sliding, *self._family.other_kinds]
        indices = list[int | None](range(self._count())) or [None]
        return [(kind, index) for index in indices for kind in kinds]

    def _layer(self, kind: str, index: int | None) -> Layer:
        config = self._config
        if index is not None and self._own_settings:
            config = config | self._own_settings.get(index, {})
        else:
            stand_ins = KIND_KEYS.get(kind, {}).items()
            config = config | {usual: config[own] for own, usual in stand_ins if own in config}
        rope = self._rope_of_kind(kind, index)
        if rope is not None and index is not None:
            rope = self._rope_at(index, rope)
        return Layer(kind, index, config, rope)

    def _rope_of_kind(self, kind: str, index: int | None) -> Settings | None:
        by_kind, rotating = self.dicts.by_kind, self._family.rotating
        if kind in _WITHOUT_SOFTMAX_ATTENTION:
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

    def _rope_at(self, index: int, rope: Settings) -> Settings | None:
        config = self._config
        if self._rotates and not _entry({"no_rope_layers": self._rotates}, "no_rope_layers", index):
            return None
        if "rope_scaling_layers" in config and index not in listed(config, "rope_scaling_layers"):
            rope = {key: rope[key] for key in (BASE, SHARE) if key in rope}
        own = {
            usual: _entry(config, key, index) for key, usual in LAYER_LISTS.items() if key in config
        }
        return None if own.get(BASE, 1) in (0, None) else rope | own


def _entry(config: Settings, key: str, index: int) -> Any:
    entries = listed(config, key)
    if index >= len(entries):
        raise ValueError(f"config[{key!r}] must have an entry for layer {index}, got {entries}")
    return entries[index]


def _layer_count(config: Settings, key: str) -> int:
    return integer(config, key, most=_MAX_LAYERS)


def _usual_name(kind: object) -> str:
    if not isinstance(kind, str):
        raise TypeError(f"layer_type and each of config['layer_types'] must be a str, got {kind!r}")
    return _OLDER_KIND_NAMES.get(kind, kind)


def _rotation_switches(config: Settings) -> list[bool]:
    """Whether each layer rotates. Empty if the config does not say."""
    switches = listed(config, "no_rope_layers")  # Despite the name, a 1 means that it does.
    if switches:
        return [flag({"no_rope_layers": switch}, "no_rope_layers") for switch in switches]
    if "no_rope_layer_interval" not in config:
        return []
    interval = _layer_count(config, "no_rope_layer_interval")
    count = _layer_count(config, "num_hidden_layers")
    return [(index + 1) % interval != 0 for index in range(count)]


def _listed_kinds(config: Settings, rotates: list[bool]) -> list[str]:
    # Dory lists the MLP of each layer as if it were a layer too.
    kinds = [_usual_name(kind) for kind in listed(config, "layer_types") if kind != "mlp"]
    if not kinds and "attention_chunk_size" in config:  # Llama 4 chunks the layers that rotate.
        return ["chunked_attention" if switch else FULL for switch in rotates]
    return kinds


def _settings_by_index(config: Settings) -> dict[int, Settings]:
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
