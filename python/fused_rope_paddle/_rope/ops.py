"""The ops of a RotaryEmbedding, and their angle inputs for each call."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor, in_dynamic_mode

from .._arguments import (
    dtype_name,
    is_tensor,
    require_choice,
    require_finite,
    require_flag,
    require_integer,
    require_tensor,
)
from .._compat.amp import without_amp
from .._compat.context_parallel import may_be_split
from .._compat.to_static import extent
from .._ops.append_kv import AppendKv
from .._ops.dispatch import Attributes, made_once
from .._ops.in_place import RotationInPlace
from .._ops.norm import SplitQkv, norm_attributes, weight_attributes, with_qk_norm
from .._ops.rotation import Rotation, seq_dim
from .._ops.token_order import check_positions, is_split_by_fleet
from .frequencies import Frequencies
from .scaling import make_spectrum
from .settings import DEFAULT_BASE, Settings

Positions: TypeAlias = int | Tensor | None

_NAMES = {"position_ids": "positions"}
_MAX_POSITION = 2**53


class LayerOps:
    """All that follows from a layer's settings. An assignment to the layer makes a new one."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.was_traced = settings, False
        base = settings.base or DEFAULT_BASE  # The op wants one even beside frequencies.
        spectrum = settings.given or make_spectrum(settings.scaling, base, settings.rotary_dim // 2)
        self.frequencies = Frequencies(spectrum, base, settings.axes)
        self._attributes = {
            name: getattr(settings, name)
            for name in ("layout", "pairing", "rotary_start", "rotary_dim", "head_dim")
        } | {"base": base, "amplitude": spectrum.amplitude}
        self.rotation = made_once(self._rotation)
        self.split_qkv = made_once(self._split_qkv)
        self.append_kv = made_once(self._append_kv)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerOps.from_data, (self.settings.as_data(),)

    @staticmethod
    def from_data(data: dict[str, Any]) -> LayerOps:
        return LayerOps(Settings.from_data(data))

    def _rotation(
        self,
        has_k: bool,
        in_place: bool,
        inverse: bool,
        normalised: str,
        eps: float,
        weight_offset: float,
    ) -> Rotation:
        name = f"fused_rope_layer_{'qk' if has_k else 'q'}{'_inplace' if in_place else ''}"
        name, of_norm = with_qk_norm(name, has_k, normalised, eps, weight_offset)
        # Both elements of a pair have the same angle, so the transpose is the inverse.
        attributes = self._attributes | {"transposed": require_flag("inverse", inverse)}
        return (RotationInPlace if in_place else Rotation)(name, _NAMES, **attributes, **of_norm)

    def _split_qkv(
        self,
        normalised: str,
        num_heads: int,
        num_kv_heads: int,
        packing: str,
        eps: float,
        scale: float,
        out_dtype: str,
        weight_offset: float,
    ) -> SplitQkv:
        has_offset = require_finite("weight_offset", weight_offset) != 0 and normalised
        return SplitQkv(
            f"fused_rope_split_qkv_{'offset_' if has_offset else ''}{len(normalised)}",
            _NAMES,
            normalised=normalised,
            num_heads=require_integer("num_heads", num_heads, 1),
            num_kv_heads=require_integer("num_kv_heads", num_kv_heads, 1),
            packing=require_choice("packing", packing, ("concat", "grouped")),
            **norm_attributes(eps, scale, out_dtype),
            **self._attributes,
            **({"weight_offset": float(weight_offset)} if has_offset else {}),
        )

    def _append_kv(
        self, eps: float, weight_offset: float, k_scale: float, v_scale: float
    ) -> AppendKv:
        return AppendKv(
            _NAMES,
            k_scale=require_finite("k_scale", k_scale),
            v_scale=require_finite("v_scale", v_scale),
            **weight_attributes(eps, weight_offset),
            **self._attributes,
        )

    def angles(
        self, name: str, x: Tensor, positions: Positions, seq_len: int | Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, Attributes]:
        """The op's frequencies and ids, and the attributes that differ for this call.

        `x` is "q" or "qkv", as `name` says.
        """
        if not isinstance(x, Tensor):
            require_tensor(name, x)
        if not in_dynamic_mode():
            self.was_traced = True
        if positions is None or (type(positions) is int and 0 <= positions <= _MAX_POSITION):
            ids, offset = None, positions or 0  # The usual cases, without the cost of a call.
        else:
            ids, offset = self._ids_and_offset(name, x, positions)
        # Given positions are trusted unless x is distributed, whose order we can find out.
        if may_be_split(x) if positions is None else hasattr(x, "is_dist") and x.is_dist():
            check_positions(self, "positions", positions, x, seq_dim(self._dims(name)))
        changes: Attributes = {"offset": offset} if offset else {}
        length = seq_len if seq_len is None else _checked_length(seq_len)
        if self.frequencies.spectrum.limit is None:
            return self.frequencies.fixed(x), ids, changes
        if length is None:
            if may_be_split(x) and is_split_by_fleet(x):
                raise ValueError(
                    "seq_len must be given with this scaling, since fleet splits each sequence and "
                    "every rank would choose other frequencies. Pass the whole sequence's length."
                )
            length = _past_highest(ids) if ids is not None else _sum(offset, self._seq(name, x))
        frequencies, changes["base"] = self.frequencies.for_length(x, length)
        return frequencies, ids, changes

    def _dims(self, name: str) -> str:
        return self.settings.layout.replace("h", "" if name == "qkv" else "h")

    def _seq(self, name: str, x: Tensor) -> int | Tensor:
        dims = self._dims(name)
        if x.ndim != len(dims):
            raise ValueError(f"{name} must have {len(dims)} dimensions, got shape {list(x.shape)}")
        return extent(x, seq_dim(dims))

    def _ids_and_offset(self, name: str, x: Tensor, positions: object) -> tuple[Tensor | None, int]:
        if isinstance(positions, (int, np.integer)) and not isinstance(positions, bool):
            if abs(int(positions)) > _MAX_POSITION:
                raise ValueError(f"positions must be within 2**53, got {positions}")
            return None, int(positions)
        if not is_tensor(positions):
            raise TypeError(
                f"positions must be None, an int or a paddle.Tensor, got {type(positions).__name__}"
            )
        if positions.ndim == 0:  # Also what to_static makes of an int that changes between calls.
            start = _widened("positions", positions)
            return paddle.arange(self._seq(name, x), dtype="int64").astype(start.dtype) + start, 0
        if self.settings.axes and self.settings.layout == "thd" and positions.ndim == 2:
            # Packed tokens have no batch, so more than one row is [axes, tokens].
            with without_amp():
                return positions if positions.shape[0] == 1 else positions.unsqueeze(1), 0
        return positions, 0


def _widened(name: str, x: Tensor) -> Tensor:
    """To 64 bits, so that what is added to it neither wraps nor rounds."""
    dtype = dtype_name(x.dtype)
    if dtype not in ("int32", "int64", "float32", "float64"):
        raise TypeError(f"{name} must be int32, int64, float32 or float64, got {dtype}")
    with without_amp():
        return x if "64" in dtype else x.astype(dtype.replace("32", "64"))


def _past_highest(ids: Tensor) -> int | Tensor:
    if 0 in ids.shape:
        return 0
    ids = _widened("positions", ids)
    if -1 in ids.shape:  # A size that a program leaves open may be 0, which max refuses.
        ids = paddle.concat([ids.flatten(), paddle.full([1], -1, ids.dtype)])
    highest = ids.max().astype("float64")
    return highest + paddle.ones_like(highest)  # paddle2onnx would add a Python number in float32.


def _sum(offset: int, seq: int | Tensor) -> int | Tensor:
    """Adds in int64: Paddle would round a Python number to float32 to add it to a tensor."""
    if isinstance(seq, int):
        return offset + seq
    return paddle.full([1], offset, "int64") + seq.astype("int64")


def _checked_length(seq_len: int | Tensor) -> int | Tensor:
    if not is_tensor(seq_len):
        return require_integer("seq_len", seq_len, 0, _MAX_POSITION)
    if list(seq_len.shape) not in ([], [1]):
        raise ValueError(f"seq_len must be one number, got shape {list(seq_len.shape)}")
    return _widened("seq_len", seq_len)
