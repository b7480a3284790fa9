"""Makes up arguments of a given form."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .forms import INTEGERS, Form, ListSpec, ObjectSpec, TensorSpec
from .sandbox import StatelessSelf

# The size of the values, and the first integer. Large values show up a function that clips. Ids
# that begin at row 0 could pass for no ids, and an offset to the last row could pass for an id.
TRIALS = [(1.0, -1), (1000.0, 0)]


def random_arguments(form: Form, table: TensorSpec, trial: int) -> list[Any]:
    """The same values for the same trial, in new tensors. Integers are valid indices into `table`.

    The tables are noise too. Real ones repeat each entry and have cos^2 + sin^2 = 1, which would
    make different conventions agree.
    """
    rng = np.random.default_rng(trial)
    scale, first_id = TRIALS[trial]
    rows = min((n for n in table.shape[:-1] if n > 1), default=1)

    def tensor(spec: TensorSpec) -> Tensor:
        if spec.dtype in INTEGERS:
            ids = np.asarray(rng.integers(0, rows, spec.shape), spec.dtype)
            ids.flat[:1] = first_id % rows
            return paddle.to_tensor(ids)
        leaf = noise(rng, spec.shape, scale).astype(spec.dtype)
        leaf.stop_gradient = False
        return leaf

    return [tensor(x) if isinstance(x, TensorSpec) else _value(x) for x in form.arguments]


def static_arguments(form: Form) -> list[Any]:
    """With inputs of the current program for tensors."""
    return [
        paddle.static.data(f"argument_{i}", list(x.shape), x.dtype)
        if isinstance(x, TensorSpec)
        else _value(x)
        for i, x in enumerate(form.arguments)
    ]


def noise(rng: np.random.Generator, shape: tuple[int, ...], scale: float = 1.0) -> Tensor:
    return paddle.to_tensor(np.asarray(scale * rng.standard_normal(shape), np.float32))


def _value(argument: object) -> object:
    if isinstance(argument, ListSpec):
        return argument.kind(argument.items)
    return StatelessSelf(argument.kind) if isinstance(argument, ObjectSpec) else argument
