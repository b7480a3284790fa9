"""The form of a call: all that a function can know of its arguments without reading a tensor.

Calls of one form are taken to follow one convention, so each form is checked once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from .._arguments import dtype_name, is_tensor

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int32", "int64")
_PLAIN = (type(None), int, float, str, np.integer)
_LARGEST_KEPT = 3  # Sizes up to this can mean something: 1 broadcasts, and 3 counts position axes.


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class ListSpec(NamedTuple):
    """A list or a tuple of plain values."""

    kind: type
    items: tuple[object, ...]


class ObjectSpec(NamedTuple):
    """Anything else. Only its class is known, so no value can be made up for it."""

    kind: type


class Form(NamedTuple):
    arguments: tuple[object, ...]  # As `describe` gives them, the positional ones first.
    keywords: tuple[str, ...]  # The names of the rest.

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """One value for each argument, as args and kwargs."""
        positional = len(self.arguments) - len(self.keywords)
        return values[:positional], dict(zip(self.keywords, values[positional:], strict=True))

    def in_float32(self) -> Form:
        arguments = (x._replace(dtype="float32") if is_float(x) else x for x in self.arguments)
        return self._replace(arguments=tuple(arguments))


def describe(value: Any) -> object:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, (list, tuple)) and all(isinstance(item, _PLAIN) for item in value):
        return ListSpec(list if isinstance(value, list) else tuple, tuple(value))
    if is_tensor(value):
        return TensorSpec(tuple(value.shape), dtype_name(value.dtype))
    return ObjectSpec(value if isinstance(value, type) else type(value))


def small_form(values: Sequence[object], keywords: Sequence[str]) -> Form:
    """The call's form with batch, sequence and heads made small.

    Sizes that were equal stay equal, and the others keep their order, so the tensors broadcast and
    slice as before. The last dimension of data and tables stays as it is. The sizes that a static
    program does not know, which it gives as -1, become one size.
    """
    described = [describe(value) for value in values]
    sizes = {n for x in described if isinstance(x, TensorSpec) for n in _token_dimensions(x)}
    large = sorted(n for n in sizes if not 0 <= n <= _LARGEST_KEPT)
    small = {n: _LARGEST_KEPT + 1 + rank for rank, n in enumerate(large)}

    def shrink(spec: TensorSpec) -> TensorSpec:
        leading = tuple(small.get(n, n) for n in _token_dimensions(spec))
        return spec._replace(shape=leading + spec.shape[len(leading) :])

    arguments = (shrink(x) if isinstance(x, TensorSpec) else x for x in described)
    return Form(tuple(arguments), tuple(keywords))


def _token_dimensions(spec: TensorSpec) -> tuple[int, ...]:
    return spec.shape[:-1] if spec.dtype in FLOATS else spec.shape


def is_float(argument: object) -> TypeGuard[TensorSpec]:
    return isinstance(argument, TensorSpec) and argument.dtype in FLOATS
