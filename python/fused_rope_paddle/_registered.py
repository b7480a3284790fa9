"""Calls the registered ops, in eager mode and while a static program is built."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper
from paddle.framework import in_dynamic_or_pir_mode

from ._library import native
from ._signature import OPERAND_NAMES, Angles, Attributes

_run_custom_op = getattr(paddle._C_ops, "_run_custom_op", paddle.base.core.eager._run_custom_op)
_ANGLE_INPUTS = [f"{name}@OPTIONAL" for name in Angles._fields]


def call(
    op: str, inputs: dict[str, Tensor | None], attributes: dict[str, Any], outputs: dict[str, Any]
) -> tuple[Tensor, ...]:
    """Each mapping is in the op's own order. `outputs` holds dtypes."""
    if in_dynamic_or_pir_mode():
        return tuple(_run_custom_op(op, *inputs.values(), *attributes.values()))
    helper = LayerHelper(op)  # The static graph of Paddle 2.6.
    made = {name: helper.create_variable_for_type_inference(x) for name, x in outputs.items()}
    given = {name: x for name, x in inputs.items() if x is not None}
    helper.append_op(type=op, inputs=given, outputs=made, attrs=attributes)
    return tuple(made.values())


def run_op(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes, in_place: bool = False
) -> tuple[Tensor, ...]:
    named = dict(zip(OPERAND_NAMES, operands, strict=False))
    dim = attributes.layout.index("h")
    # The op itself refuses a wrong rank.
    heads = [shape[dim] if len(shape := x.shape) > dim else 0 for x in operands]
    return call(
        f"fused_rope_{''.join(named)}{'_inplace' if in_place else ''}",
        named | dict(zip(_ANGLE_INPUTS, angles, strict=True)),
        attributes._asdict() | {"heads": heads},
        {f"{name}_out": x.dtype for name, x in named.items()},
    )


def check_shapes(operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes) -> None:
    """Raises what the op would raise when it ran."""
    native.check_rotation_shapes(shapes_of(operands + angles), attributes)


def shapes_of(tensors: tuple[Tensor | None, ...]) -> list[list[int] | None]:
    return [None if x is None else list(x.shape) for x in tensors]
