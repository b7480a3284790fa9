"""Checks of Python types. Shapes, dtypes and devices are checked once, in C++."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import TypeGuard

import numpy as np
import paddle

MAX_HEAD_DIM = 2**22

_LONG_DTYPE_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "fp8_e4m3fn": "float8_e4m3fn",
}
_TENSORS = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)


def is_tensor(value: object) -> TypeGuard[paddle.Tensor]:
    return isinstance(value, _TENSORS)


def dtype_name(dtype: object) -> str:
    """Paddle spells dtypes differently in each mode and version."""
    name = str(dtype).rpartition(".")[2].lower()
    return _LONG_DTYPE_NAMES.get(name, name)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, _TENSORS):
        raise TypeError(f"{name} must be a paddle.Tensor, got {type(value).__name__}")


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def require_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def require_positive(name: str, value: object) -> float:
    number = require_number(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return number


def require_finite(name: str, value: object) -> float:
    number = require_number(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def require_probability(name: str, value: object) -> float:
    number = require_number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return number


def require_integer(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return int(value)


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value
