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
    """Rotates q and k by their positions. It needs no tables, and has no state to save.

    The elements of a head that rotate are called the window, and the others are copied. Each
    argument but `frequencies` is also an attribute, which can be set later.

    Args:
        head_dim: The last dimension of q and k.
        base: A config's `rope_theta`. Before any scaling, pair i turns by `position * base ** (-2 *
            i / rotary_dim)`.
        pairing: `"half"` pairs the window's two halves, and `"adjacent"` its neighbouring elements.
        rotary_dim, rotary_start: The window's width, and where in the head it starts. By default it
            reaches the end of the head.
        scaling: A dict like `rope_scaling` in config.json, with transformers' keys. Its `rope_type`
            is default, linear, dynamic, yarn, longrope, llama3 or proportional.
        axes: For positions with several axes, such as time, height and width, this lists the axis
            that each pair follows.
        layout: The order of batch, sequence, heads and head_dim: `"bshd"`, `"sbhd"` or `"bhsd"`.
            `"thd"` is `[tokens, heads, head_dim]`, for packed sequences.
        frequencies: Radians per position for each pair, in place of `base` and `scaling`.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import RotaryEmbedding
        >>> rope = RotaryEmbedding(64, base=500000.0)
        >>> q, k = rope(paddle.randn([2, 16, 8, 64]), paddle.randn([2, 16, 2, 64]))
        >>> list(k.shape)
        [2, 16, 2, 64]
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
        """A layer for images or video, whose frequencies start again on each axis.

        Args:
            widths: How many elements of a head follow each axis. On an axis of width w, pair i
                turns by `position * base ** (-2 * i / w)`. The axes' pairs follow one another, and
                `pairing` then applies to the whole window.
            head_dim: By default just enough for the window.
            layer_arguments: The layer's `base`, `pairing`, `rotary_start` and `layout`.

        Examples:
            >>> import paddle
            >>> from fused_rope_paddle import RotaryEmbedding, grid_positions
            >>> rope, q = RotaryEmbedding.axial([32, 32]), paddle.randn([2, 14 * 10, 6, 64])
            >>> list(rope(q, positions=grid_positions(14, 10))[0].shape)
            [2, 140, 6, 64]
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

        A key that may affect the rotation is applied, refused, or named in a UserWarning.

        Args:
            config: The model's config.json as a dict, the path of that file or its folder, or a
                config object with `to_dict` or attributes.
            overrides: Arguments of the layer, which take the place of the config's. For a model
                whose layers rotate differently, also `layer_type` or `layer_index`.

        Examples:
            >>> from fused_rope_paddle import RotaryEmbedding
            >>> config = {"model_type": "qwen3", "head_dim": 128, "rope_theta": 1e6}
            >>> rope = RotaryEmbedding.from_config(config, layout="bhsd")
            >>> rope.base, rope.pairing
            (1000000.0, 'half')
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
        """Returns the rotated q and k, contiguous. In eager mode, inputs may be views.

        Args:
            q, k: Tensors in the layer's layout, each with its own number of heads. If
                `rotary_start` is above 0 they may also hold only the elements that rotate, as
                DeepSeek's k does.
            positions: None counts from 0. Under context parallelism, None is refused where it could
                be wrong. An int is the first token's position. So is a 0-D tensor, which may change
                between replays of a CUDA graph. Ids are `[seq]` or `[1 or batch, seq]`, in int32,
                int64, float32 or float64. A layer with `axes` also takes ids for each axis: `[axes,
                1 or batch, seq]`, or `[axes, tokens]` in the layout `"thd"`.
            seq_len: The length by which dynamic NTK and LongRoPE choose their frequencies, as an
                int or a tensor of one element. By default it is one more than the call's highest
                position. Pass it wherever a call sees only part of the sequence. Under fleet's
                context parallelism it is required.
            inverse: Rotate by the negative angle. The result is still multiplied by the layer's
                `amplitude`, so this undoes a rotation only where that is 1.
            q_weight, k_weight: With a weight, RMSNorm is first applied to q or to k. A weight of
                the shape `[head_dim]` normalises each head, as in Qwen3 and GLM-4.5. One of `[heads
                * head_dim]` normalises a token's heads together, as in OLMo 2, MiniMax and Wan. A
                weight has the data's dtype or float32.
            eps: A number that is added to the norm's mean square. It may be 0.
            weight_offset: A number that is added to each weight, in float32. It is 1 for Gemma 3
                and Qwen3-Next.

        Examples:
            >>> import paddle
            >>> from fused_rope_paddle import RotaryEmbedding
            >>> rope, q = RotaryEmbedding(64), paddle.randn([1, 10, 8, 64])
            >>> last, _ = rope(q[:, 9:], positions=9)  # A decoding step.
            >>> bool(paddle.allclose(last, rope(q)[0][:, 9:]))
            True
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
        """Like calling the layer, but overwrites q and k, and returns them. Eager mode only.

        Args:
            q, k, positions, seq_len, inverse: As for `RotaryEmbedding.forward`.

        Examples:
            >>> import paddle
            >>> from fused_rope_paddle import RotaryEmbedding
            >>> rope, q = RotaryEmbedding(64), paddle.randn([2, 16, 8, 64])
            >>> rope.rotate_(q)[0] is q
            True
        """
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
        """Rotates q and k, stores k and v in their caches, and returns q.

        It is one launch, for inference in eager mode. A cache is a number of blocks, each with room
        for `page` tokens. A slot is one token's place in it: `block * page + offset`.

        Args:
            q, k, v: In the layer's layout. They may be views of one projection, and v's heads may
                have another width.
            k_cache, v_cache: `[blocks, page, heads, head_dim]` with any strides, in q's dtype or
                float8_e4m3fn. They must not overlap any input, and have at most 2^31 - 1 slots.
                Only the tokens' slots change.
            slots: Each token's slot, as int32 or int64 of the shape `[batch, seq]` or `[batch *
                seq]`. A negative slot marks padding, which is not stored. The CPU refuses a slot
                that repeats or is past the end. A GPU does not check, since the host would have to
                wait, but it stores nothing past the end.
            positions: Ids, or the first new token's position, as for `RotaryEmbedding.forward`.
                They do not follow from the slots, so they are required: pass 0 for a prompt.
            seq_len: As for `RotaryEmbedding.forward`. It is required with dynamic NTK and LongRoPE,
                so that one long request does not change the angles of the others in its batch.
            q_weight, k_weight, eps, weight_offset: As for `RotaryEmbedding.forward`.
            k_scale, v_scale: Each cache stores the value times its scale. float8 saturates at 448.

        Examples:
            >>> import paddle
            >>> from fused_rope_paddle import RotaryEmbedding
            >>> q, k, v = (paddle.randn([1, 1, heads, 64]) for heads in (8, 2, 2))
            >>> k_cache, v_cache = paddle.zeros([10, 16, 2, 64]), paddle.zeros([10, 16, 2, 64])
            >>> slots = paddle.to_tensor([3 * 16 + 5])
            >>> q = RotaryEmbedding(64).append_kv(q, k, v, k_cache, v_cache, slots, positions=5)
            >>> bool(paddle.equal_all(v_cache[3, 5], v[0, 0]))
            True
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
        """Splits the packed projection, and normalises and rotates q and k, in one pass.

        Args:
            qkv: `[batch, seq, (num_heads + 2 * num_kv_heads) * head_dim]`. In the layout `"sbhd"`
                it is `[seq, batch, ...]`, and in `"thd"` `[tokens, ...]`.
            num_heads, num_kv_heads: How many heads q has, and how many k and v each have, in the
                tensor that you pass. Count all ranks' heads for a distributed tensor, and only this
                rank's for a plain tensor under fleet.
            positions: As for `RotaryEmbedding.forward`.
            seq_len, q_weight, k_weight, eps, weight_offset: As for `RotaryEmbedding.forward`.
            packing: The order along the last dimension. `"concat"` has all of q, then k, then v.
                `"grouped"` goes by kv head, as Megatron does: its q heads, its k, its v. Only a
                grouped qkv may stay sharded along the last dimension.
            out_dtype, scale: As for `rms_norm_rope`. They apply to q, k and v alike.

        Returns:
            Contiguous q, k and v in the layer's layout. v is not rotated.

        Examples:
            >>> import paddle
            >>> from fused_rope_paddle import RotaryEmbedding
            >>> qkv = paddle.randn([2, 16, (8 + 2 * 2) * 64])
            >>> q, k, v = RotaryEmbedding(64).split_qkv(qkv, 8, 2, q_weight=paddle.ones([64]))
            >>> list(q.shape), list(v.shape)
            ([2, 16, 8, 64], [2, 16, 2, 64])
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
