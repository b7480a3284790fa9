"""The mask, the softmax and the dropout of attention in one pass."""

from __future__ import annotations

import itertools

import paddle
from paddle import Tensor

from ._arguments import (
    dtype_name,
    require_finite,
    require_flag,
    require_probability,
    require_tensor,
)
from ._autograd import contiguous, wants_gradient
from ._distributed import any_distributed, global_positions
from ._library import native
from ._modes import call_in_any_mode, extent
from ._registered import shapes_of
from ._signature import float_bits
from ._to_static import refuse_recompute_pass, unified

_sites = itertools.count()


@unified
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
    require_tensor("scores", scores)
    if mask is not None:
        require_tensor("mask", mask)
    attributes = (  # In the order of custom_ops/softmax/signature.h.
        float_bits(require_probability("p", p)),
        require_finite("scale", scale),
        require_flag("causal", causal),
        not require_flag("training", training),
    )
    eager, distributed = paddle.in_dynamic_mode(), any_distributed((scores, mask))
    learned = mask is not None and not mask.stop_gradient and dtype_name(mask.dtype) != "bool"
    variables, constants = ((scores, mask), ()) if learned else ((scores,), (mask,))
    if eager and not distributed and not wants_gradient(variables):
        return native.softmax((contiguous(scores), contiguous(mask)), attributes)

    if distributed or not eager:
        native.check_softmax(shapes_of((scores, mask)), attributes)
    if distributed and not eager and training and p > 0:
        refuse_recompute_pass()
    ids = _places_of_rows(scores) if distributed else (None, None, None)
    op = "fused_biased_softmax_dropout" if learned else "fused_masked_softmax_dropout"
    return call_in_any_mode(
        op, variables, constants + ids, (*attributes, next(_sites)), distributed, kept=1
    )[0]


def _places_of_rows(scores: Tensor) -> tuple[Tensor, ...]:
    return tuple(global_positions(extent(scores, dim), descending=dim == 2) for dim in range(3))
