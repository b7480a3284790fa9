"""The drop-in for paddle.incubate.nn.functional.fused_rotary_position_embedding."""

from __future__ import annotations

from paddle import Tensor

from ._arguments import require_flag, require_positive
from ._compat.amp import cast_as_for, is_amp_on
from ._compat.to_static import untranslated
from ._ops.dispatch import made_once
from ._ops.rotation import Rotation


@untranslated
def fused_rotary_position_embedding(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_neox_rotary_style: bool | None = True,
    time_major: bool | None = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Rotates q, and k and v if they are given, in one pass.

    Args:
        q: [batch, seq, heads, head_dim] in float16, bfloat16, float32 or float64.
        k: Like q, with its own number of heads.
        v: Likewise.
        sin: [rows, width] or [1 or batch, rows, 1, width], in q's dtype or, for 16-bit q, float32.
            The leading `width` elements of each head rotate. Tables get no gradient.
        cos: Like sin, and given with it.
        position_ids: int32 or int64, [seq] or [1 or batch, seq]. By default 0 to seq - 1.
        use_neox_rotary_style: True pairs adjacent elements, as in Paddle. False pairs the first
            half of the window with the second, as Llama does.
        time_major: Whether q, k and v are [seq, batch, ...]. Tables and ids keep their order.
        rotary_emb_base: Without tables, pair i turns by position * base ** (-2 * i / head_dim).

    Returns:
        The rotated q, k and v, with None for each that was not given.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, or on the CPU an id lies outside the tables. On a
            GPU such an id turns its token's rotated elements to NaN.
    """
    op = _built_in(k is not None, v is not None, use_neox_rotary_style, time_major, rotary_emb_base)
    operands = (q,) + (() if k is None else (k,)) + (() if v is None else (v,))
    if is_amp_on():
        operands, (cos, sin) = cast_as_for("fused_rotary_position_embedding", operands, (cos, sin))
    outputs = op(*operands, cos, sin, None, None, position_ids)
    return outputs[0], None if k is None else outputs[1], None if v is None else outputs[-1]


@made_once
def _built_in(
    has_k: bool, has_v: bool, neox: bool | None, time_major: bool | None, base: float
) -> Rotation:
    """Paddle takes None for False."""
    adjacent = neox is not None and require_flag("use_neox_rotary_style", neox)
    time_major = time_major is not None and require_flag("time_major", time_major)
    return Rotation(
        "fused_rope_" + "qkv"[: 1 + has_k + has_v],
        None if has_k else {"k": "v"},
        layout="sbhd" if time_major else "bshd",
        pairing="adjacent" if adjacent else "half",
        base=require_positive("rotary_emb_base", base),
    )
