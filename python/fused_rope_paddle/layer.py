"""One layer for every model's rotary position embedding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ._arguments import (
    is_tensor,
    rename_arguments,
    require_choice,
    require_integer,
    require_positive,
    require_tensor,
)
from ._dispatch import rotate
from ._distributed import any_distributed, global_positions
from ._frequencies import Frequencies
from ._in_place import rotate_in_place
from ._models.config import arguments_from_config
from ._models.scaling import Floats, make_spectrum, scheme_of
from ._modes import extent
from ._norm_ops import SPLIT_QKV, common_attributes, run_norm_op
from ._signature import LAYOUTS, PAIRINGS, Angles, Attributes, float_bits, seq_dim
from ._to_static import unified

_NAMES = {"position_ids": "positions", "offset": "positions"}
_MAX_OFFSET = 2**53


@unified
class RotaryEmbedding(paddle.nn.Layer):
    """Rotates q and k by their positions. It has no state to save.

    Args:
        head_dim: The last dimension of q and k.
        base: Before scaling, pair i turns by position * base ** (-2 * i / rotary_dim).
        pairing: "half" pairs the window's two halves, "adjacent" its neighbouring elements.
        rotary_dim: The width of the window that rotates. By default the rest of the head.
        rotary_start: Where in the head the window starts.
        scaling: A dict like `rope_scaling` in config.json. docs/models.md lists the keys.
        axes: For positions with several axes, the axis that each pair follows.
        layout: The order of batch, sequence, heads and head_dim: "bshd", "sbhd" or "bhsd", or
            "thd" for packed tokens.
    """

    def __init__(
        self,
        head_dim: int,
        *,
        base: float = 10000.0,
        pairing: str = "half",
        rotary_dim: int | None = None,
        rotary_start: int = 0,
        scaling: Mapping[str, Any] | None = None,
        axes: Sequence[int] | None = None,
        layout: str = "bshd",
    ) -> None:
        super().__init__()
        self.head_dim = require_integer("head_dim", head_dim, 2)
        self.base = require_positive("base", base)
        self.pairing = require_choice("pairing", pairing, PAIRINGS)
        self.layout = require_choice("layout", layout, LAYOUTS)
        self.rotary_start = require_integer("rotary_start", rotary_start, 0)
        self.rotary_dim = _checked_width(rotary_dim, self.head_dim - self.rotary_start)
        self.axes = None if axes is None else _checked_axes(axes, self.rotary_dim // 2)
        spectrum = make_spectrum(scaling, self.base, self.rotary_dim // 2)
        self._refuse_what_scaling_cannot_set(scaling or {})
        self._source = Frequencies(spectrum, self.base, self.axes)

    @classmethod
    def from_config(cls, config: object, **overrides: Any) -> RotaryEmbedding:
        """The layer that a model uses.

        Args:
            config: Its config.json as a dict, the path of that file or its folder, or a config
                object with `to_dict` or attributes.
            overrides: Arguments of the layer, which take the place of the config's. Also
                `layer_type`, for a model whose kinds of layer rotate differently.
        """
        return cls(**arguments_from_config(config, overrides))

    @property
    def frequencies(self) -> Floats:
        """Radians per position for each pair, at lengths for which the scaling changes nothing."""
        return self._source.spectrum.frequencies.copy()

    @property
    def amplitude(self) -> float:
        """What the scaling multiplies the rotated elements by."""
        return self._source.spectrum.amplitude

    @unified
    def forward(
        self, q: Tensor, k: Tensor | None = None, positions: int | Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the rotated q and k. In eager mode, views are read where they lie.

        Args:
            q: In the layer's layout. If the window does not start the head, q may be the window
                alone, as the k of multi-head latent attention is.
            k: Like q, with its own number of heads.
            positions: None to count from 0, an int or a 0-D tensor to count from that, or int32
                or int64 ids: [seq], [1 or batch, seq] or, with `axes`, [axes, 1 or batch, seq].
        """
        call = self._prepare(q, k, positions)
        try:
            outputs = rotate(*call)
        except (TypeError, ValueError) as error:
            rename_arguments(error, _NAMES)
            raise
        return outputs[0], None if k is None else outputs[1]

    @unified
    def rotate_(
        self, q: Tensor, k: Tensor | None = None, positions: int | Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Like calling the layer, but overwrites q and k and returns them. Eager mode only."""
        call = self._prepare(q, k, positions)
        try:
            rotate_in_place(*call)
        except (TypeError, ValueError) as error:
            rename_arguments(error, _NAMES)
            raise
        return q, k

    @unified
    def split_qkv(
        self,
        qkv: Tensor,
        num_heads: int,
        num_kv_heads: int,
        positions: int | Tensor | None = None,
        *,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
        packing: str = "concat",
        out_dtype: str | paddle.dtype | None = None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Splits the packed projection, normalises and rotates q and k, all in one pass.

        Args:
            qkv: The layout's batch and sequence, then (num_heads + 2 * num_kv_heads) * head_dim.
            num_heads: Of q, on all ranks together.
            num_kv_heads: Of k, and of v.
            positions: As for calling the layer.
            q_weight: [head_dim]. If given, each head of q is RMS-normalised and multiplied by it.
            k_weight: Likewise for k.
            eps: Is added to the mean square.
            packing: "concat" has all of q, then k, then v. "grouped" has each kv head's q heads,
                then its k and its v, and may be sharded along its last dimension.
            out_dtype: qkv's dtype, or for inference float8_e4m3fn, which saturates at 448.
            scale: Multiplies q, k and v before they are rounded.

        Returns:
            Contiguous q, k and v in the layer's layout.
        """
        require_tensor("qkv", qkv)
        variables, normalised = [qkv], ""
        for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
            if weight is not None:
                require_tensor(name, weight)
                variables.append(weight)
                normalised += name[0]
        rank = len(self.layout) - 1
        if qkv.ndim != rank:
            raise ValueError(f"qkv must have {rank} dimensions, got shape {list(qkv.shape)}")
        seq = seq_dim(self.layout.replace("h", ""))
        angles, rotation = self._rotation(qkv, seq, positions, self.rotary_start)
        ids = angles.position_ids
        if ids is None and any_distributed((qkv,)):
            ids = global_positions(extent(qkv, seq))
        attributes = (
            *common_attributes(qkv, eps, scale, out_dtype),
            require_choice("packing", packing, ("concat", "grouped")),
            normalised,
            require_integer("num_heads", num_heads, 1),
            require_integer("num_kv_heads", num_kv_heads, 1),
            self.head_dim,
            *rotation[:-1],  # All but `transposed`.
        )
        try:
            q, k, v = run_norm_op(SPLIT_QKV, (*variables,), (angles.frequencies, ids), attributes)
        except (TypeError, ValueError) as error:
            rename_arguments(error, _NAMES)
            raise
        return q, k, v

    def extra_repr(self) -> str:
        names = ("head_dim", "base", "pairing", "rotary_dim", "rotary_start", "layout")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _prepare(
        self, q: Tensor, k: Tensor | None, positions: int | Tensor | None
    ) -> tuple[tuple[Tensor, ...], Angles, Attributes]:
        require_tensor("q", q)
        if k is not None:
            require_tensor("k", k)
        shape, layout = q.shape, self.layout
        widths = (self.head_dim, self.rotary_dim if self.rotary_start else self.head_dim)
        if len(shape) != len(layout) or shape[-1] not in widths:
            raise ValueError(
                f"q must be laid out as {layout} with a fixed head_dim of {self.head_dim}, "
                f"got shape {list(shape)}"
            )
        start = 0 if shape[-1] == self.rotary_dim else self.rotary_start
        operands = (q,) if k is None else (q, k)
        return operands, *self._rotation(q, seq_dim(layout), positions, start)

    def _rotation(
        self, x: Tensor, seq_dim: int, positions: int | Tensor | None, start: int
    ) -> tuple[Angles, Attributes]:
        ids, offset = _ids_and_offset(positions, x, seq_dim)
        if self.axes and self.layout == "thd" and ids is not None and ids.ndim == 2:
            # Packed tokens have no batch, so more than one row is [axes, tokens].
            ids = ids if ids.shape[0] == 1 else ids.unsqueeze(1)
        length = 0  # One more than the highest position, if the scaling depends on that.
        if self._source.spectrum.limit is not None and ids is None:
            length = offset + extent(x, seq_dim)
        elif self._source.spectrum.limit is not None and ids is not None and 0 not in ids.shape:
            length = ids.max().astype("int64") + 1
        frequencies, base = self._source.select(x, length)
        bits = float_bits(base), float_bits(self.amplitude)
        attributes = Attributes(self.layout, self.pairing, start, self.rotary_dim, offset, *bits)
        return Angles(None, None, None, frequencies, ids), attributes

    def _refuse_what_scaling_cannot_set(self, scaling: Mapping[str, Any]) -> None:
        """A config's `rope_parameters` holds these too, and ignoring them would be wrong."""
        if scaling.get("rope_theta") not in (None, self.base):
            raise ValueError(
                f"base must equal scaling['rope_theta'], {scaling['rope_theta']}, got {self.base}"
            )
        share = scaling.get("partial_rotary_factor")
        if (
            share
            and scheme_of(scaling) != "proportional"
            and int(self.head_dim * share) != self.rotary_dim
        ):
            raise ValueError(
                f"rotary_dim must agree with scaling['partial_rotary_factor'], {share}, "
                f"got {self.rotary_dim}"
            )
        if scaling.get("mrope_section") is not None and self.axes is None:
            raise ValueError("axes must be given with scaling['mrope_section']: use from_config")


def _checked_width(rotary_dim: int | None, room: int) -> int:
    width = room if rotary_dim is None else require_integer("rotary_dim", rotary_dim, 2)
    if width % 2 or not 0 < width <= room:
        raise ValueError(
            "rotary_dim must be even and from 2 to head_dim - rotary_start, "
            f"which is {room}, got {width}"
        )
    return width


def _checked_axes(axes: Sequence[int], pairs: int) -> tuple[int, ...]:
    if np.ndim(axes) != 1 or len(axes) != pairs:
        raise ValueError(f"axes must list an axis for each of the {pairs} pairs, got {axes!r}")
    return tuple(require_integer("each of axes", axis, 0) for axis in axes)


def _ids_and_offset(positions: object, x: Tensor, seq_dim: int) -> tuple[Tensor | None, int]:
    if positions is None:
        return None, 0
    if isinstance(positions, (int, np.integer)) and not isinstance(positions, bool):
        if abs(int(positions)) > _MAX_OFFSET:
            raise ValueError(f"positions must be within 2**53, got {positions}")
        return None, int(positions)
    if not is_tensor(positions):
        raise TypeError(
            f"positions must be None, an int or a paddle.Tensor, got {type(positions).__name__}"
        )
    ids: Tensor = positions
    if ids.ndim == 0:  # Also what to_static makes of an int that changes from call to call.
        ids = paddle.arange(extent(x, seq_dim), dtype=ids.dtype) + ids
    return ids, 0
