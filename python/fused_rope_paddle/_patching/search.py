"""Finds the functions that a model's code can call, by reading it and without running any of it."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from paddle import nn

from .._compat.to_static import function_inside
from .bindings import Binding, globals_of
from .code import facts_of, is_model_code
from .reads import originals


class Reference(NamedTuple):
    """One way in which the model reaches a function."""

    function: Any  # A FunctionType. With that annotation mypy would take it for a method.
    name: str  # What it is called there.
    binding: Binding | None  # None where it cannot be exchanged, as in a functools.partial.


def references_from(
    target: nn.Layer | ModuleType, is_leaf: Callable[[Any], bool] = originals.__contains__
) -> Iterator[Reference]:
    """Every reference in reach. The code of a function for which `is_leaf` holds is not read."""
    pending = deque(_in_module(target) if isinstance(target, ModuleType) else _in_model(target))
    read = set()
    while pending:
        reference = pending.popleft()
        yield reference
        function = reference.function
        if function not in read and is_model_code(function) and not is_leaf(function):
            read.add(function)
            pending.extend(_used_by(function))


def functions_in_reach(function: FunctionType) -> list[FunctionType]:
    """The function, its helpers, and the methods of its class that it names."""
    owner = function.__globals__.get(function.__qualname__.partition(".")[0])
    found = [function]
    for caller in found:  # The loop appends to it.
        inner = (originals.get(x.function, x.function) for x in _used_by(caller, owner))
        found += [x for x in dict.fromkeys(inner) if x not in found and is_model_code(x)]
    return found


def _in_model(model: nn.Layer) -> Iterator[Reference]:
    """The methods and attributes of its layers, and of the plain objects that they hold."""
    layers = model.sublayers(include_self=True)
    helpers = {id(x): x for layer in layers for x in vars(layer).values() if _is_helper(x)}
    owners = [*layers, *helpers.values()]
    for kind in dict.fromkeys(map(type, owners)):
        yield from _methods(kind)
    for owner in owners:
        for name, value in list(vars(owner).items()):
            yield from _functions_in(value, name, Binding(vars(owner), name))


def _in_module(module: ModuleType) -> Iterator[Reference]:
    for name, value in list(globals_of(module).items()):
        if issubclass(type(value), type):
            yield from _methods(value)
        elif name != "__builtins__":
            yield from _functions_in(value, name, Binding(globals_of(module), name))


def _methods(kind: Any) -> Iterator[Reference]:
    for base in filter(is_model_code, kind.__mro__):
        for name, value in vars(base).items():
            # A constructor names parts that this model may lack. Those it has are attributes.
            if name != "__init__":
                yield from _functions_in(value, name, Binding(base, name))


def _used_by(function: FunctionType, owner: object = None) -> Iterator[Reference]:
    """Bytecode does not say whose attribute a name is, so each name is tried on each object."""
    names = sorted(facts_of(function.__code__).names)
    found = [(name, Binding(function.__globals__, name)) for name in names]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found += [(name, Binding(cell)) for name, cell in cells]
    imported_in_its_body = [sys.modules[name] for name in names if name in sys.modules]
    objects: list[object] = [owner, *imported_in_its_body]
    opened: set[int] = set()
    while found or objects:
        for name, binding in found:
            objects.append(value := binding.get())
            yield from _functions_in(value, name, binding)
        holders = [holder for x in objects for holder in _attribute_holders(x)]
        holders = [x for x in holders if id(x) not in opened]
        opened.update(map(id, holders))
        found, objects = [(name, Binding(x, name)) for x in holders for name in names], []

    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for value in [*defaults, vars(function).get("__wrapped__")]:
        yield from _functions_in(value, "", None)


def _attribute_holders(value: Any) -> list[dict[str, Any] | type]:
    if issubclass(type(value), ModuleType):
        return [globals_of(value)]
    if issubclass(type(value), type):
        return list(filter(is_model_code, value.__mro__))
    return [vars(value), *_attribute_holders(type(value))] if _is_helper(value) else []


def _is_helper(value: object) -> bool:
    kind = type(value)
    is_instance = not issubclass(kind, (type, ModuleType)) and kind.__dictoffset__ != 0
    return is_instance and is_model_code(kind)


def _functions_in(value: Any, name: str, binding: Binding | None) -> Iterator[Reference]:
    # By type and not with isinstance, which would make a lazy object load.
    kind = type(value)
    if kind is FunctionType:
        yield Reference(value, name or value.__name__, binding)
    elif kind in (staticmethod, classmethod):
        yield from _functions_in(value.__func__, name, binding)
    elif kind is MethodType:
        yield from _functions_in(value.__func__, "", None)
    elif kind is functools.partial:
        yield from _functions_in(value.func, "", None)
    elif (inner := function_inside(value)) is not None:
        yield from _functions_in(inner, "", None)
    elif kind is dict:  # A registry of implementations.
        for key, item in list(value.items()):
            if type(item) is FunctionType:
                yield Reference(item, item.__name__, Binding(value, key))
