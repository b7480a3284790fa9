"""Keeps static programs from taking a second derivative of our ops for zero.

Paddle 3 marks the results of every custom gradient op as constants, and the older graph prunes the
op that would raise. Neither asks the op, so this wraps the two functions through which they
differentiate. Other ops pass through untouched.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from paddle.base import core

from ._registered import call
from ._signature import Attributes

Values = list[list[Any]]  # A list for each input or output of an op.

_LINEAR = re.compile(r"fused_rope_(q|qk|qkv)(_grad)?")
_NOT_LINEAR = re.compile(
    r"fused_(rope_split_qkv_\d|rms_norm_rope_\d|(masked|biased)_softmax_dropout)(_grad)?"
)


def _second_derivative(name: str, op: Any, inputs: Values, gradients: Values) -> Values:
    """Of the gradient op `op`. to_static asks for it even where nothing will ever run it."""
    incoming = [x for (x,) in gradients]
    if not _LINEAR.fullmatch(name):
        (any_gradient, *_) = (x for x in incoming if x is not None and x.initialized())
        return [
            [call("fused_rope_no_second_derivative", (x, any_gradient), ())[0]]
            if x.initialized() and not x.stop_gradient
            else [None]
            for (x,) in inputs
        ]
    # The gradient of the rotation's gradient is the rotation.
    angles = [x if x.initialized() else None for (x,) in inputs[len(incoming) :]]
    attributes = tuple(op.attrs()[key] for key in (*Attributes._fields, "heads"))
    rotated = call(name.removesuffix("_grad"), (*incoming, *angles), attributes)
    return [[x] for x in (*rotated, *[None] * len(angles))]


def install() -> None:
    call_vjp, get_grad_op_desc = core.call_vjp, core.get_grad_op_desc

    @functools.wraps(call_vjp)
    def differentiate(
        op: Any, inputs: Values, outputs: Values, incoming: Values, *rest: Any
    ) -> Any:
        name = op.name().removeprefix("custom_op.")
        is_ours = _LINEAR.fullmatch(name) or _NOT_LINEAR.fullmatch(name)
        if is_ours and name.endswith("_grad"):
            return _second_derivative(name, op, inputs, incoming)
        gradients = call_vjp(op, inputs, outputs, incoming, *rest)
        for values in gradients if is_ours else []:
            for value in values:
                if value is not None:
                    value.stop_gradient = False
        return gradients

    @functools.wraps(get_grad_op_desc)
    def differentiate_in_legacy_graph(op: Any, *rest: Any) -> Any:
        if _NOT_LINEAR.fullmatch(op.type()) and op.type().endswith("_grad"):
            raise NotImplementedError(f"{op.type().removesuffix('_grad')} has no second derivative")
        return get_grad_op_desc(op, *rest)

    core.call_vjp, core.get_grad_op_desc = differentiate, differentiate_in_legacy_graph
