"""The keys and values of multi-head latent attention, as DeepSeek has it."""

from __future__ import annotations

from paddle import Tensor

from ._arguments import MAX_HEAD_DIM, require_choice, require_integer
from ._compat.to_static import untranslated
from ._ops.dispatch import Op, made_once
from ._ops.rotation import PAIRINGS


@untranslated
def split_mla_kv(
    kv: Tensor,
    k_rope: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    nope_dim: int,
    pairing: str = "adjacent_to_half",
) -> tuple[Tensor, Tensor]:
    """Makes the keys and values of multi-head latent attention, as DeepSeek has it.

    In one pass it splits kv into k and v, rotates k_rope, and appends that to every head of k.

    Args:
        kv: `[batch, seq, heads, nope_dim + v_dim]` in float16, bfloat16 or float32.
        k_rope: `[batch, seq, 1, width]`, which all heads share. It and kv may be views, which are
            not copied.
        cos, sin: `[seq, width]`, `[1 or batch, seq, width]` or `[1 or batch, seq, 1, width]`, in
            kv's dtype or float32. They get no gradient.
        nope_dim: How many leading elements of each head of kv belong to k: DeepSeek's
            `qk_nope_head_dim`.
        pairing: As for `apply_rotary_pos_emb`.

    Returns:
        Contiguous k, `[batch, seq, heads, nope_dim + width]`, and v, `[batch, seq, heads, v_dim]`.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import split_mla_kv
        >>> kv, k_rope = paddle.randn([2, 32, 16, 128 + 128]), paddle.randn([2, 32, 1, 64])
        >>> angles = paddle.randn([32, 32]).tile([1, 2])
        >>> k, v = split_mla_kv(kv, k_rope, angles.cos(), angles.sin(), nope_dim=128)
        >>> k.shape[-1], v.shape[-1]
        (192, 128)
    """
    k, v = _op(nope_dim, pairing)(kv, k_rope, cos, sin)
    return k, v


@made_once
def _op(nope_dim: int, pairing: str) -> Op:
    return Op(
        "fused_rope_split_mla_kv",
        nope_dim=require_integer("nope_dim", nope_dim, 0, MAX_HEAD_DIM),
        pairing=require_choice("pairing", pairing, (*PAIRINGS, "adjacent_to_half")),
    )
