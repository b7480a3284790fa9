"""The mask, the softmax and the dropout of attention in one pass."""

from __future__ import annotations

import itertools
from typing import Any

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
from ._distributed import (
    global_positions,
    require_sharding_rules,
    run_distributed,
    with_placeholders,
)
from ._library import native
from ._registered import call, shapes_of
from ._signature import float_bits
from ._static import extent, is_distributed
from ._to_static import refuse_recompute_pass, refuse_shards_under_jit, unified

_IDS = ("batch_ids@OPTIONAL", "head_ids@OPTIONAL", "later_queries@OPTIONAL")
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
    attributes = {
        "p_bits": float_bits(require_probability("p", p)),
        "scale": require_finite("scale", scale),
        "causal": require_flag("causal", causal),
        "is_test": not require_flag("training", training),
    }
    eager, values = paddle.in_dynamic_mode(), tuple(attributes.values())
    distributed = is_distributed(scores) or is_distributed(mask)
    variables = (scores, mask) if _is_learned(mask) else (scores,)
    if eager and not distributed:
        if not wants_gradient(variables):
            return native.softmax((contiguous(scores), contiguous(mask)), values)
    else:
        native.check_softmax(shapes_of((scores, mask)), values)
    if not eager:
        refuse_shards_under_jit(distributed)
        if distributed and training and p > 0:
            refuse_recompute_pass()

    constants: tuple[Tensor | None, ...] = (mask, None, None, None)
    if distributed:
        require_sharding_rules()
        ids = (global_positions(extent(scores, dim), descending=dim == 2) for dim in range(3))
        constants = with_placeholders((mask, *ids))
    if eager:
        constants = tuple(x if x is None else x.detach() for x in constants)

    def run(*variables: Tensor) -> tuple[Tensor, ...]:
        return (_call(variables, constants[len(variables) - 1 :], attributes),)

    return (run_distributed(run, variables) if eager and distributed else run(*variables))[0]


def _is_learned(mask: Tensor | None) -> bool:
    return mask is not None and not mask.stop_gradient and dtype_name(mask.dtype) != "bool"


def _call(
    variables: tuple[Tensor, ...], constants: tuple[Tensor | None, ...], attributes: dict[str, Any]
) -> Tensor:
    """The arguments are in the order of custom_ops/softmax/signature.h."""
    kind, mask_name = ("biased", "mask") if len(variables) == 2 else ("masked", "mask@OPTIONAL")
    inputs = dict(zip(("scores", mask_name, *_IDS), variables + constants, strict=True))
    outputs = {"out": variables[0].dtype, "seed": "int64"}
    return call(
        f"fused_{kind}_softmax_dropout", inputs, attributes | {"site": next(_sites)}, outputs
    )[0]
