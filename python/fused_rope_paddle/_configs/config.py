"""Reads a model's config.json into the arguments of RotaryEmbedding."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from .keys import Entries, without_nulls
from .layers import SWITCH_LISTS, Layer, Layers
from .model_types import family_of, require_known, require_rotation
from .paddleformers import is_of_paddleformers, paddleformers_differences
from .rotation import layer_arguments
from .sources import completed, load, nesting
from .unapplied import Reading, unapplied_keys, unread_patterns

_SAY_WHICH_ROTATE = (
    *SWITCH_LISTS,
    "no_rope_layer_indices",
    "no_rope_layer_interval",
    "layer_rope_theta",
)


def arguments_from_config(source: object, overrides: Mapping[str, Any]) -> Entries:
    """`overrides` holds arguments of the layer, and perhaps `layer_type` or `layer_index`."""
    overrides = dict(overrides)
    layer_type, layer_index = overrides.pop("layer_type", None), overrides.pop("layer_index", None)
    *enclosing, given = nesting(load(source))
    family = family_of(given)
    config = completed(given, family, enclosing)
    require_rotation(config, family, has_pairing="pairing" in overrides)
    if "pairing" not in overrides:
        require_known(given, family)

    model = Layers(config, family)
    chosen = model.chosen(layer_type, layer_index)
    rotating = [(layer, layer.rope) for layer in chosen if layer.rope is not None]
    if not rotating:
        raise ValueError(f"config must have RoPE, but {_described(chosen)} do not rotate")
    each = [layer_arguments(layer.config, rope, family, overrides) for layer, rope in rotating]
    _require_agreement([layer for layer, _ in rotating], each)

    arguments, (_, rope) = each[0], rotating[0]
    reading = Reading(
        enclosing, without_nulls(given), config, family, model.dicts, rope, overrides, arguments
    )
    messages = list(_warnings(reading, chosen, layer_index is not None))
    if is_of_paddleformers(source):
        messages += paddleformers_differences(reading, chosen)
    for message in messages:
        warnings.warn(message, stacklevel=3)  # At the call of from_config.
    return arguments


def _require_agreement(layers: list[Layer], arguments: list[Entries]) -> None:
    first_of_kind: dict[str, Entries] = {}
    for layer, own in zip(layers, arguments, strict=True):
        if first_of_kind.setdefault(layer.kind, own) != own:
            raise ValueError(
                f"layer_index must be given, because the {layer.kind} layers rotate differently"
            )
    if any(own != arguments[0] for own in arguments):
        raise ValueError(
            f"layer_type must be one of {', '.join(sorted(first_of_kind))}, got None. "
            "These kinds of layer rotate differently."
        )


def _described(layers: list[Layer]) -> str:
    kinds = " and ".join(sorted({layer.kind for layer in layers}))
    indices = sorted({layer.index for layer in layers if layer.index is not None})
    return f"the {kinds} layers {indices}" if indices else f"the {kinds} layers"


def _warnings(reading: Reading, chosen: list[Layer], by_index: bool) -> Iterator[str]:
    if keys := unapplied_keys(reading) + (unread_patterns(reading) if by_index else []):
        yield (
            "from_config did not apply these keys, which may bear on the rotation: "
            f"{', '.join(keys)}. Check them against the model's code."
        )
    if reading.family.unsupported:
        yield f"from_config cannot follow this model in full: it {reading.family.unsupported}."
    if still := [layer for layer in chosen if layer.rope is None and layer.attends]:
        cause = next((key for key in _SAY_WHICH_ROTATE if reading.config.get(key)), "model_type")
        yield (
            f"from_config found that, by {cause}, {_described(still)} do not rotate: leave the "
            "rotation out of them. layer_type= or layer_index= says which layers this is for."
        )
