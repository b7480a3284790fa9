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
from .._compat.writes import versions_of
from .._rope.settings import SETTABLE
from ..layer import RotaryEmbedding
from .bindings import Binding, globals_of
from .code import codes_in, facts_of, is_model_code, is_model_module
from .report import Refusal
from .source import branches_on_arithmetic

# The original of each function that a patch has put in its place.
originals: weakref.WeakKeyDictionary[Any, FunctionType] = weakref.WeakKeyDictionary()

_ATOMS = {type(None), bool, int, float, str, type, FunctionType, ModuleType, type(paddle.float32)}
_ATOMS |= {type(len), MemberDescriptorType}
# The attributes that hold what these wrappers would call.
_INSIDE = {staticmethod: ["__func__"], classmethod: ["__func__"], property: ["fget"]}
_INSIDE |= {MethodType: ["__func__", "__self__"], functools.partial: ["func", "args", "keywords"]}
_outline_of = native.outline_of
_MUTABLE = list, dict, set, deque
_LONGEST_KEY = 1024
_LARGEST_EXACT = 4  # Sizes up to this are never shrunk: 1 broadcasts, and 3 counts position axes.


def stand_in(function: Any, original: FunctionType) -> None:
    originals[function] = original
    function.__signature__ = inspect.signature(original, follow_wrapped=False)  # For to_static.


class Call:
    """A snapshot of all that a function can read in one call.

    Two calls with equal keys differ at most in the values of their tensors. In a key, a tensor's
    shape, strides, dtype and device are one `bytes`, and nothing else has that type.
    """

    __slots__ = ("args", "given", "holders", "key", "kwargs", "reads", "tensors")

    def __init__(self, reads: Reads, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.reads = args, kwargs, reads
        self.key: list[Any] = [amp_settings(), get_default_dtype()]
        self.tensors: list[Tensor] = []
        self.holders: dict[int, Any] = {}  # Each dict, list and set that the function could change.
        objects: list[object] = []
        self._add(args, objects)
        if kwargs:
            self._add((*kwargs, *kwargs.values()), objects)
        self.given = len(self.tensors)  # How many of the tensors are in the arguments.
        self._add(map(Binding.get, reads.slots), objects)
        for value in objects:  # Opening one may append more.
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
        """Adds the attributes of x that the function could read."""
        kind = type(x)
        if issubclass(kind, (type, ModuleType, logging.Logger)):
            return
        if kind in _INSIDE or hasattr(kind, "cache_info"):
            values = [getattr(x, name) for name in _INSIDE.get(kind, ["__wrapped__"])]
        elif hasattr(x, "__dict__") or hasattr(kind, "__slots__"):
            stores = attribute_dicts(x) if hasattr(x, "__dict__") else []
            self.holders |= {id(store): store for store in stores}
            names = self.reads.names
            values = [y for z in stores for key in sorted(names & z.keys()) for y in (key, z[key])]
            values += [getattr(x, name, None) for name in getattr(kind, "__slots__", ())]
            if issubclass(kind, RotaryEmbedding):  # Its settings are not in its __dict__.
                values += [getattr(x, name) for name in SETTABLE]
            if stores and not is_model_code(kind):  # A library's methods could read any of them.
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
            if not isinstance(x, (tuple, list, dict)):
                return next(remaining) if is_tensor(x) else x
            if not any(map(is_tensor, paddle.utils.flatten(x))):
                return x
            if isinstance(x, dict):
                return type(x)({name: rebuilt(item) for name, item in x.items()})
            return getattr(x, "_make", type(x))(map(rebuilt, x))

        return rebuilt(self.args), rebuilt(self.kwargs)

    @property
    def state_tensors(self) -> list[Tensor]:
        """Those that it reads from attributes, globals or closures."""
        return self.tensors[self.given :]

    def state(self) -> list[object]:
        """Equal while the function changes nothing that it can read."""
        return [self.key, versions_of(self.tensors)]

    def again(self) -> Call:
        """A new snapshot, of the same arguments."""
        return Call(self.reads, self.args, self.kwargs)


class Reads:
    """The code that a function can reach, and the names, globals and cells that this reads.

    Bytecode does not say whose attribute a name is, so each name is tried on each object.
    """

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.names = {"__getattr__", "__getattribute__", "__getitem__", "__call__"}
        self.slots: list[Binding] = []
        self.codes: set[CodeType] = set()
        self.numbers = {*range(_LARGEST_EXACT + 1)}
        self.has_thresholds = self.has_steps = self.reads_lengths = self._branches = False
        self._known: dict[object, object] = {}

    def learn(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """Takes in the functions and classes that this call reaches, until no more turn up."""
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
        elif kind is str and x.isidentifier():  # It may be an argument of getattr.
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
        """On leaving, undoes the function's changes to the values that it can read."""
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
        """Whether, apart from its arguments, it reads only functions, classes and modules."""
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
        shapes = [x.shape for x in call.tensors]
        if self.has_thresholds:
            return [*map(tuple, shapes)]
        numbers = self.numbers | {abs(x) for x in call.key if type(x) is int}
        leading = [x.shape if "int" in str(x.dtype).lower() else x.shape[:-1] for x in call.tensors]
        # An open size counts as the largest. If the code has no integers, it counts as the smallest
        # that is shrunk, since it is probably a length that indexes a longer table.
        if_open = max(numbers) + 0.5 if max(numbers) == _LARGEST_EXACT else math.inf
        small, last = {}, 0
        for size in sorted({n for x in leading for n in x}, key=lambda n: if_open if n < 0 else n):
            below = max((n for n in numbers if n < size or size < 0), default=0)
            small[size] = last = size if size in numbers else max(last, below) + 1
        pairs = zip(leading, shapes, strict=True)
        return [(*map(small.__getitem__, x), *shape[len(x) :]) for x, shape in pairs]

    def form_of(self, call: Call) -> tuple[object, ...]:
        """The call's key with its shapes shrunk. Calls of one form are judged only once."""
        shapes = zip(self.shapes_of(call), call.tensors, strict=True)
        return (
            *(x for x in call.key if type(x) is not bytes),
            *(i for i, x in enumerate(call.key) if type(x) is bytes),
            *((shape, str(x.dtype), _layout_of(x)) for shape, x in shapes),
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


def _layout_of(x: Tensor) -> object:
    if not isinstance(x, Tensor) or x.is_dist():
        return type(x), tuple(n < 0 for n in x.shape)
    return x.place.is_gpu_place(), x.is_contiguous(), *order_of(x.shape, x.strides)
