"""What each kernel computes. Tensors come and go in float32 or float64.

An input is never the first operand of an op that oneDNN lacks. The predictor would let that op
overwrite it, even if something else reads it later.
"""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from .._compat.to_static import extent
from .tensors import Extent, count, cut, shape_of, without_gradient


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, pairing: str, start: Extent = 0, per_pair: bool = False
) -> Tensor:
    """Turns each pair (a, b) of the window. The tables broadcast against it."""
    reads, writes = ("adjacent", "half") if pairing == "adjacent_to_half" else (pairing, pairing)
    end = start + extent(cos, -1) * (2 if per_pair else 1)
    a, b = _pairs(cut(x, start, end), reads)
    cos_a, cos_b = (cos, cos) if per_pair else _pairs(cos, writes)
    sin_a, sin_b = (sin, sin) if per_pair else _pairs(sin, writes)
    turned = [a * cos_a - b * sin_a, b * cos_b + a * sin_b]
    window = paddle.concat(turned, -1) if writes == "half" else paddle.stack(turned, -1).flatten(-2)
    parts = [*_if_any(x, 0, start), window, *_if_any(x, end, extent(x, -1))]
    out = paddle.concat(parts, -1) if len(parts) > 1 else window
    return out.reshape(shape_of(x))  # It fails if open tables turn out larger than x.


def _pairs(x: Tensor, pairing: str) -> tuple[Tensor, Tensor]:
    """The first element of each pair, and the second."""
    width = extent(x, -1)
    if pairing == "half":
        return cut(x, 0, width // 2), cut(x, width // 2, width)
    a, b = paddle.unbind(x.reshape([*shape_of(x)[:-1], width // 2, 2]), -1)
    return a, b


def _if_any(x: Tensor, start: Extent, end: Extent) -> list[Tensor]:
    return [] if (start == end) is True else [cut(x, start, end)]


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, heads_dim: int | None = None) -> Tensor:
    """Of each head or, for a weight as long as all of a token's heads, of those together."""
    mean_square = (x * x).mean(-1, keepdim=True)
    if weight is not None and heads_dim is not None:
        spans_heads = extent(weight, 0) != extent(x, -1)
        if spans_heads is not False:
            of_all = mean_square.mean(heads_dim, keepdim=True).expand(shape_of(mean_square))
            is_known = spans_heads is True
            mean_square = of_all if is_known else paddle.where(spans_heads, of_all, mean_square)
            weight = weight.reshape([-1, *[1] * (x.ndim - 2 - heads_dim), extent(x, -1)])
    x = paddle.rsqrt(mean_square + eps) * x
    return x if weight is None else x * weight


def softmax(scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Along the keys. A row with no key left is zeros."""
    logits = scores * scale
    if mask is not None:
        logits = _kept(mask, logits) if mask.dtype != logits.dtype else logits + mask
    if causal:
        queries, keys = (count(extent(scores, dim), scores) - extent(scores, dim) for dim in (2, 3))
        logits = _kept(keys <= queries.unsqueeze(1), logits)  # Both count back from the last.
    highest = logits.max(-1, keepdim=True)
    highest = paddle.maximum(highest, paddle.full_like(highest, np.finfo(np.float32).min))
    is_left = (logits > -math.inf).astype(logits.dtype)  # The CPU's exp(-inf) is not quite 0.
    weights = paddle.exp(logits - without_gradient(highest)) * is_left
    total = weights.sum(-1, keepdim=True)
    out = weights / paddle.where(total == 0, paddle.ones_like(total), total)
    return out.reshape(shape_of(scores))  # It fails if an open mask turns out larger.


def _kept(keeps: Tensor, logits: Tensor) -> Tensor:
    hides = paddle.logical_not(keeps).expand(shape_of(logits))
    return paddle.where(hides, paddle.full_like(logits, -math.inf), logits)


def packed_positions(bounds: Tensor, num_tokens: Extent) -> Tensor:
    """Each token's distance from the last bound at or before it. Padding is at 0."""
    tokens = count(num_tokens, bounds)
    has_begun = bounds <= tokens.unsqueeze(1)  # paddle2onnx has no searchsorted.
    starts = paddle.gather(bounds, has_begun.astype("int32").sum(1) - 1)
    return paddle.where(tokens < bounds[-1], tokens - starts, paddle.zeros_like(tokens))
