"""The mask, the softmax and the dropout of attention in one pass."""

from __future__ import annotations

from paddle import Tensor

from ._arguments import dtype_name, is_tensor, require_finite, require_flag, require_probability
from ._compat.to_static import untranslated
from ._ops.dispatch import made_once
from ._ops.softmax import Softmax


@untranslated
def masked_softmax_dropout(
    scores: Tensor,
    mask: Tensor | None = None,
    *,
    p: float = 0.0,
    scale: float = 1.0,
    causal: bool = False,
    training: bool = True,
) -> Tensor:
    """dropout(softmax(scores * scale + mask)) along the keys. A row with no key left is zeros.

    Args:
        scores: [batch, heads, queries, keys] in float16, bfloat16 or float32.
        mask: [batch, keys], or four dimensions that broadcast against the scores. Either boolean,
            where True keeps, or additive, in float32 or the dtype of the scores. An additive mask
            gets a gradient if it wants one.
        p: The probability of dropping an element. The others are divided by 1 - p.
        scale: Multiplies the scores, and not the mask.
        causal: Whether each query sees one key less than the next, and the last sees all.
        training: False turns dropout off.
    """
    learned = is_tensor(mask) and not mask.stop_gradient and dtype_name(mask.dtype) != "bool"
    return _op(learned, p, scale, causal, training)(scores, mask)[0]


@made_once
def _op(mask_is_learned: bool, p: float, scale: float, causal: bool, training: bool) -> Softmax:
    return Softmax(
        "fused_biased_softmax_dropout" if mask_is_learned else "fused_masked_softmax_dropout",
        p=require_probability("p", p),
        scale=require_finite("scale", scale),
        causal=require_flag("causal", causal),
        is_test=not require_flag("training", training),
    )
