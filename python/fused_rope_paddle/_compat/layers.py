"""How a Layer keeps its attributes and runs its forward."""

from __future__ import annotations

from types import FrameType
from typing import Any

import paddle
from paddle import nn

# By id, since a code object is slow to hash.
_CALLS = {id(nn.Layer.__call__.__code__), id(nn.Layer._dygraph_call_func.__code__)}
_STORES = ("_parameters", "_buffers", "_sub_layers")
_PLAIN = (str, bool, dict, set)


def attribute_dicts(value: object) -> list[dict[str, Any]]:
    """Where an object's attributes are. A Layer has three more such places."""
    own = vars(value)
    return [own, *(own[name] for name in _STORES)] if is_of_a_layer(own) else [own]


def is_of_a_layer(attributes: dict[str, Any]) -> bool:
    return _STORES[-1] in attributes


def changed_attributes(layer: nn.Layer) -> dict[str, Any]:
    """Its __dict__, less what Layer.__init__ makes again, such as Paddle's helper objects."""
    with paddle.utils.unique_name.guard():
        blank = vars(nn.Layer())
    return {
        name: x
        for name, x in vars(layer).items()
        if name not in blank or (isinstance(blank[name], _PLAIN) and x != blank[name])
    }


def is_layer_call(frame: FrameType) -> bool:
    return id(frame.f_code) in _CALLS


def has_post_hooks(layer: nn.Layer) -> bool:
    return bool(layer._forward_post_hooks)


def copy_with(layer: nn.Layer, parameters: dict[str, Any]) -> nn.Layer:
    """A shallow copy that has these parameters, which may be plain tensors."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _parameters=parameters)
    return twin
