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
    """Computes `dropout(softmax(scores * scale + mask))` along the keys, in one pass.

    A row whose keys are all masked gives zeros.

    Args:
        scores: `[batch, heads, queries, keys]` in float16, bfloat16 or float32. There may be up to
            2^31 - 1 rows of up to 2^30 keys.
        mask: A padding mask `[1 or batch, keys]`, or a mask of four dimensions that broadcasts
            against the scores. A boolean mask keeps the scores where it is True. Any other mask is
            added to the scores, has float32 or the scores' dtype, and gets a gradient if it wants
            one.
        p: The probability of dropping an element. What is kept is divided by `1 - p`.
        scale: Multiplies the scores, and not the mask.
        causal: Whether query `i` sees only the keys up to `i + keys - queries`, so that the last
            query sees all. It combines with `mask`.
        training: False turns dropout off, as does `paddle.jit.save`.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import masked_softmax_dropout
        >>> masked_softmax_dropout(paddle.zeros([1, 1, 2, 2]), causal=True)[0, 0].tolist()
        [[1.0, 0.0], [0.5, 0.5]]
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
