"""A RotaryEmbedding pickles as its constructor's arguments, and opens those of release 0.1."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import paddle

from . import ops
from .scaling import MAX_LENGTH, ORIGINAL_LENGTH, geometric

State = dict[str, Any]

_SAME_IN_0_1 = ("head_dim", "pairing", "rotary_dim", "rotary_start", "axes", "layout")


def without_paddles_defaults(state: State) -> State:
    """Leaves what the layer, a subclass or its user has set: attributes, hooks, parameters."""
    with paddle.utils.unique_name.guard():
        blank = vars(paddle.nn.Layer())
    return {
        name: value
        for name, value in state.items()
        if name not in blank or _was_changed(value, blank[name])
    }


def _was_changed(value: object, initial: object) -> bool:
    """Paddle's names, flags and containers count. Its helper objects are made anew."""
    return isinstance(initial, (str, bool, dict, set)) and value != initial


def migrated(state: State) -> State:
    """Takes the arguments from a __dict__ of 0.1, where the scaling survives only as its result.

    Setting `base` had no effect there, and a `scaling` is the user's own attribute.
    """
    source = state.pop("_source")
    arguments = {name: state[name] for name in _SAME_IN_0_1}
    arguments |= {"base": source._base, "scaling": None, "frequencies": None}
    return arguments | _arguments_giving(source)


def _arguments_giving(source: Any) -> State:
    spectrum = source.spectrum
    if spectrum.long_frequencies is not None:
        unscaled = geometric(source._base, len(spectrum.frequencies))
        scaling = {
            "rope_type": "longrope",
            "short_factor": unscaled / spectrum.frequencies,
            "long_factor": unscaled / spectrum.long_frequencies,
            "attention_factor": spectrum.amplitude,
        }
        return {"scaling": scaling | {ORIGINAL_LENGTH: spectrum.limit}}
    if spectrum.growth:
        scaling = {"rope_type": "dynamic", "factor": spectrum.growth * spectrum.limit}
        scaling[MAX_LENGTH] = spectrum.limit
        return {"scaling": scaling, "ntk_exponent": source._base_exponent}
    unscaled = geometric(source._base, len(spectrum.frequencies))
    if spectrum.amplitude == 1 and (spectrum.frequencies == unscaled).all():
        return {}
    return {"frequencies": spectrum.frequencies, "amplitude": spectrum.amplitude}


# The private classes that those pickles name. Only their attributes matter.
for _module, _class in (("_frequencies", "Frequencies"), ("_scaling", "Spectrum")):
    _name = f"fused_rope_paddle.{_module}"
    sys.modules[_name] = ModuleType(_name)
    setattr(sys.modules[_name], _class, type(_class, (), {"__module__": _name}))
# Release 0.2 pickled a subclass's whole __dict__ with a call of `_ops.layer.from_arguments`.
sys.modules["fused_rope_paddle._ops.layer"] = ops
