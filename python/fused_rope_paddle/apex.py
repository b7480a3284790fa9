"""NVIDIA apex's two RoPE functions, for models that were ported from Megatron."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._arguments import dtype_name, require_flag, require_tensor
from ._compat.amp import without_amp
from ._compat.autograd import require_data, transposed
from ._compat.to_static import untranslated
from ._ops.rotation import Rotation

__all__ = ["fused_apply_rotary_pos_emb", "fused_apply_rotary_pos_emb_cached"]

_NAMES = {"q": "t", "radians": "freqs", "cos": "cos_", "sin": "sin_"}
_SWAP = [1, 0, 2, 3]
_SEQ_FIRST, _BATCH_FIRST = (Rotation("fused_rope_q", _NAMES, layout=x) for x in ("sbhd", "bshd"))


@untranslated
def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Rotates the first `width` elements of each head, and pairs the two halves of those.

    Args:
        t: `[seq, batch, heads, head_dim]`, with any strides.
        freqs: float32 angles, `[seq, 1, 1, width]` as in apex. They may also have more rows than
            `seq`, or be `[seq, batch, 1, width]`. They get no gradient.
        transpose_output_memory: With True the result has the same shape, but in eager mode it lies
            in memory as `[batch, seq, ...]`.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import apex
        >>> t, freqs = paddle.randn([16, 2, 8, 64]), paddle.randn([16, 1, 1, 32])
        >>> list(apex.fused_apply_rotary_pos_emb(t, freqs).shape)
        [16, 2, 8, 64]
    """
    return _apply(t, {"radians": freqs}, transpose_output_memory)


@untranslated
def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Like `fused_apply_rotary_pos_emb`, but it is given the cos and sin of the angles.

    Args:
        t, transpose_output_memory: As for `fused_apply_rotary_pos_emb`.
        cos_, sin_: Shaped like its `freqs`, in float32 or t's dtype.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import apex
        >>> t, freqs = paddle.randn([16, 2, 8, 64]), paddle.randn([16, 1, 1, 32])
        >>> list(apex.fused_apply_rotary_pos_emb_cached(t, freqs.cos(), freqs.sin()).shape)
        [16, 2, 8, 64]
    """
    return _apply(t, {"cos": cos_, "sin": sin_}, transpose_output_memory)


def _apply(t: Tensor, tables: dict[str, Tensor], transpose_output_memory: bool) -> Tensor:
    _require_dense("t", t)
    if t.ndim != 4:
        raise ValueError(f"t must be [seq, batch, heads, head_dim], got shape {list(t.shape)}")
    angles = [
        _batch_major(_NAMES[name], tables[name], t) if name in tables else None
        for name in ("cos", "sin", "radians")
    ]
    if not require_flag("transpose_output_memory", transpose_output_memory):
        return _SEQ_FIRST(t, *angles)[0]
    # The op's output is contiguous, so the order of its input decides that of the result.
    return transposed(_BATCH_FIRST(transposed(t, _SWAP), *angles)[0], _SWAP)


def _batch_major(name: str, table: Tensor, t: Tensor) -> Tensor:
    _require_dense(name, table)
    shape, (seq, batch) = list(table.shape), t.shape[:2]
    known = len(shape) == 4 and min(*shape, seq, batch) >= 0
    if len(shape) != 4 or (known and (shape[0] < seq or shape[1:3] not in ([1, 1], [batch, 1]))):
        raise ValueError(
            f"{name} must have shape [at least {seq}, 1 or {batch}, 1, width], got {shape}"
        )
    if t.dtype == paddle.float64 and table.dtype == paddle.float32:
        with without_amp():
            table = table.astype("float64")
    return transposed(table, _SWAP)


def _require_dense(name: str, x: Tensor) -> None:
    """The op checks this too, but Paddle's transpose would meet the tensor first."""
    require_tensor(name, x)
    if "float" not in (dtype := dtype_name(x.dtype)):
        raise TypeError(f"{name} must be floating-point, got {dtype}")
    if paddle.in_dynamic_mode():
        require_data(name, x)
