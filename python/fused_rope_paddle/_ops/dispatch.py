"""The one way from Python to a kernel."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from paddle import Tensor, in_dynamic_mode, is_grad_enabled

from .._arguments import dtype_name, require_tensor
from .._compat import distributed, static_refusals
from .._compat.amp import without_amp
from .._compat.autograd import require_data
from .._compat.registry import SCHEMAS, call_by_name, in_legacy_graph, native
from .._unfused import ops as unfused_ops
from .._unfused.switch import is_unfused

Inputs = tuple[Tensor | None, ...]
Attributes = dict[str, object]
_T = TypeVar("_T")
_VARIABLE_WANTS_GRADIENT = native.VARIABLE_WANTS_GRADIENT
_CONSTANT_WANTS_GRADIENT = native.CONSTANT_WANTS_GRADIENT
_NOT_PLAIN = native.NOT_PLAIN
_get_is_unfused = is_unfused.get
_LIBRARIES = ("fused_rope_paddle.", "paddle.")  # A warning points past these, at the caller.


class Op:
    """One of the ops in custom_ops/ops/, with its attributes parsed. Make it once, and call it.

    Args:
        name: Its schema's.
        input_names: For errors, what the caller calls those inputs that it has other names for.
        attributes: Those that differ from their defaults.
    """

    def __init__(
        self, name: str, input_names: Mapping[str, str] | None = None, /, **attributes: object
    ) -> None:
        self.schema = SCHEMAS[name]
        self.attributes = attributes
        self._parsed = native.Op(name, attributes, dict(input_names or {}))

    def __call__(self, *inputs: Tensor | None, **changes: object) -> Sequence[Tensor]:
        """Optional inputs at the end may be left out. `changes` are attributes for this call."""
        op = self._parsed
        if _get_is_unfused():
            return self._call_formula(op.replace(changes), inputs)
        found = op.survey(inputs)
        if found == _NOT_PLAIN or not in_dynamic_mode():
            return self._call_by_name(op.replace(changes), inputs)
        if not (found and is_grad_enabled()):
            return op.run(inputs, changes)
        if found & _CONSTANT_WANTS_GRADIENT:
            self._warn_of_lost_gradients(inputs)
        if found & _VARIABLE_WANTS_GRADIENT:
            self.check_can_record()
            return op.record(inputs, changes)
        return op.run(inputs, changes)

    def with_output_orders(self, orders: Sequence[Sequence[int]]) -> Op:
        """A copy whose eager outputs lie in the order of these strides, or with none contiguous."""
        other = copy.copy(self)
        other._parsed = self._parsed.with_output_orders(orders)
        return other

    def check_can_record(self) -> None:
        """Raises if no gradient can be had with these attributes."""

    def prepare(self, inputs: Inputs, is_distributed: bool) -> tuple[Inputs, Attributes]:
        """For a program or distributed tensors: the inputs, and changes to the attributes.

        A kernel sees its shard but not where that lies, so an op may have to add ids here.
        """
        return inputs, {}

    def _checked(self, op: native.Op, inputs: Inputs) -> Inputs:
        """All of the schema's inputs, for a call that does not go straight to the kernel."""
        declared = self.schema.variables + self.schema.constants
        inputs += (None,) * (len(declared) - len(inputs))
        for x, own, name in zip(inputs, declared, op.input_names, strict=True):
            if x is not None or not own.endswith("@OPTIONAL"):
                require_tensor(name, x)
        op.check([None if x is None else (list(x.shape), dtype_name(x.dtype)) for x in inputs])
        if is_grad_enabled() or in_legacy_graph():  # Paddle 2.6's graph has no switch.
            self._warn_of_lost_gradients(inputs)
        return inputs

    def _call_formula(self, op: native.Op, inputs: Inputs) -> Sequence[Tensor]:
        """Inside `unfused()`."""
        for x, name in zip(inputs, op.input_names, strict=False):
            if distributed.is_distributed(x):
                raise NotImplementedError(f"{name} must not be distributed inside unfused()")
            if isinstance(x, Tensor):
                require_data(name, x)
        inputs = self._checked(op, inputs)
        if in_dynamic_mode() and distributed.wants_gradient(inputs[: len(self.schema.variables)]):
            self.check_can_record()
        return unfused_ops.run(self.schema, inputs, op.stored_attributes())

    def _call_by_name(self, op: native.Op, inputs: Inputs) -> Sequence[Tensor]:
        """In a program or on distributed tensors, Paddle must know the op to apply its rules."""
        schema, eager = self.schema, in_dynamic_mode()
        # Now, because Paddle reshards before the kernel checks, and a program may run much later.
        inputs = self._checked(op, inputs)
        is_distributed = any(map(distributed.is_distributed, inputs))
        if is_distributed:
            distributed.require_sharding_rules()
        if not eager:
            static_refusals.refuse_shards_under_jit(is_distributed)
        with without_amp():
            inputs, changes = self.prepare(inputs, is_distributed)
        attributes = op.replace(changes).stored_attributes()

        def call(*inputs: Tensor | None) -> Sequence[Tensor]:
            return call_by_name(schema.name, inputs, attributes)[: len(schema.outputs)]

        if not is_distributed:
            return call(*inputs)
        if not eager:
            return call(*distributed.with_placeholders(inputs))
        count = len(schema.variables)
        if distributed.wants_gradient(inputs[:count]):
            self.check_can_record()
        inputs = (*op.on_first_device(inputs),)
        return distributed.call_eagerly(call, inputs[:count], inputs[count:])

    def _warn_of_lost_gradients(self, inputs: Inputs) -> None:
        constants = [*zip(self._parsed.input_names, inputs, strict=False)][
            len(self.schema.variables) :
        ]
        wanting = [
            name
            for name, x in constants
            if x is not None and not x.stop_gradient and "float" in dtype_name(x.dtype)
        ]
        if wanting:
            _warn_once(self.schema.name, " and ".join(wanting))


@functools.cache
def _warn_once(op: str, names: str) -> None:
    own_frames = itertools.takewhile(
        lambda frame: frame[0].f_globals.get("__name__", "").startswith(_LIBRARIES),
        traceback.walk_stack(inspect.currentframe()),
    )
    warnings.warn(
        f"{names} will get no gradient from this function, although stop_gradient is False. "
        "Pass a detached tensor, or use apply_rotary_pos_emb, whose tables do get one.",
        stacklevel=1 + len([*own_frames]),
    )


def made_once(make: Callable[..., _T]) -> Callable[..., _T]:
    """For a function that checks a call's options and makes its Op: remembers the last few."""
    cached = functools.lru_cache(maxsize=64, typed=True)(make)

    def get(*options: object) -> _T:
        try:
            return cached(*options)
        except TypeError:  # An option may be unhashable, and `make` says which one is wrong.
            pass
        return make(*options)

    return get
