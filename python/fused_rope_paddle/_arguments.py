"""Checks of Python types. Shapes, dtypes and devices are checked once, in C++."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from collections.abc import Iterator

import numpy as np
import paddle

_TENSORS = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, _TENSORS):
        raise TypeError(f"{name} must be a paddle.Tensor, got {type(value).__name__}")


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def require_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


@contextlib.contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Makes the op's errors name its inputs as the caller knows them."""
    try:
        yield
    except (TypeError, ValueError) as error:
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
        error.args = (message,)
        raise
