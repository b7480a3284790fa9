"""RMSNorm, RoPE and the conversion to float8 in one pass."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._arguments import require_choice
from ._compat.to_static import untranslated
from ._ops.dispatch import made_once
from ._ops.norm import NormOp, norm_attributes, out_dtype_attribute
from ._ops.rotation import PAIRINGS, UNAMBIGUOUS


@untranslated
def rms_norm_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    pairing: str = "adjacent",
    out_dtype: str | paddle.dtype | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Applies RMSNorm and then the rotation along the last dimension, in one pass.

    The result is `scale * rotate(x / sqrt(mean(x ** 2) + eps) * weight)`.

    Args:
        x: float16, bfloat16 or float32, with up to 5 dimensions. The last is its width, which is
            even and at most 32,768.
        cos, sin: Tables of the same shape, which have x's width and broadcast against x. So give
            `[seq, 1, width]` for x `[batch, seq, heads, width]`, and `[1, 1, seq, width]` for x
            `[batch, heads, seq, width]`. If x has four or more dimensions, tables `[rows, width]`
            with several rows are a `ValueError`, because the rows could line up with the heads by
            mistake. The tables have x's dtype or float32, and get no gradient.
        weight: `[width]`, in x's dtype or float32.
        eps: A number that is added to the mean square. It may be 0.
        pairing: `"adjacent"` pairs neighbouring elements. `"half"` pairs the two halves, and is the
            default of `RotaryEmbedding` and `apply_rotary_pos_emb`.
        out_dtype: By default x's dtype. For inference it may be `"float8_e4m3fn"`, which saturates
            at 448.
        scale: Multiplies the result before it is rounded.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import rms_norm_rope
        >>> x, angles = paddle.to_tensor([[3.0, -3.0]]), paddle.zeros([1, 2])
        >>> rms_norm_rope(x, angles.cos(), angles.sin(), eps=7.0).tolist()
        [[0.75, -0.75]]
    """
    weights = () if weight is None else (weight,)
    op = _op(len(weights), pairing, eps, scale, out_dtype_attribute("x", x, out_dtype))
    return op(x, *weights, cos, sin)[0]


@made_once
def _op(weights: int, pairing: str, eps: float, scale: float, out_dtype: str) -> NormOp:
    return NormOp(
        f"fused_rms_norm_rope_{weights}",
        pairing=require_choice("pairing", pairing, PAIRINGS) + UNAMBIGUOUS,
        **norm_attributes(eps, scale, out_dtype),
    )
