"""The static graph of Paddle 2.6."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import paddle
from paddle import Tensor
from paddle.base.framework import OpProtoHolder, get_all_op_protos
from paddle.base.layer_helper import LayerHelper

from .._native import Schema


def learn_new_ops() -> None:
    """Adds our ops to the copy of all ops' signatures that Paddle keeps in Python."""
    known = OpProtoHolder.instance().op_proto_map
    for proto in get_all_op_protos():
        known.setdefault(proto.type, proto)


def append(
    schema: Schema, inputs: Sequence[Tensor | None], attributes: Mapping[str, object]
) -> Sequence[Tensor]:
    """Adds an op to the program. Paddle replaces the outputs' float32 by their true dtypes."""
    helper = LayerHelper(schema.name)
    named = zip(schema.variables + schema.constants, inputs, strict=True)
    given = {name: x for name, x in named if x is not None}
    required = [name for name in given if not name.endswith("@OPTIONAL")]
    if not all(given[name].stop_gradient for name in required):
        given |= {name: _wanting_gradient(given[name]) for name in required}
    made = {
        name: helper.create_variable_for_type_inference("float32")
        for name in schema.outputs + schema.for_backward
    }
    helper.append_op(type=schema.name, inputs=given, outputs=made, attrs=dict(attributes))
    return list(made.values())


def _wanting_gradient(x: Tensor) -> Tensor:
    """x, or a copy that wants a gradient: 2.6 fails if a gradient op has an unwanted result."""
    if x.stop_gradient:
        x = paddle.assign(x)
        x.stop_gradient = False
    return x
