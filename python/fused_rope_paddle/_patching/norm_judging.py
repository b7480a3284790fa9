"""Decides whether a layer is an RMSNorm that the kernel can apply, by trying it on noise."""

from __future__ import annotations

import itertools
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.incubate.nn import functional as incubate

from .._arguments import dtype_name, is_tensor
from .._compat.amp import without_amp
from .._compat.constants import from_numpy
from .._compat.layers import attribute_dicts, copy_with
from . import trials
from .code import facts_of
from .reads import Reads
from .report import Refusal

NOT_RMS = "its norm is not an RMSNorm of each head with one weight"


def eps_and_offset(forward: FunctionType, layer: nn.Layer, x: Tensor) -> tuple[float, float]:
    """Or a Refusal. The weight is noise too, since the real one may be all 0 or all 1."""
    parameters, width, dtype = attribute_dicts(layer)[1], x.shape[-1], dtype_name(x.dtype)
    weights = [y is not None and (y.shape, dtype_name(y.dtype)) for y in parameters.values()]
    weight_dtype = next((y for y in (dtype, "float32") if weights == [([width], y)]), None)
    if weight_dtype is None or dtype not in ("float16", "bfloat16", "float32"):
        raise Refusal(f"{NOT_RMS}, in a dtype that the kernel takes")
    rng = np.random.default_rng(0)
    weight = rng.uniform(1.5, 4, width) * np.resize([1, -1], width)
    data = rng.standard_normal((*(3, 5, 2)[4 - x.ndim :], width))
    reads = Reads(_with_a_formula_for_paddles_kernel(forward))
    sees_tensors: set[CodeType] = set()  # Other code, such as a config's, cannot read a size.

    def note(frame: FrameType) -> None:
        if any(map(is_tensor, frame.f_locals.values())):
            sees_tensors.add(frame.f_code)

    def run(dtype: str, weight_dtype: str) -> Tensor:
        x, w = _on_the_cpu(data, dtype), _on_the_cpu(weight, weight_dtype)
        call = reads.learn((copy_with(layer, dict.fromkeys(parameters, w)), x), {})
        if len(call.tensors) != 2:
            raise Refusal(NOT_RMS)
        with trials.trial(), paddle.no_grad(), reads.restored(call):
            y = trials.run(call, [x], note)
            if call.again().state() != call.state() or type(y) is not Tensor or y.shape != x.shape:
                raise Refusal(NOT_RMS)
        return y

    try:
        returned = dtype_name(run(dtype, weight_dtype).dtype)
    except Refusal as refusal:
        if not trials.lacks_a_kernel(refusal) or dtype != weight_dtype:
            raise
        returned = dtype_name(run("float64", "float64").dtype).replace("float64", dtype)
    if any(y.has_thresholds or y.reads_lengths for y in map(facts_of, sees_tensors)):
        raise Refusal("its norm may depend on sizes or values")
    if returned != dtype:
        raise Refusal(f"its norm turns {dtype} into {returned}")
    # Tiny rows expose eps, and large ones a norm that clips.
    data *= np.resize([1e-4, 1e-2, 1, 1e6, 3], data.shape[:-1])[..., None]
    with without_amp():
        result = run("float32", "float32").numpy()
    # eps must be one of the numbers that the layer's code can read.
    constants = (y for code in reads.codes for y in facts_of(code).constants)
    numbers = [y for y in (*reads.learn((layer,), {}).key, *constants, 0.0) if type(y) is float]
    for eps, offset in itertools.product((y for y in numbers if y >= 0), (0.0, 1.0)):
        expected = data / np.sqrt((data * data).mean(-1, keepdims=True) + eps) * (weight + offset)
        if np.allclose(result, expected, rtol=1e-5, atol=0):
            return eps, offset
    raise Refusal(NOT_RMS)


def _on_the_cpu(array: Any, dtype: str) -> Tensor:
    with without_amp():
        return trials.cast(from_numpy(array.astype(np.float32), paddle.CPUPlace()), dtype)


def _rms_norm_ext(x: Tensor, scale: Tensor, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
    wide = x.astype("float32")
    inverse = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + epsilon)
    return (wide * inverse * scale.astype("float32")).astype(scale.dtype), inverse


def _with_a_formula_for_paddles_kernel(forward: FunctionType) -> FunctionType:
    """A copy that calls a formula in place of fused_rms_norm_ext, which the CPU lacks."""
    kernel = getattr(incubate, "fused_rms_norm_ext", forward)
    scope = {name: _rms_norm_ext if x is kernel else x for name, x in forward.__globals__.items()}
    return FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
