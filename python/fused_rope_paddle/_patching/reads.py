"""All that a function can read in a call: arguments, globals, closures and their attributes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import math
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, get_default_dtype

from .._arguments import is_tensor
from .._compat.amp import amp_settings
from .._compat.layers import attribute_dicts
from .._compat.registry import native
from .._rope.settings import SETTABLE
from ..layer import RotaryEmbedding
from .bindings import Binding, globals_of
from .code import branches_on_arithmetic, codes_in, facts_of, is_model_code, is_model_module
from .report import Refusal

# From each function that stands in for another, to that one.
originals: weakref.WeakKeyDictionary[Any, FunctionType] = weakref.WeakKeyDictionary()

_ATOMS = {type(None), bool, int, float, str, type, FunctionType, ModuleType, type(paddle.float32)}
_ATOMS |= {type(len), MemberDescriptorType}
_INSIDE = {staticmethod: ["__func__"], classmethod: ["__func__"], property: ["fget"]}
_INSIDE_OF = _INSIDE | {
    MethodType: ["__func__", "__self__"],
    functools.partial: ["func", "args", "keywords"],
}
_outline_of = native.outline_of
_MUTABLE = list, dict, set, deque
_LONGEST_KEY = 1024
_LARGEST_KEPT = 4  # Sizes up to this can mean something: 1 broadcasts, and 3 counts position axes.


def stand_in(function: Any, original: FunctionType) -> None:
    originals[function] = original
    function.__signature__ = inspect.signature(original, follow_wrapped=False)  # For to_static.


class Call:
    """Two calls with equal keys differ at most in the values of their tensors."""

    __slots__ = ("args", "given", "holders", "key", "kwargs", "names", "tensors")

    def __init__(self, reads: Reads, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.names = args, kwargs, reads.names
        self.key: list[Any] = [amp_settings(), get_default_dtype()]  # Only tensors give bytes.
        self.tensors: list[Tensor] = []
        self.holders: dict[int, Any] = {}  # Each dict, list and set that the function could change.
        objects: list[object] = []
        self._add(args, objects)
        if kwargs:
            self._add((*kwargs, *kwargs.values()), objects)
        self.given = len(self.tensors)  # So many are arguments, or in containers that are.
        self._add(map(Binding.get, reads.slots), objects)
        for value in objects:  # It grows.
            self._open(value, objects)

    def _add(self, values: Any, objects: list[object]) -> None:
        key = self.key
        for x in values:
            if (kind := type(x)) is Tensor:
                key.append(_outline_of(x))
                self.tensors.append(x)
            elif kind in _ATOMS:
                key.append(x)
            elif is_tensor(x):
                is_eager = isinstance(x, Tensor)
                key.append(_outline_of(x) if is_eager else f"{x.shape} {x.dtype}".encode())
                self.tensors.append(x)
            elif len(key) > _LONGEST_KEY:
                raise Refusal("it can read too many values to watch them all")
            elif issubclass(kind, (Enum, str, int, float)):
                key += kind, x
            elif isinstance(x, (tuple, *_MUTABLE)):
                self.holders[id(x)] = x
                key += kind, f"of {len(x)}"
                self._add((*x, *x.values()) if isinstance(x, dict) else x, objects)
                objects += [x] if kind.__dictoffset__ and id(x) not in map(id, objects) else []
            elif not any(x is seen for seen in objects):
                objects.append(x)
                key.append(x if issubclass(kind, (type, ModuleType)) else kind)
            else:
                key.append(f"object {[*map(id, objects)].index(id(x))}")

    def _open(self, x: Any, objects: list[object]) -> None:
        kind = type(x)
        if issubclass(kind, (type, ModuleType, logging.Logger)):
            return
        if kind in _INSIDE_OF or hasattr(kind, "cache_info"):
            values = [getattr(x, name) for name in _INSIDE_OF.get(kind, ["__wrapped__"])]
        elif hasattr(x, "__dict__") or hasattr(kind, "__slots__"):
            stores = attribute_dicts(x) if hasattr(x, "__dict__") else []
            self.holders |= {id(store): store for store in stores}
            values = [
                y
                for store in stores
                for name in sorted(self.names & store.keys())
                for y in (name, store[name])
            ]
            values += [getattr(x, name, None) for name in getattr(kind, "__slots__", ())]
            if issubclass(kind, RotaryEmbedding):  # Its settings are not in its __dict__.
                values += [getattr(x, name) for name in SETTABLE]
            if stores and not is_model_code(kind):  # Its methods could read any.
                values += [y for y in stores[0].values() if type(y) in (*_ATOMS, dict, list)]
        elif kind is not object and " at 0x" in repr(x):
            raise Refusal(f"it reads a {kind.__name__}, whose state cannot be watched")
        else:
            self.holders[id(x)] = x
            number = x.item() if isinstance(x, np.generic) else repr(x)
            values = [x.tobytes().hex() if kind is np.ndarray else number]
        self._add(values, objects)

    def arguments_with(self, tensors: Sequence[object]) -> tuple[Any, dict[str, Any]]:
        """args and kwargs, with these in place of the given tensors."""
        remaining = iter(tensors)

        def rebuilt(x: Any) -> Any:
            if not isinstance(x, (tuple, list, dict)) or not any(
                map(is_tensor, paddle.utils.flatten(x))
            ):
                return next(remaining) if is_tensor(x) else x
            if isinstance(x, dict):
                return type(x)({name: rebuilt(item) for name, item in x.items()})
            return getattr(x, "_make", type(x))(map(rebuilt, x))

        return rebuilt(self.args), rebuilt(self.kwargs)

    def state(self) -> list[object]:
        """Equal while the function changes nothing that it can read."""
        return [self.key, [(id(x), getattr(x, "inplace_version", 0)) for x in self.tensors]]


class Reads:
    """Python does not record what an attribute belongs to, so each name is tried on each object."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.names = {"__getattr__", "__getattribute__", "__getitem__", "__call__"}
        self.slots: list[Binding] = []
        self.codes: set[CodeType] = set()
        self.numbers = {*range(_LARGEST_KEPT + 1)}
        self.has_thresholds = self.has_steps = self.reads_lengths = self._branches = False
        self._known: dict[object, object] = {}

    def learn(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Follows whatever is new in this call."""
        while True:
            call, size = Call(self, args, kwargs), (len(self.names), len(self._known))
            for x in [self.function, *call.key[1:], *map(sys.modules.get, self.names)]:
                self._follow(x)
            if size == (len(self.names), len(self._known)):
                return call

    def _follow(self, x: Any) -> None:
        kind = type(x)
        if kind is FunctionType:
            self._read(x := originals.get(x, x))
            self._watch(*(Binding(vars(x), name) for name in self.names & vars(x).keys()))
        elif kind is str and x.isidentifier():  # getattr may be given it.
            self.names.add(x)
        elif issubclass(kind, type):
            for base in filter(is_model_code, x.__mro__):
                self._watch(*(Binding(base, name) for name in self.names & vars(base).keys()))
        elif issubclass(kind, ModuleType):
            scope = globals_of(x)
            if is_model_module(scope.get("__name__")):
                self._watch(*(Binding(scope, name) for name in self.names & scope.keys()))

    def _read(self, function: FunctionType) -> None:
        if function in self._known or not is_model_module(function.__globals__.get("__name__")):
            return
        self._known[function] = facts = facts_of(function.__code__)
        self.codes |= {*codes_in(function.__code__)}
        self.names |= facts.names | {x for x in facts.constants if type(x) is str}
        self.has_steps |= facts.has_steps
        self.reads_lengths |= facts.reads_lengths
        self._branches |= branches_on_arithmetic(function.__code__)
        self.has_thresholds |= facts.has_thresholds or (self._branches and self.reads_lengths)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.numbers |= {abs(x) for x in (*facts.constants, *defaults) if type(x) is int}
        for name in facts.globals:
            value: Any = function.__globals__.get(name)
            if not issubclass(type(value), ModuleType) or is_model_module(value.__name__):
                self._watch(Binding(function.__globals__, name))
        self._watch(*map(Binding, function.__closure__ or ()))
        self._watch(*(Binding({0: x}, 0) for x in defaults if type(x) not in _ATOMS or callable(x)))

    def _watch(self, *slots: Binding) -> None:
        for slot in slots:
            if self._known.setdefault((id(slot.holder), slot.key), slot) is slot:
                self.slots = [*self.slots, slot]

    @contextlib.contextmanager
    def restored(self, call: Call) -> Iterator[None]:
        """Undoes what the function does inside to the values that it can read."""
        mutable = (x for x in call.holders.values() if isinstance(x, (*_MUTABLE, np.ndarray)))
        holders: list[tuple[Any, Any]] = [(x, x.copy()) for x in mutable]
        slots = [(slot, slot.get()) for slot in self.slots]
        try:
            yield
        finally:
            for slot, value in slots:
                if slot.get() is not value:
                    slot.swap(slot.get(), value)
            for holder, before in holders:
                _restore(holder, before)

    def stands_alone(self, owner: object) -> bool:
        """Whether it reads only code besides its arguments, and of `self` only its class's."""
        key = self.learn([owner] * isinstance(owner, type), {}).key[2:]
        of_self = {name for code in self.codes for name in facts_of(code).of_self}
        return all(
            x is None or type(x) is FunctionType or issubclass(type(x), (type, ModuleType))
            for x in [*key, *(getattr(owner, name, "") for name in of_self)]
        )

    def shapes_of(self, call: Call) -> list[tuple[int, ...]]:
        """Its tensors' shapes, as small as they can be without the function noticing.

        Each size keeps how it compares with the others, and with every integer that the function
        has. The last dimension of data and tables stays. A program's open sizes become equal.
        """
        entries = [(x.shape, x.dtype) for x in call.tensors]
        if self.has_thresholds:
            return [tuple(shape) for shape, *_ in entries]
        numbers = self.numbers | {abs(x) for x in call.key if type(x) is int}
        leading = [
            shape[: len(shape) - ("int" not in str(dtype).lower())] for shape, dtype in entries
        ]
        # An open size must pass every number. If there are none, it may well index a longer table.
        is_open = max(numbers) + 0.5 if max(numbers) == _LARGEST_KEPT else math.inf
        small, last = {}, 0
        for size in sorted(
            {n for shape in leading for n in shape}, key=lambda n: is_open if n < 0 else n
        ):
            below = max((n for n in numbers if n < size or size < 0), default=0)
            small[size] = last = size if size in numbers else max(last, below) + 1
        return [
            (*map(small.__getitem__, x), *shape[len(x) :])
            for x, (shape, *_) in zip(leading, entries, strict=True)
        ]

    def form_of(self, call: Call) -> tuple[object, ...]:
        """Calls of one form rotate alike, so each form is judged once."""
        shapes = zip(self.shapes_of(call), call.tensors, strict=True)
        return (
            *(x for x in call.key if type(x) is not bytes),
            *(i for i, x in enumerate(call.key) if type(x) is bytes),
            *((shape, str(x.dtype), layout_of(x)) for shape, x in shapes),
        )


def _restore(holder: Any, before: Any) -> None:
    """Other threads may be reading it, so it is written to only if it has changed."""
    if isinstance(holder, np.ndarray):
        if holder.tobytes() != before.tobytes():
            holder[...] = before
        return
    now, then = ((*x, *x.values()) if isinstance(x, dict) else x for x in (holder, before))
    if {*enumerate(map(id, now))} != {*enumerate(map(id, then))}:
        holder.clear()
        (holder.update if isinstance(holder, (dict, set)) else holder.extend)(before)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions from outermost to innermost."""
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], -shape[dim]))


def layout_of(x: Tensor) -> object:
    if not isinstance(x, Tensor) or x.is_dist():
        return type(x), tuple(n < 0 for n in x.shape)
    return x.place.is_gpu_place(), x.is_contiguous(), *order_of(x.shape, x.strides)
