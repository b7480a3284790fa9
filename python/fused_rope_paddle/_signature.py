"""The rotation's arguments, in the order of custom_ops/rotate/signature.h."""

from __future__ import annotations

import struct
from typing import NamedTuple

from paddle import Tensor

OPERAND_NAMES = ("q", "k", "v")
LAYOUTS = ("bshd", "sbhd", "bhsd", "thd")
PAIRINGS = ("half", "adjacent")
_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")


def float_bits(value: float) -> int:
    """A float64 as an attribute. Paddle's own float attributes would round it."""
    bits: int = _INT64.unpack(_FLOAT64.pack(value))[0]
    return bits


class Angles(NamedTuple):
    cos: Tensor | None = None
    sin: Tensor | None = None
    radians: Tensor | None = None
    frequencies: Tensor | None = None
    position_ids: Tensor | None = None


class Attributes(NamedTuple):
    layout: str
    pairing: str
    rotary_start: int = 0
    rotary_dim: int = 0
    offset: int = 0
    base_bits: int = float_bits(10000.0)
    amplitude_bits: int = float_bits(1.0)
    transposed: bool = False


def seq_dim(layout: str) -> int:
    return layout.replace("t", "s").index("s")
