"""Calls the registered ops, in eager mode and while a static program is built."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper
from paddle.framework import in_dynamic_or_pir_mode

from ._library import native
from ._signature import OPERAND_NAMES, Angles, Attributes

_run_custom_op = getattr(paddle._C_ops, "_run_custom_op", paddle.base.core.eager._run_custom_op)
_OPS = {1: "fused_rope_q", 2: "fused_rope_qk", 3: "fused_rope_qkv"}


def run_op(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> tuple[Tensor, ...]:
    op = _OPS[len(operands)]
    dim = attributes.layout.index("h")
    # The op itself refuses a wrong rank.
    heads = [shape[dim] if len(shape := x.shape) > dim else 0 for x in operands]
    if in_dynamic_or_pir_mode():
        return tuple(_run_custom_op(op, *operands, *angles, *attributes, heads))

    # The static graph of Paddle 2.6.
    helper = LayerHelper(op)
    inputs = dict(zip(OPERAND_NAMES, operands, strict=False))
    outputs = {
        f"{name}_out": helper.create_variable_for_type_inference(x.dtype)
        for name, x in inputs.items()
    }
    inputs |= {f"{name}@OPTIONAL": x for name, x in angles._asdict().items() if x is not None}
    attrs = attributes._asdict() | {"heads": heads}
    helper.append_op(type=op, inputs=inputs, outputs=outputs, attrs=attrs)
    return tuple(outputs.values())


def check_shapes(operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes) -> None:
    """Raises what the op would raise when it ran."""
    shapes = [None if x is None else list(x.shape) for x in (*operands, *angles)]
    native.check_rotation_shapes(shapes, attributes)
