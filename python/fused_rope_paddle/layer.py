"""One layer for every model's rotary position embedding."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ._arguments import MAX_HEAD_DIM, require_integer, require_positive
from ._compat.to_static import eager_only, untranslated
from ._configs.config import arguments_from_config
from ._ops.dispatch import Inputs, Op
from ._ops.norm import given_weights, out_dtype_attribute
from ._rope import migration
from ._rope.ops import LayerOps, Positions, from_arguments
from ._rope.scaling import Floats, geometric
from ._rope.settings import DEFAULT_BASE, FrozenDict, checked_settings

_SETTABLE = (
    "head_dim",
    "base",
    "pairing",
    "rotary_dim",
    "rotary_start",
    "scaling",
    "axes",
    "layout",
)


@untranslated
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
        frequencies: Radians per position for each pair, in place of `base` and `scaling`.

    All but the last are also attributes, and setting one takes effect, warns or raises.
    """

    head_dim: int
    base: float | None
    pairing: str
    rotary_dim: int
    rotary_start: int
    scaling: Mapping[str, Any] | None
    axes: tuple[int, ...] | None
    layout: str

    def __init__(
        self,
        head_dim: int,
        *,
        base: float = DEFAULT_BASE,
        pairing: str = "half",
        rotary_dim: int | None = None,
        rotary_start: int = 0,
        scaling: Mapping[str, Any] | None = None,
        axes: Sequence[int] | None = None,
        layout: str = "bshd",
        frequencies: Sequence[float] | Floats | Tensor | None = None,
    ) -> None:
        super().__init__()
        settings = checked_settings(
            head_dim=head_dim,
            base=base,
            pairing=pairing,
            rotary_dim=rotary_dim,
            rotary_start=rotary_start,
            scaling=scaling,
            axes=axes,
            layout=layout,
            frequencies=frequencies,
        )
        if frequencies is not None:
            if settings.base != DEFAULT_BASE:
                raise ValueError(f"base must be left out with frequencies, got {base}")
            settings = dataclasses.replace(settings, base=None)
        settings.require_window_to_fit()
        settings.refuse_what_scaling_cannot_set()
        settings.warn_of_unread_keys()
        self._configure(LayerOps(settings))

    @classmethod
    def axial(
        cls, widths: Sequence[int], *, head_dim: int | None = None, **layer_arguments: Any
    ) -> RotaryEmbedding:
        """A layer for images or video, in which each axis has a ladder of frequencies of its own.

        Args:
            widths: How many elements of a head follow each axis. On an axis of width w, pair i
                turns by position * base ** (-2 * i / w). The axes' pairs follow one another, and
                `pairing` then applies to the whole window.
            head_dim: By default just enough for the window.
            layer_arguments: `base`, `pairing`, `rotary_start` and `layout`.
        """
        if np.ndim(widths) != 1 or len(widths) == 0:
            raise ValueError(f"widths must list a width for each axis, got {widths!r}")
        widths = [require_integer("each of widths", x, 2, MAX_HEAD_DIM) for x in widths]
        if any(width % 2 for width in widths) or sum(widths) > MAX_HEAD_DIM:
            raise ValueError(f"widths must be even and sum to at most {MAX_HEAD_DIM}, got {widths}")
        base = require_positive("base", layer_arguments.pop("base", DEFAULT_BASE))
        start = require_integer("rotary_start", layer_arguments.get("rotary_start", 0), 0)
        layer = cls(
            start + sum(widths) if head_dim is None else head_dim,
            frequencies=np.concatenate([geometric(base, width // 2) for width in widths]),
            axes=[axis for axis, width in enumerate(widths) for _ in range(width // 2)],
            **layer_arguments,
        )
        ops = LayerOps(dataclasses.replace(vars(layer)["_ops"].settings, base=base))
        layer.__dict__.update(
            base=base, _ops=ops
        )  # The constructor takes no base with frequencies.
        return layer

    @classmethod
    def from_config(cls, config: object, **overrides: Any) -> RotaryEmbedding:
        """The layer that a model uses.

        Args:
            config: Its config.json as a dict, the path of that file or its folder, or a config
                object with `to_dict` or attributes.
            overrides: Arguments of the layer, which take the place of the config's. Also
                `layer_type` or `layer_index`, for a model whose layers rotate differently.

        A key that may bear on the rotation is applied, refused, or named in a UserWarning.
        """
        return cls(**arguments_from_config(config, overrides))

    @property
    def frequencies(self) -> Floats:
        """Radians per position for each pair, at lengths for which the scaling changes nothing."""
        return self._ops.frequencies.spectrum.frequencies.copy()

    @property
    def amplitude(self) -> float:
        """What the scaling multiplies the rotated elements by."""
        return self._ops.frequencies.spectrum.amplitude

    @untranslated
    def forward(
        self,
        q: Tensor,
        k: Tensor | None = None,
        positions: Positions = None,
        seq_len: int | Tensor | None = None,
        inverse: bool = False,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the rotated q and k. In eager mode, views are read where they lie.

        Args:
            q: In the layer's layout. If the window does not start the head, q may be the window
                alone, as the k of multi-head latent attention is.
            k: Like q, with its own number of heads.
            positions: None to count from 0, an int or a 0-D tensor to count from that, or ids:
                [seq], [1 or batch, seq] or, with `axes`, [axes, 1 or batch, seq]. Tensors are
                int32, int64, float32 or float64. Under context parallelism, None is refused where
                it could be wrong: see docs/sharding.md.
            seq_len: The length by which dynamic NTK and LongRoPE choose their frequencies. By
                default one more than the call's highest position. Required where fleet splits
                the sequence.
            inverse: Turn the other way. The amplitude still multiplies.
            q_weight: If given, q is first RMS-normalised and multiplied by it: each head by one of
                [head_dim], a token's heads together by one of [heads * head_dim].
            k_weight: Likewise for k.
            eps: Is added to the mean square.
            weight_offset: Is added to each weight in float32. It is 1 for Gemma.
        """
        normalised, weights = given_weights(q_weight, k_weight)
        op = self._ops.rotation(k is not None, False, inverse, normalised, eps, weight_offset)
        return self._rotate(op, q, k, weights, positions, seq_len)

    @eager_only
    def rotate_(
        self,
        q: Tensor,
        k: Tensor | None = None,
        positions: Positions = None,
        *,
        seq_len: int | Tensor | None = None,
        inverse: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Like calling the layer, but overwrites q and k and returns them. Eager mode only."""
        op = self._ops.rotation(k is not None, True, inverse, "", 0.0, 0.0)
        return self._rotate(op, q, k, (), positions, seq_len)

    @eager_only
    def append_kv(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        positions: int | Tensor,
        *,
        seq_len: int | Tensor | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> Tensor:
        """Returns q as calling the layer would, and stores that k, and v, in the caches.

        It is one launch, for inference in eager mode. The arguments not listed are the call's.

        Args:
            v: Like k. Its heads may have another width.
            k_cache: [blocks, page, heads, head_dim] with any strides, in q's dtype or
                float8_e4m3fn. Only the tokens' slots change.
            v_cache: Likewise.
            slots: int32 or int64, [batch, seq] or [batch * seq]: block * page + offset for each
                token, all different. A negative one is padding. The CPU refuses one that repeats or
                is past the end. A GPU stores nothing past the end.
            positions: The first new token's position, or ids. They do not follow from the slots.
            seq_len: Required with dynamic NTK and LongRoPE.
            k_scale: Multiplies k before it is rounded.
            v_scale: Likewise for v.
        """
        if positions is None:
            raise TypeError(
                "positions must be given, since they do not follow from the slots: pass ids, or "
                "the first new token's position, which is 0 for a prompt"
            )
        ops = self._ops
        if seq_len is None and ops.frequencies.spectrum.limit is not None:
            raise ValueError(
                "seq_len must be given with this scaling, or one long request would change the "
                "angles of the others in its batch"
            )
        op = ops.append_kv(eps, weight_offset, k_scale, v_scale)
        frequencies, ids, changes = ops.angles("q", q, positions, seq_len)
        return op(
            q, k, v, k_cache, v_cache, slots, q_weight, k_weight, frequencies, ids, **changes
        )[0]

    @untranslated
    def split_qkv(
        self,
        qkv: Tensor,
        num_heads: int,
        num_kv_heads: int,
        positions: Positions = None,
        *,
        seq_len: int | Tensor | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
        packing: str = "concat",
        out_dtype: str | paddle.dtype | None = None,
        scale: float = 1.0,
        weight_offset: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Splits the packed projection, normalises and rotates q and k, all in one pass.

        Args:
            qkv: The layout's batch and sequence, then (num_heads + 2 * num_kv_heads) * head_dim.
            num_heads: Of q. All that qkv holds: for a plain tensor under fleet, this rank's.
            num_kv_heads: Of k, and of v.
            positions: As for calling the layer.
            seq_len: Likewise.
            q_weight: Likewise.
            k_weight: Likewise.
            eps: Likewise.
            packing: "concat" has all of q, then k, then v. "grouped" has each kv head's q heads,
                then its k and its v, and may be sharded along its last dimension.
            out_dtype: qkv's dtype, or for inference float8_e4m3fn, which saturates at 448.
            scale: Multiplies q, k and v before they are rounded.
            weight_offset: As for calling the layer.

        Returns:
            Contiguous q, k and v in the layer's layout.
        """
        normalised, weights = given_weights(q_weight, k_weight)
        out_dtype = out_dtype_attribute("qkv", qkv, out_dtype)
        op = self._ops.split_qkv(
            normalised, num_heads, num_kv_heads, packing, eps, scale, out_dtype, weight_offset
        )
        frequencies, ids, changes = self._ops.angles("qkv", qkv, positions, seq_len)
        q, k, v = op(qkv, *weights, frequencies, ids, **changes)
        return q, k, v

    def extra_repr(self) -> str:
        names = ["head_dim", "base", "pairing", "rotary_dim", "rotary_start", "layout"]
        if self._ops.settings.frequencies is not None:
            names.remove("base")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SETTABLE or vars(self).keys().isdisjoint(("_ops", "_source")):
            super().__setattr__(name, value)
            return
        old = self._ops
        if name == "scaling" and self._is_own_scaling(value):
            if type(self) is RotaryEmbedding:
                warnings.warn("scaling is not a dict, so the rotation ignores it", stacklevel=2)
            super().__setattr__(name, value)
            return
        ops = LayerOps(old.settings.changed(name, value))  # First: a refusal changes nothing.
        if old.was_traced:
            # Even for the same value: the default to_static holds back a function's assignments
            # until it has run, and then makes only the last.
            warnings.warn(
                f"{name} was set on a RotaryEmbedding that has been traced, and a static program "
                "keeps what it was traced with. Set it before tracing, or use another layer.",
                stacklevel=2,
            )
            ops.was_traced = True
        self._configure(ops)
        self.__dict__[name] = getattr(ops.settings, name)

    def __getstate__(self) -> migration.State:
        ops = self._ops
        state = dict(vars(self))
        if type(self).__setstate__ is not RotaryEmbedding.__setstate__:
            return state  # The subclass may do no more than update its __dict__.
        if isinstance(state.get("scaling"), FrozenDict):
            del state["scaling"]
        state["_ops"] = ops.settings.as_arguments()
        return migration.without_paddles_defaults(state)

    def __setstate__(self, state: migration.State) -> None:
        with paddle.utils.unique_name.guard():  # A copy keeps its name, and uses up no other.
            paddle.nn.Layer.__init__(self)
        self.__dict__.update(state)
        ops: Any = self._ops
        self._configure(ops if isinstance(ops, LayerOps) else from_arguments(ops))

    @functools.cached_property
    def _ops(self) -> LayerOps:
        """Only a pickle of 0.1 lacks them. Its class may have a __setstate__ that skips ours."""
        if "_source" not in vars(self):
            raise AttributeError("RotaryEmbedding.__init__ has not been called")
        ops = from_arguments(migration.migrated(self.__dict__))
        self._configure(ops)
        return ops

    def _configure(self, ops: LayerOps) -> None:
        public = {name: getattr(ops.settings, name) for name in _SETTABLE}
        if hasattr(self, "scaling"):  # It is up to date, or a subclass's own.
            del public["scaling"]
        self.__dict__.update(public, _ops=ops)

    def _is_own_scaling(self, value: object) -> bool:
        """Attention code often has a `scaling` of its own, such as head_dim ** -0.5."""
        return not isinstance(self.scaling if value is None else value, (Mapping, type(None)))

    def _rotate(
        self,
        op: Op,
        q: Tensor,
        k: Tensor | None,
        weights: Inputs,
        positions: Positions,
        seq_len: int | Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        frequencies, ids, changes = self._ops.angles("q", q, positions, seq_len)
        if k is None:
            return op(q, *weights, None, None, None, frequencies, ids, **changes)[0], None
        q, k = op(q, k, *weights, None, None, None, frequencies, ids, **changes)
        return q, k
