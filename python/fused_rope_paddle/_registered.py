"""Calls the registered ops, in eager mode and while a static program is built."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.base.framework import OpProtoHolder
from paddle.base.layer_helper import LayerHelper
from paddle.framework import in_dynamic_or_pir_mode

from ._library import native
from ._signature import Angles, Attributes

_run_custom_op = getattr(paddle._C_ops, "_run_custom_op", paddle.base.core.eager._run_custom_op)
_ROTATIONS = {1: "fused_rope_q", 2: "fused_rope_qk", 3: "fused_rope_qkv"}


def call(
    op: str, inputs: tuple[Tensor | None, ...], attributes: tuple[object, ...]
) -> Sequence[Tensor]:
    """Both are in the op's own order."""
    if not in_dynamic_or_pir_mode():
        return _append_to_legacy_program(op, inputs, attributes)
    outputs: list[Tensor] = _run_custom_op(op, *inputs, *attributes)
    return outputs


def _append_to_legacy_program(
    op: str, inputs: tuple[Tensor | None, ...], attributes: tuple[object, ...]
) -> Sequence[Tensor]:
    """The static graph of Paddle 2.6, which wants names. It infers the outputs' dtypes itself."""
    declared, helper = OpProtoHolder.instance().get_op_proto(op), LayerHelper(op)
    given = {x.name: y for x, y in zip(declared.inputs, inputs, strict=True) if y is not None}
    required = [name for name in given if not name.endswith("@OPTIONAL")]
    if not all(given[name].stop_gradient for name in required):
        given |= {name: _wanting_gradient(given[name]) for name in required}
    made = {x.name: helper.create_variable_for_type_inference("float32") for x in declared.outputs}
    named = {x.name: y for x, y in zip(declared.attrs, attributes, strict=False)}  # Then Paddle's.
    helper.append_op(type=op, inputs=given, outputs=made, attrs=named)
    return list(made.values())


def _wanting_gradient(x: Tensor) -> Tensor:
    """That graph fails on a gradient op with a result that nothing wants, so a copy wants it."""
    if x.stop_gradient:
        x = paddle.assign(x)
        x.stop_gradient = False
    return x


def describe_rotation(
    operands: tuple[Tensor, ...], attributes: Attributes
) -> tuple[str, tuple[object, ...]]:
    """The op's name, and all of its attributes."""
    dim, heads = attributes.layout.index("h"), []
    for x in operands:  # The op itself refuses a wrong rank.
        heads.append(shape[dim] if len(shape := x.shape) > dim else 0)
    return _ROTATIONS[len(operands)], (*attributes, heads)


def check_rotation_shapes(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> None:
    """Raises what the op would raise when it ran."""
    native.check_rotation_shapes(shapes_of(operands + angles), attributes)


def shapes_of(tensors: tuple[Tensor | None, ...]) -> list[list[int] | None]:
    return [None if x is None else list(x.shape) for x in tensors]
