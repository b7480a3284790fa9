"""Reads what a rotation returns: a tensor, or a tuple of tensors and None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._arguments import dtype_name, is_tensor
from .refusals import Mismatch, Refusal, summary_of
from .samples import TRIALS, noise


def are_close(actual: Any, expected: Any, tolerance: float) -> bool:
    """In structure, shapes and dtypes, and in values to a share of the largest."""
    if isinstance(actual, tuple):
        if type(expected) is not tuple or len(actual) != len(expected):
            return False
        return all(are_close(a, b, tolerance) for a, b in zip(actual, expected, strict=True))
    if not (is_tensor(actual) and is_tensor(expected)):
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    ours, theirs = (x.astype("float64").numpy() for x in (actual, expected))
    return bool(np.all(np.abs(ours - theirs) <= tolerance * np.abs(ours).max(initial=0)))


def gradients_of(result: Any, values: Sequence[Any]) -> tuple[Tensor | None, ...]:
    rng = np.random.default_rng(len(TRIALS))  # Not the seed of the data, or terms would cancel.
    outputs = list(tensors_in(result))
    inputs = [x for x in tensors_in(values) if not x.stop_gradient]
    if any(x.stop_gradient for x in outputs):
        return ()
    incoming = [noise(rng, tuple(x.shape)) for x in outputs]
    try:
        # Not paddle.grad, which after an error fails in the user's next call too.
        paddle.autograd.backward(outputs, incoming)
    except Exception as error:
        raise Refusal(f"its backward pass raises {summary_of(error)}") from error
    return tuple(x.grad for x in inputs)


def dtype_of(result: Any) -> str:
    dtypes = sorted({dtype_name(x.dtype) for x in tensors_in(result)})
    if len(dtypes) != 1:
        raise Mismatch(f"it returns {' and '.join(dtypes)}, and the op has one dtype for both")
    return dtypes[0]


def tensors_in(values: Any) -> tuple[Tensor, ...]:
    return tuple(filter(is_tensor, values if isinstance(values, (list, tuple)) else [values]))
