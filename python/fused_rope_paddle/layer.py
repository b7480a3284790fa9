"""One layer for every model's rotary position embedding."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from ._arguments import MAX_HEAD_DIM, require_integer, require_positive
from ._compat.layers import changed_attributes
from ._compat.to_static import eager_only, untranslated
from ._configs.config import arguments_from_config
from ._ops.dispatch import Inputs, Op
from ._ops.norm import given_weights, out_dtype_attribute
from ._rope import migration
from ._rope.ops import LayerOps, Positions
from ._rope.scaling import Floats, geometric
from ._rope.settings import DEFAULT_BASE, SETTABLE, Settings, given_spectrum

_T = TypeVar("_T")


class _Setting(Generic[_T]):
    """An attribute of the layer that shows the setting of the same name."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self: Any, rope: RotaryEmbedding | None, _: type | None = None) -> _T:
        value: _T = self if rope is None else getattr(rope._ops.settings, self._name)
        return value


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

    head_dim = _Setting[int]()
    base = _Setting[float | None]()
    pairing = _Setting[str]()
    rotary_dim = _Setting[int]()
    rotary_start = _Setting[int]()
    scaling = _Setting[Mapping[str, Any] | None]()
    axes = _Setting[tuple[int, ...] | None]()
    layout = _Setting[str]()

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
        given = None if frequencies is None else given_spectrum(frequencies, base, scaling)
        settings = Settings(
            head_dim=head_dim,
            base=None if given else base,
            pairing=pairing,
            rotary_dim=rotary_dim,
            rotary_start=rotary_start,
            scaling=scaling,
            axes=axes,
            layout=layout,
            given=given,
        )
        settings.require_window_to_fit()
        settings.require_scaling_to_agree()
        settings.warn_of_unread_keys()
        self._configure(settings, SETTABLE)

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
        rope = cls(
            start + sum(widths) if head_dim is None else head_dim,
            frequencies=np.concatenate([geometric(base, width // 2) for width in widths]),
            axes=[axis for axis, width in enumerate(widths) for _ in range(width // 2)],
            **layer_arguments,
        )
        rope._configure(rope._ops.settings.replace(base=base), ["base"])
        return rope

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

        The arguments not listed are as for calling the layer.

        Args:
            qkv: The layout's batch and sequence, then (num_heads + 2 * num_kv_heads) * head_dim.
            num_heads: Of q. All that qkv holds: for a plain tensor under fleet, this rank's.
            num_kv_heads: Of k, and of v.
            packing: "concat" has all of q, then k, then v. "grouped" has each kv head's q heads,
                then its k and its v, and may be sharded along its last dimension.
            out_dtype: qkv's dtype, or for inference float8_e4m3fn, which saturates at 448.
            scale: Multiplies q, k and v before they are rounded.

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
        if self._ops.settings.given:
            names.remove("base")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in SETTABLE or not hasattr(self, "_ops"):
            super().__setattr__(name, value)
            return
        old = self._ops
        self._configure(old.settings.assigned(name, value), [name])
        self._ops.was_traced = old.was_traced
        if old.was_traced:
            # Even for the same value: the default to_static holds back a function's assignments
            # until it has run, and then makes only the last.
            warnings.warn(
                f"{name} was set on a RotaryEmbedding that has been traced, and a static program "
                "keeps what it was traced with. Set it before tracing, or use another layer.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        data = self._ops.settings.as_data()
        return changed_attributes(self) | {"_ops": data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with paddle.utils.unique_name.guard():  # A copy keeps its name, and uses up no other.
            paddle.nn.Layer.__init__(self)
        self.__dict__.update(state)
        self._ops = migration.restored_ops(self)

    @functools.cached_property
    def _ops(self) -> LayerOps:
        """Reached only if a subclass's __setstate__ has skipped ours."""
        return migration.restored_ops(self)

    def _configure(self, settings: Settings, names: Sequence[str]) -> None:
        """`names` have new values, which a plain attribute of the same name must not hide."""
        self._ops = LayerOps(settings)
        for name in names:
            self.__dict__.pop(name, None)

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
