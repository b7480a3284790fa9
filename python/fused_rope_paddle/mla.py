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
    """Splits kv into k and v, and ends each head of k with the rotated k_rope, all in one pass.

    Args:
        kv: [batch, seq, heads, nope_dim + v_dim] in float16, bfloat16 or float32.
        k_rope: [batch, seq, 1, width], which all heads share.
        cos: [seq, width], [1 or batch, seq, width] or [1 or batch, seq, 1, width], in kv's dtype
            or float32.
        sin: Like cos. Neither gets a gradient.
        nope_dim: How much of each head of kv belongs to k.
        pairing: As for `apply_rotary_pos_emb`.

    Returns:
        Contiguous k, [batch, seq, heads, nope_dim + width], and v, [batch, seq, heads, v_dim].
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
