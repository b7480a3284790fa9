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
    """A drop-in for Paddle's function of this name. It rotates q, and k and v if they are given.

    Args:
        q, k, v: `[batch, seq, heads, head_dim]` in float16, bfloat16, float32 or float64. Each has
            its own number of heads.
        sin, cos: `[rows, width]` or `[1 or batch, rows, 1, width]`, in q's dtype or, for 16-bit q,
            float32. The first `width` elements of each head rotate. The tables get no gradient.
        position_ids: int32 or int64, `[seq]` or `[1 or batch, seq]`. By default 0 to `seq - 1`.
        use_neox_rotary_style: True pairs adjacent elements, as in Paddle. False pairs the two
            halves of what rotates, as Llama does.
        time_major: Whether q, k and v are `[seq, batch, ...]`. This does not change the shapes of
            the tables or the ids.
        rotary_emb_base: Without tables, pair i turns by `position * base ** (-2 * i / head_dim)`.

    Returns:
        The rotated q, k and v, with None for each that was not given.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, or on the CPU an id lies outside the tables. On a
            GPU such an id turns its token's rotated elements to NaN.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import fused_rotary_position_embedding
        >>> q, k = paddle.randn([2, 16, 8, 64]), paddle.randn([2, 16, 2, 64])
        >>> q, k, v = fused_rotary_position_embedding(q, k, use_neox_rotary_style=False)
        >>> list(k.shape), v
        ([2, 16, 2, 64], None)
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
    """Rotates q and k by tables of cos and sin, like transformers' function of this name.

    Each pair (a, b) of a head becomes (a * cos - b * sin, b * cos + a * sin). The elements that
    rotate are called the window, and the others are copied.

    Args:
        q, k: Tensors of three or four dimensions with head_dim last, such as `[b, h, s, d]`, `[b,
            s, h, d]` or `[tokens, h, d]`. k may be None. Otherwise it differs from q in one
            dimension at most.
        cos, sin: The tables, in q's dtype or, for 16-bit q, float32. Their last dimension is the
            window's width. Their other dimensions broadcast to q and k, so tables may differ by
            batch or by head. They get a gradient if they want one.
        unsqueeze_dim: The tables broadcast as `cos.unsqueeze(unsqueeze_dim)` would. With None they
            broadcast as they are. For tables `[b, s, d]`, pass 1 with q `[b, h, s, d]`, and 2 with
            q `[b, s, h, d]`.
        pairing: `"half"` pairs the window's two halves, and `"adjacent"` its neighbouring elements.
            DeepSeek's `"adjacent_to_half"` reads neighbours and writes halves, with tables as for
            `"half"`.
        per_pair: True if the tables hold one entry for each pair, so that the window is twice their
            width. None means False. But tables that are exactly half as wide as the head from
            `rotary_start` on could mean either, so for those None is a `ValueError`.
        rotary_start: Where in the head the window starts.
        inverse: Rotate by the negative angle.
        q_weight, k_weight, eps, weight_offset: These apply an RMSNorm before the rotation, as they
            do in `RotaryEmbedding.forward`.

    Returns:
        The rotated q and k. In eager mode, each keeps its input's order in memory.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import apply_rotary_pos_emb
        >>> q, k = paddle.randn([2, 8, 16, 64]), paddle.randn([2, 2, 16, 64])
        >>> angles = paddle.randn([2, 16, 32]).tile([1, 1, 2])
        >>> q, k = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
        >>> list(k.shape)
        [2, 2, 16, 64]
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
    """A drop-in for Paddle's function of this name. It rotates the end of each head.

    As in DeepSeek, it reads pairs of neighbouring elements, and writes each pair to the two halves
    of what rotates.

    Args:
        x: `[batch, seq, heads, head_dim]` in float16, bfloat16, float32 or float64.
        cos, sin: `[1 or batch, seq, 1, width]`, in x's dtype or, for 16-bit x, float32. The last
            `width` elements of each head rotate. The tables get a gradient if they want one.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import fused_partial_rope
        >>> x = paddle.arange(6, dtype="float32").reshape([1, 1, 1, 6])
        >>> angles = paddle.zeros([1, 1, 1, 4])
        >>> fused_partial_rope(x, angles.cos(), angles.sin()).flatten().tolist()
        [0.0, 1.0, 2.0, 4.0, 3.0, 5.0]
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
