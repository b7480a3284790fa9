"""RMSNorm, RoPE and the conversion to float8 in one pass."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._arguments import require_choice, require_tensor
from ._norm_ops import RMS_NORM_ROPE, common_attributes, run_norm_op
from ._signature import PAIRINGS
from ._to_static import unified


@unified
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
    """scale * rotate(x / sqrt(mean(x ** 2) + eps) * weight), along the last dimension.

    Args:
        x: float16, bfloat16 or float32, with up to 5 dimensions and an even width up to 32,768.
        cos: It broadcasts against x and has its width, in x's dtype or float32.
        sin: Like cos. Neither gets a gradient.
        weight: [width], in x's dtype or float32.
        eps: It may be 0.
        pairing: "adjacent" or "half".
        out_dtype: x's dtype, or for inference float8_e4m3fn, which saturates at 448.
        scale: Multiplies the result before it is rounded.
    """
    require_tensor("x", x)
    require_tensor("cos", cos)
    require_tensor("sin", sin)
    if weight is not None:
        require_tensor("weight", weight)
    attributes = (
        *common_attributes(x, eps, scale, out_dtype),
        require_choice("pairing", pairing, PAIRINGS),
    )
    variables = (x,) if weight is None else (x, weight)
    return run_norm_op(RMS_NORM_ROPE, variables, (cos, sin), attributes)[0]
