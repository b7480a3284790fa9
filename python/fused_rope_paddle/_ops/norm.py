"""The ops that normalise and rotate: rms_norm_rope.cc, split_qkv.cc and rotating_op.h."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from .._arguments import dtype_name, require_finite, require_number, require_tensor
from .._compat.distributed import global_positions
from .._compat.to_static import extent
from .dispatch import Attributes, Inputs, Op
from .rotation import seq_dim

FLOAT8 = "float8_e4m3fn"
HAS_FLOAT8 = hasattr(paddle, FLOAT8)


class NormOp(Op):
    """Its inputs are x, its weights, and then its angles."""

    def check_can_record(self) -> None:
        if self.attributes["out_dtype"]:
            raise ValueError(
                f"out_dtype must not be {FLOAT8} where a gradient is wanted: it is for inference. "
                "Use paddle.no_grad()."
            )


class SplitQkv(NormOp):
    def prepare(self, inputs: Inputs, is_distributed: bool) -> tuple[Inputs, Attributes]:
        if not is_distributed:
            return inputs, {}
        qkv: Tensor = inputs[0]
        if inputs[-1] is None:
            seq = extent(qkv, seq_dim(str(self.attributes["layout"]).replace("h", "")))
            inputs = (*inputs[:-1], global_positions(seq))
        # The op takes a narrower qkv for a shard only if the whole one's width has been checked.
        shardable = self.attributes["packing"] == "grouped" and qkv.shape[-1] >= 0
        return inputs, {"packing": "grouped_shards"} if shardable else {}


def given_weights(q_weight: Tensor | None, k_weight: Tensor | None) -> tuple[str, Inputs]:
    """Which of "q" and "k" have a weight (the attribute `normalised`), and those weights."""
    if k_weight is None:
        return ("", ()) if q_weight is None else ("q", (q_weight,))
    return ("k", (k_weight,)) if q_weight is None else ("qk", (q_weight, k_weight))


def with_qk_norm(
    name: str, has_k: bool, normalised: str, eps: float, weight_offset: float
) -> tuple[str, Attributes]:
    """The name of the op that normalises and then does `name`, and the norm's attributes."""
    attributes = weight_attributes(eps, weight_offset)
    if not normalised:
        return name, {}
    if "k" in normalised and not has_k:
        raise ValueError("k_weight must be None without k")
    return f"{name}_norm_{len(normalised)}", attributes | {"normalised": normalised}


def weight_attributes(eps: float, weight_offset: float) -> Attributes:
    return {
        "eps": _checked_eps(eps),
        "weight_offset": require_finite("weight_offset", weight_offset),
    }


def norm_attributes(eps: float, scale: float, out_dtype: str) -> Attributes:
    return {
        "eps": _checked_eps(eps),
        "scale": require_finite("scale", scale),
        "out_dtype": out_dtype,
    }


def _checked_eps(eps: float) -> float:
    if not 0 <= require_number("eps", eps) < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    return float(eps)


def out_dtype_attribute(name: str, x: Tensor, out_dtype: object) -> str:
    if out_dtype is None:
        return ""
    require_tensor(name, x)
    given, own = (dtype_name(dtype) for dtype in (out_dtype, x.dtype))
    if given == own:
        return ""
    if given != FLOAT8:
        raise ValueError(f"out_dtype must be None, {own} or {FLOAT8}, got {out_dtype!r}")
    if not HAS_FLOAT8:
        raise ValueError(
            f"out_dtype must be None or {own} in Paddle {paddle.version.full_version}, "
            f"which has no {FLOAT8}"
        )
    return FLOAT8
