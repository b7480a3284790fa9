"""Registers the ops with Paddle, and calls them by name.

Each eager call of any library's custom op copies Paddle's whole eager registry. So that gets only
the two recorders of custom_ops/compat/eager/recording.h and, when it is first needed there, an op
that runs on distributed tensors. Programs have a registry of their own, which gets every op.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.framework import in_dynamic_mode, in_dynamic_or_pir_mode

from .._arguments import dtype_name
from . import autograd, distributed, legacy_graph
from .native import lack_of, native

__all__ = ["SCHEMAS", "call_by_name", "in_legacy_graph", "native", "schema_in_program"]

SCHEMAS = {schema.name: schema for schema in native.schemas()}
_run_custom_op: Callable[..., list[Tensor]] = getattr(
    paddle._C_ops, "_run_custom_op", core.eager._run_custom_op
)
_registering = threading.Lock()
_16_BIT = "_16bit"  # See custom_ops/compat/mixed_precision.h.


def in_legacy_graph() -> bool:
    return not in_dynamic_or_pir_mode()


def schema_in_program(op: str) -> native.Schema | None:
    """The schema behind an op's or a gradient op's name in a program, if it is ours."""
    return SCHEMAS.get(op.removeprefix("custom_op.").removesuffix("_grad").removesuffix(_16_BIT))


def call_by_name(
    name: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, object]
) -> Sequence[Tensor]:
    """Inputs and attributes are in the schema's order. Outputs for backward are returned too."""
    if in_legacy_graph():
        return legacy_graph.append(SCHEMAS[name], inputs, attributes)
    if in_dynamic_mode():
        with _registering:
            name = _eager_alias(name)
        return _run_custom_op(name, *inputs, *attributes.values())
    schema = SCHEMAS.get(name)
    if schema and schema.has_16_bit_name:
        dtype = dtype_name(cast(Tensor, inputs[0]).dtype)
        if dtype in ("float16", "bfloat16"):
            name, attributes = name + _16_BIT, {**attributes, "traced_dtype": dtype}
    outputs = _run_custom_op(name, *inputs, *attributes.values())
    # Paddle ignores no_grad here, and makes outputs want a gradient if any input does, even ids.
    variables = inputs[: len(schema.variables)] if schema else inputs
    if not distributed.wants_gradient(x for x in variables if x is not None):
        for x in outputs:
            x.stop_gradient = True
    return outputs


@functools.cache
def _eager_alias(name: str) -> str:
    """Registers the op for eager mode under a second name, since Paddle skips a known one."""
    native.offer_alias(SCHEMAS[name], alias := f"{name}_eager")
    core.load_op_meta_info_and_register_op(native.__file__)
    return alias


# The eager loader registers all that has been offered, so the other ops are offered after it.
native.offer_recorders(
    core.eager._run_custom_op,
    paddle._C_ops.transpose,
    autograd.transpose_without_amp,
    distributed.as_plain,
)
core.load_op_meta_info_and_register_op(native.__file__)
if not native.register_for_programs():
    raise lack_of("paddle::framework::RegisterOperatorWithMetaInfoMap")
legacy_graph.learn_new_ops()
