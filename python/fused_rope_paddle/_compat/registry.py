"""Registers the ops with Paddle, and calls them by name.

Each eager call of any library's custom op copies Paddle's whole eager registry. So that gets only
the two recorders of custom_ops/python/recording.h and, when it is first needed there, an op that
runs on distributed tensors. Programs have a registry of their own, which gets every op.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.framework import in_dynamic_mode, in_dynamic_or_pir_mode

from .. import _native as native
from . import legacy_graph

__all__ = ["SCHEMAS", "call_by_name", "native"]

SCHEMAS = {schema.name: schema for schema in native.schemas()}
_run_custom_op = getattr(paddle._C_ops, "_run_custom_op", core.eager._run_custom_op)
_registering = threading.Lock()


def call_by_name(
    name: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, object]
) -> Sequence[Tensor]:
    """Both are in the op's own order. It returns the outputs for backward too."""
    if not in_dynamic_or_pir_mode():
        return legacy_graph.append(SCHEMAS[name], inputs, attributes)
    if in_dynamic_mode():
        with _registering:
            name = _eager_alias(name)
    outputs: list[Tensor] = _run_custom_op(name, *inputs, *attributes.values())
    return outputs


@functools.cache
def _eager_alias(name: str) -> str:
    """Paddle's loader passes over a name that programs know already."""
    native.offer_alias(SCHEMAS[name], alias := f"{name}_eager")
    core.load_op_meta_info_and_register_op(native.__file__)
    return alias


# In this order, because the loader takes all that has been offered so far.
native.offer_recorders()
core.load_op_meta_info_and_register_op(native.__file__)
native.register_for_programs()
legacy_graph.learn_new_ops()
