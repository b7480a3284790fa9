"""Keeps static programs from taking a second derivative of our ops for zero.

Paddle 3 marks the results of every custom gradient op as constants, and the older graph prunes the
op that would raise. Neither asks the op, so this wraps the two functions through which they
differentiate. Other ops pass through untouched.
"""

from __future__ import annotations

import functools
from typing import Any

from paddle.base import core

_ROTATIONS = ("fused_rope_q",)
_OTHERS = (
    "fused_rope_split_qkv",
    "fused_rms_norm_rope_",
    "fused_masked_softmax_dropout",
    "fused_biased_softmax_dropout",
)


def _refuse_gradient_of(op: str, families: tuple[str, ...]) -> None:
    if op.startswith(families) and op.endswith("_grad"):
        name = op.removesuffix("_grad")
        raise NotImplementedError(f"{name} has no second derivative in a static program")


def install() -> None:
    call_vjp, get_grad_op_desc = core.call_vjp, core.get_grad_op_desc

    @functools.wraps(call_vjp)
    def checked_call_vjp(op: Any, *arguments: Any) -> Any:
        name = op.name().removeprefix("custom_op.")
        _refuse_gradient_of(name, _ROTATIONS + _OTHERS)  # Paddle 3.3 cannot find the rotation's.
        gradients = call_vjp(op, *arguments)
        for values in gradients if name.startswith(_ROTATIONS + _OTHERS) else []:
            for value in values:
                if value is not None:
                    value.stop_gradient = False
        return gradients

    @functools.wraps(get_grad_op_desc)
    def checked_get_grad_op_desc(op: Any, *arguments: Any) -> Any:
        _refuse_gradient_of(op.type(), _OTHERS)
        return get_grad_op_desc(op, *arguments)

    core.call_vjp, core.get_grad_op_desc = checked_call_vjp, checked_get_grad_op_desc
