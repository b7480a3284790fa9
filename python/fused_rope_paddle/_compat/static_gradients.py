"""Keeps static programs from taking a second derivative of our ops for zero.

Paddle 3 marks the results of every custom gradient op as constants, and the older graph prunes the
op that would raise. Neither asks the op, so this wraps the two functions through which they
differentiate. Other ops pass through untouched.
"""

from __future__ import annotations

import functools
from typing import Any

from paddle.base import core

from .registry import call_by_name, native, schema_in_program

Values = list[list[Any]]  # A list for each input or output of an op.


def _second_derivative(schema: native.Schema, op: Any, inputs: Values, gradients: Values) -> Values:
    """Differentiates the gradient op `op`. It must not raise: to_static asks even if unused."""
    incoming = [x for (x,) in gradients]
    if not schema.is_linear:
        (any_gradient, *_) = (x for x in incoming if x is not None and x.initialized())
        differentiable = inputs[: len(schema.variables)] + inputs[-len(schema.outputs) :]
        return [
            [call_by_name("fused_rope_no_second_derivative", (x, any_gradient), {})[0]]
            if x.initialized() and not x.stop_gradient
            else [None]
            for (x,) in differentiable
        ]
    # The gradient of a linear op's gradient is the op itself.
    constants = [x if x.initialized() else None for (x,) in inputs[len(schema.outputs) :]]
    attributes = {name: op.attrs()[name] for name in schema.attributes}
    outputs = call_by_name(schema.name, (*incoming, *constants), attributes)
    return [[x] for x in outputs]


def install() -> None:
    call_vjp, get_grad_op_desc = core.call_vjp, core.get_grad_op_desc

    @functools.wraps(call_vjp)
    def differentiate(
        op: Any, inputs: Values, outputs: Values, incoming: Values, *rest: Any
    ) -> Any:
        schema = schema_in_program(op.name())
        if schema and op.name().endswith("_grad"):
            return _second_derivative(schema, op, inputs, incoming)
        gradients = call_vjp(op, inputs, outputs, incoming, *rest)
        for values in gradients if schema else []:
            for value in values:
                if value is not None:
                    value.stop_gradient = False
        return gradients

    @functools.wraps(get_grad_op_desc)
    def differentiate_in_legacy_graph(op: Any, *rest: Any) -> Any:
        schema = schema_in_program(op.type())
        if schema and not schema.is_linear and op.type().endswith("_grad"):
            raise NotImplementedError(f"{schema.name} has no second derivative")
        if op.type().endswith("_grad_grad") and schema_in_program(op.type().removesuffix("_grad")):
            raise NotImplementedError(
                "the rotation has no third derivative in a program of Paddle 2.6. Use eager mode."
            )
        return get_grad_op_desc(op, *rest)

    core.call_vjp, core.get_grad_op_desc = differentiate, differentiate_in_legacy_graph
