"""Opens pickled layers, whichever release wrote them. No other module knows the old formats.

| Release | Its settings are in |
|---|---|
| 0.1 | Attributes, and `_source`, which holds the result of the scaling but not its dict |
| 0.2 | `_ops`: the layer's arguments, with `amplitude` and `ntk_exponent` for a layer from 0.1 |
| Later | `_ops`: `Settings.as_data()` |
"""

from __future__ import annotations

import dataclasses
import sys
from types import ModuleType
from typing import Any

import numpy as np

from .._compat.layers import attribute_dicts
from .ops import LayerOps
from .scaling import MAX_LENGTH, ORIGINAL_LENGTH, Spectrum, geometric, make_spectrum
from .settings import SETTABLE, Settings

State = dict[str, Any]


def restored_ops(layer: object) -> LayerOps:
    """Takes the stored settings out of an unpickled layer's attributes."""
    state = vars(layer)
    if "_source" not in state and "_ops" not in state:
        raise AttributeError("RotaryEmbedding.__init__ has not been called")
    stored = _arguments_of_0_1(state) if "_source" in state else state["_ops"]
    ops = stored if isinstance(stored, LayerOps) else _ops_from(stored)
    for name in {*SETTABLE} - {"scaling"}:
        state.pop(name, None)
    # Up to 0.2 a subclass could keep anything of its own as `scaling`, even a weight. That stays.
    for store in attribute_dicts(layer):
        if "scaling" in store:
            state["scaling"] = store["scaling"]
    if isinstance(own := state.get("scaling"), dict | None) and own == ops.settings.scaling:
        state.pop("scaling", None)
    return ops


def _ops_from(stored: State) -> LayerOps:
    if "given" in stored:
        return LayerOps.from_data(stored)
    arguments, given = {name: stored[name] for name in SETTABLE}, None
    if stored.get("frequencies") is not None:
        given = Spectrum(np.array(stored["frequencies"]), stored["amplitude"])
    elif power := stored.get("ntk_exponent"):
        # If rotary_dim was changed in 0.1, dynamic NTK kept the power of the first width.
        usual = make_spectrum(stored["scaling"], stored["base"], stored["rotary_dim"] // 2)
        given = None if power == usual.power else dataclasses.replace(usual, power=power)
    return LayerOps(Settings(**arguments, given=given))


def _arguments_of_0_1(state: State) -> State:
    """As 0.2 would have stored them. Setting `base` had no effect in 0.1, so that is not read."""
    source = state.pop("_source")
    arguments = state | {"base": source._base, "scaling": None}
    arguments = {name: arguments[name] for name in SETTABLE}
    spectrum = source.spectrum
    unscaled = geometric(source._base, len(spectrum.frequencies))
    if spectrum.long_frequencies is not None:
        arguments["scaling"] = {
            "rope_type": "longrope",
            "short_factor": unscaled / spectrum.frequencies,
            "long_factor": unscaled / spectrum.long_frequencies,
            "attention_factor": spectrum.amplitude,
            ORIGINAL_LENGTH: spectrum.limit,
        }
    elif spectrum.growth:
        scaling = {"rope_type": "dynamic", "factor": spectrum.growth * spectrum.limit}
        arguments["scaling"] = scaling | {MAX_LENGTH: spectrum.limit}
        arguments["ntk_exponent"] = source._base_exponent
    elif spectrum.amplitude != 1 or (spectrum.frequencies != unscaled).any():
        arguments |= {"frequencies": spectrum.frequencies, "amplitude": spectrum.amplitude}
    return arguments


def _provide(module: str, name: str, value: object = None) -> None:
    """For a name in old pickles, whose module is gone. Without `value` it is an empty class."""
    module = f"fused_rope_paddle.{module}"
    sys.modules[module] = ModuleType(module)
    setattr(sys.modules[module], name, value or type(name, (), {"__module__": module}))


_provide("_frequencies", "Frequencies")
_provide("_scaling", "Spectrum")
_provide("_ops.layer", "from_arguments", _ops_from)
