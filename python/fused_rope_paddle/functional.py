"""The rotation as functions: with tables as model code has them, and in place of Paddle's two."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._arguments import require_flag, require_positive, require_tensor
from ._compat.amp import cast_as_for, is_amp_on, without_amp
from ._compat.context_parallel import may_be_split
from ._compat.to_static import untranslated
from ._ops.apply import apply_op, are_learned
from ._ops.dispatch import Op, made_once
from ._ops.norm import given_weights
from ._ops.rotation import Rotation
from ._ops.token_order import check_drop_in
from ._unfused.switch import is_unfused

_TRAILING = -1  # As rotary_start: the window ends with the head.
drop_in_calls = {"fused_rotary_position_embedding": 0, "fused_partial_rope": 0}  # For Patch.calls.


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
    if may_be_split(q):
        check_drop_in(op, q, 0 if time_major else 1, cos, position_ids)
    operands = (q,) + (() if k is None else (k,)) + (() if v is None else (v,))
    if is_amp_on():
        operands, (cos, sin) = cast_as_for("fused_rotary_position_embedding", operands, (cos, sin))
    outputs = op(*operands, cos, sin, None, None, position_ids)
    if not is_unfused.get():
        drop_in_calls["fused_rotary_position_embedding"] += 1
    return outputs[0], None if k is None else outputs[1], None if v is None else outputs[-1]


@made_once
def _built_in(
    has_k: bool, has_v: bool, neox: bool | None, time_major: bool | None, base: float
) -> Rotation:
    """As in Paddle, None counts as False."""
    adjacent = neox is not None and require_flag("use_neox_rotary_style", neox)
    time_major = time_major is not None and require_flag("time_major", time_major)
    return Rotation(
        "fused_rope_" + "qkv"[: 1 + has_k + has_v],
        None if has_k else {"k": "v"},
        layout="sbhd" if time_major else "bshd",
        pairing="adjacent" if adjacent else "half",
        base=require_positive("rotary_emb_base", base),
    )


@untranslated
def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int | None = 1,
    pairing: str = "half",
    per_pair: bool | None = None,
    rotary_start: int = 0,
    inverse: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """x * cos + turn(x) * sin for q and k in one pass, with the tables of transformers' models.

    In eager mode, views are read where they lie, and each output keeps its input's order in memory.

    Args:
        q: Three or four dimensions, the last of which is the head, in any order before that.
        k: None, or like q with its own number of heads.
        cos: In q's dtype or, for 16-bit q, float32. It must broadcast to q and k in all but the
            last dimension, which is the width of the window that rotates.
        sin: Like cos. Both get a gradient if they want one, and only then are q and k saved.
        unsqueeze_dim: Where the tables first get a dimension of one element, or None.
        pairing: "half" pairs the window's two halves, and "adjacent" its neighbouring elements.
            "adjacent_to_half" reads neighbours and writes halves, with tables as for "half".
        per_pair: Whether the tables hold one entry for each pair, and so are half as wide. None
            means False, but is refused if they are half of what follows rotary_start.
        rotary_start: Where in the head the window starts.
        inverse: Turn the other way.
        q_weight: If given, q is first RMS-normalised and multiplied by it: each head by one of
            [head_dim], a token's heads together by one of [heads * head_dim].
        k_weight: Likewise for k.
        eps: Is added to the mean square.
        weight_offset: Is added to each weight in float32. It is 1 for Gemma.
    """
    learned = are_learned(cos, sin)
    normalised, weights = given_weights(q_weight, k_weight)
    if learned and weights:
        # The tables' gradients need the normalised q and k, so the norm gets a pass of its own.
        options = (unsqueeze_dim, "half", per_pair, rotary_start, False)
        norm = apply_op(k is not None, False, *options, normalised, eps, weight_offset)
        if k is None:
            (q,) = norm(q, *weights, *_no_turn(cos, sin))
        else:
            q, k = norm(q, k, *weights, *_no_turn(cos, sin))
        normalised, weights = "", ()
    op = apply_op(
        k is not None,
        learned,
        unsqueeze_dim,
        pairing,
        per_pair,
        rotary_start,
        inverse,
        normalised,
        eps,
        weight_offset,
    )
    if k is None:
        return op(q, *weights, cos, sin)[0], None
    q, k = op(q, k, *weights, cos, sin)
    return q, k


def _no_turn(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    with without_amp():
        ones, zeros = paddle.ones_like(cos), paddle.zeros_like(sin)
    ones.stop_gradient = zeros.stop_gradient = True  # A program copies it from the tables.
    return ones, zeros


@untranslated
def fused_partial_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the end of each head as DeepSeek does: it reads adjacent pairs and writes halves.

    Args:
        x: [batch, seq, heads, head_dim] in float16, bfloat16, float32 or float64.
        cos: [1 or batch, seq, 1, width], in x's dtype or, for 16-bit x, float32.
        sin: Like cos. Both get a gradient if they want one.
    """
    for name, value in (("x", x), ("cos", cos)):
        require_tensor(name, value)
        if value.ndim != 4:  # Fewer would broadcast the table's rows along the heads.
            raise ValueError(f"{name} must have 4 dimensions, got shape {list(value.shape)}")
    if is_amp_on():
        (x,), (cos, sin) = cast_as_for("fused_partial_rope", (x,), (cos, sin))
    if not is_unfused.get():
        drop_in_calls["fused_partial_rope"] += 1
    return _partial(are_learned(cos, sin))(x, cos, sin)[0]


@made_once
def _partial(learned: bool) -> Op:
    name = "fused_rope_apply_q_learned" if learned else "fused_rope_apply_q"
    return Op(name, {"q": "x"}, pairing="adjacent_to_half", rotary_start=_TRAILING)
