"""Every scaling scheme as frequencies and an amplitude, in float64.

The schemes have the names and keys that they have in Hugging Face's config.json.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments import require_choice, require_flag, require_positive

Floats = NDArray[np.float64]
ORIGINAL_LENGTH = "original_max_position_embeddings"
MAX_LENGTH = "max_position_embeddings"
# What `rope_parameters` may hold without naming a scaling type.
UNSCALED_KEYS = {
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "interleaved",
}


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """Radians per position for each pair. Some schemes change them for lengths above `limit`."""

    frequencies: Floats
    amplitude: float = 1.0
    limit: float | None = None
    long_frequencies: Floats | None = None  # LongRoPE's, for those lengths.
    # Dynamic NTK multiplies the base by (1 + growth * (length - limit)) ** power.
    growth: float = 0.0
    power: float = 1.0


def geometric(base: float, pairs: int) -> Floats:
    return np.power(base, -np.arange(pairs) / pairs)


class _Keys:
    """The dict `scaling`, read with checks. A null counts as absent."""

    def __init__(self, scheme: str, scaling: Mapping[str, Any]) -> None:
        self._scheme = scheme
        self.given = {key: value for key, value in scaling.items() if value is not None}

    def required(self, key: str) -> Any:
        if key not in self.given:
            raise ValueError(f"{self._scheme} scaling needs the key {key!r}, got {[*self.given]}")
        return self.given[key]

    def number(self, key: str, default: float | None = None) -> float:
        if default is not None and key not in self.given:
            return default
        return require_positive(f"scaling[{key!r}]", self.required(key))

    def per_pair(self, key: str, pairs: int) -> Floats:
        entries = self.required(key)
        if np.ndim(entries) != 1 or len(entries) != pairs:
            raise ValueError(f"scaling[{key!r}] must list {pairs} numbers, got {entries!r}")
        return np.array([require_positive(f"each of scaling[{key!r}]", x) for x in entries])

    def stretch(self) -> float:
        """The factor, which some models leave to follow from their two lengths."""
        if "factor" not in self.given and MAX_LENGTH in self.given:
            return self.number(MAX_LENGTH) / self.number(ORIGINAL_LENGTH)
        return self.number("factor")


def _unscaled(keys: _Keys, base: float, pairs: int) -> Spectrum:
    return Spectrum(geometric(base, pairs))


def _linear(keys: _Keys, base: float, pairs: int) -> Spectrum:
    return Spectrum(geometric(base, pairs) / keys.number("factor"))


def _proportional(keys: _Keys, base: float, pairs: int) -> Spectrum:
    turning = np.arange(pairs) < int(keys.number("partial_rotary_factor", 1.0) * pairs)
    return Spectrum(geometric(base, pairs) * turning / keys.number("factor", 1.0))


def _dynamic(keys: _Keys, base: float, pairs: int) -> Spectrum:
    power = pairs / max(pairs - 1, 1)  # A base times x ** power slows the last pair x times.
    if "alpha" in keys.given:  # Hunyuan's, which raises the base once and for all.
        return Spectrum(geometric(base * keys.number("alpha") ** power, pairs))
    only_original = ORIGINAL_LENGTH in keys.given and MAX_LENGTH not in keys.given
    limit = keys.number(ORIGINAL_LENGTH if only_original else MAX_LENGTH)
    growth = keys.number("factor") / limit
    return Spectrum(geometric(base, pairs), limit=limit, growth=growth, power=power)


def _blend(frequencies: Floats, factor: float, slowed: Floats) -> Floats:
    """Each frequency as it is where `slowed` is 0, and divided by `factor` where it is 1."""
    return frequencies * (1 + np.clip(slowed, 0, 1) * (1 / factor - 1))


def _llama3(keys: _Keys, base: float, pairs: int) -> Spectrum:
    low, high = keys.number("low_freq_factor"), keys.number("high_freq_factor")
    if high < low:
        raise ValueError(f"scaling['high_freq_factor'] must be at least {low}, got {high}")
    frequencies = geometric(base, pairs)
    turns = frequencies * keys.number(ORIGINAL_LENGTH) / math.tau
    slowed = (high - turns) / (high - low) if high > low else (turns < low).astype(np.float64)
    return Spectrum(_blend(frequencies, keys.number("factor"), slowed))


def _yarn(keys: _Keys, base: float, pairs: int) -> Spectrum:
    factor, length = keys.stretch(), keys.number(ORIGINAL_LENGTH)
    if base <= 1:
        raise ValueError(f"base must be above 1 for yarn scaling, got {base}")
    # The pairs that make this many turns over the original length bound the ramp.
    first, last = (
        pairs * math.log(length / (math.tau * keys.number(key, turns)), base)
        for key, turns in (("beta_fast", 32.0), ("beta_slow", 1.0))
    )
    if require_flag("scaling['truncate']", keys.given.get("truncate", True)):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (np.arange(pairs, dtype=np.float64) - first) / (last - first or 0.001)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = gain(1)
    if keys.given.get("mscale") and keys.given.get("mscale_all_dim"):
        amplitude = gain(keys.number("mscale")) / gain(keys.number("mscale_all_dim"))
    frequencies = _blend(geometric(base, pairs), factor, slowed)
    amplitude = keys.number("attention_factor", amplitude)
    return Spectrum(frequencies, amplitude * keys.number("attn_factor", 1.0))


def _longrope(keys: _Keys, base: float, pairs: int) -> Spectrum:
    limit = keys.number(ORIGINAL_LENGTH)
    if "short_mscale" in keys.given or "long_mscale" in keys.given:
        amplitude = keys.number("short_mscale")
        if keys.number("long_mscale") != amplitude:
            raise ValueError(f"scaling['long_mscale'] must equal short_mscale, {amplitude}")
    elif "attention_factor" in keys.given:
        amplitude = keys.number("attention_factor")
    else:
        amplitude = math.sqrt(1 + math.log(max(keys.stretch(), 1), max(limit, 2)))
    short, long = (
        geometric(base, pairs) / keys.per_pair(key, pairs)
        for key in ("short_factor", "long_factor")
    )
    return Spectrum(short, amplitude, limit, long)


_Scheme = Callable[[_Keys, float, int], Spectrum]
_LONGROPE_KEYS = "factor short_factor long_factor attention_factor short_mscale long_mscale"
# Each scheme's function, and the keys that it reads.
_SCHEMES: dict[str, tuple[_Scheme, str]] = {
    "default": (_unscaled, ""),
    "linear": (_linear, "factor"),
    "dynamic": (_dynamic, "factor alpha"),
    "yarn": (_yarn, "factor beta_fast beta_slow truncate attention_factor attn_factor"),
    "longrope": (_longrope, _LONGROPE_KEYS),
    "llama3": (_llama3, "factor low_freq_factor high_freq_factor"),
    "proportional": (_proportional, "factor partial_rotary_factor"),
}
_SCHEMES |= {"mrope": _SCHEMES["default"], "su": _SCHEMES["longrope"]}  # Older names.


def scheme_of(scaling: Mapping[str, Any]) -> str:
    name = scaling.get("rope_type") or scaling.get("type")
    if name is None:
        raise ValueError(f"scaling needs the key 'rope_type' or 'type', got {[*scaling]}")
    return require_choice("the scaling type", name, _SCHEMES)


def make_spectrum(scaling: Mapping[str, Any] | None, base: float, pairs: int) -> Spectrum:
    if scaling is None:
        return Spectrum(geometric(base, pairs))
    scheme = scheme_of(scaling)
    return _SCHEMES[scheme][0](_Keys(scheme, scaling), base, pairs)


_NEVER_MATTER = ("rope_type", MAX_LENGTH, ORIGINAL_LENGTH, "finetuned")
# Some configs write out another scheme's defaults.
_NEUTRAL = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0} | dict.fromkeys(
    ("factor", "attention_factor", "attn_factor", "extrapolation_factor"), 1
)


def unread_keys(scaling: Mapping[str, Any]) -> list[str]:
    """The keys that the scheme ignores, except those whose values would change nothing anyway."""
    scheme, keys = _SCHEMES[scheme_of(scaling)]
    read = {*keys.split(), *_NEVER_MATTER}
    if _SCHEMES.get(str(scaling.get("type"))) == (scheme, keys):
        read.add("type")
    above, below = scaling.get("mscale"), scaling.get("mscale_all_dim")
    if above and below and (scheme is _yarn or above == below):  # The amplitude is a ratio.
        read |= {"mscale", "mscale_all_dim"}
    return [
        key
        for key, value in scaling.items()
        if key not in read and not (key in _NEUTRAL and value == _NEUTRAL[key])
    ]
