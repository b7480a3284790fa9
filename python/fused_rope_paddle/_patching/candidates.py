"""Replaces the functions of a model or a module that could be rotations. None of them is run."""

from __future__ import annotations

import gc
import inspect
import re
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

from paddle import nn

from .._compat.layers import is_of_a_layer
from .bindings import Binding, globals_of, swap_in_modules
from .built_ins import is_built_in, replace_built_ins
from .code import facts_of, is_model_code
from .norm import fuse_norms
from .reads import originals
from .replacement import Replacement
from .report import ALREADY_REPLACED, OUT_OF_REACH, Entry
from .search import Reference, functions_in_reach, references_from

_LOOKED_FOR = (
    "functions and methods that multiply and add, and that have rope, rotary or rotate in their "
    "name, take cos and sin, or call something like rotate_half"
)
_ROTATION = re.compile(r"(?<![a-z])(rope|rotary|rotat)|Rotary|Ro[pP][eE]", re.ASCII)
_MAKER = re.compile(r"_*(get|set|init|compute|precompute|make|build|create|update)|__")
_TABLES = re.compile(r"(?<![a-z])(cos|sin|sincos|cossin|freqs?|angles?)(ines?|es?)?(?![a-z])")
_PRODUCTS = {"as_complex", "view_as_complex", "complex", "addcmul"}


def replace_rotations(target: nn.Layer | ModuleType, restore: ExitStack) -> list[Entry]:
    found: dict[FunctionType, list[Reference]] = {}
    built_ins: dict[str, list[Reference]] = {}
    for reference in references_from(target):
        if is_built_in(reference.function):
            built_ins.setdefault(reference.function.__name__, []).append(reference)
        elif reference.function in found or _might_rotate(reference):
            found.setdefault(reference.function, []).append(reference)
    # A candidate that only other candidates call is left out of the report until it is fused.
    outer = {x.function for x in references_from(target, found.__contains__)}

    entries = []
    for function, references in found.items():
        entry = Entry(name=_full_name(references[0]), is_listed=function in outer)
        bindings = [x.binding for x in references if x.binding]
        if function in originals or not bindings:
            entry.reason = ALREADY_REPLACED if function in originals else OUT_OF_REACH
        else:
            _install(Replacement(function, entry, bindings[0].holder), bindings, restore)
        entries.append(entry)
    entries += replace_built_ins(built_ins, restore)
    if all(x.reason == OUT_OF_REACH for x in entries):
        where = target.__name__ if isinstance(target, ModuleType) else type(target).__name__
        raise ValueError(
            f"target ({where}) has no rotation function to replace. Looked for {_LOOKED_FOR}."
            + "".join(f"\nSkipped {x.name}: {x.reason}" for x in entries)
        )

    layers = None if isinstance(target, ModuleType) else target.sublayers(include_self=True)
    held = globals_of(target).values() if layers is None else map(type, layers)
    kinds: list[Any] = [x for x in held if issubclass(type(x), type)]
    bases = dict.fromkeys(x for kind in kinds for x in filter(is_model_code, kind.__mro__))
    return entries + fuse_norms(bases, layers, restore)


def _might_rotate(reference: Reference) -> bool:
    """Guesses from names and operators. A wrong yes costs only the judging of a first call."""
    function, name, _ = reference
    if function in originals:  # An earlier patch's rotation is listed again, but not its norm.
        return {"self", "layer"}.isdisjoint(function.__code__.co_varnames)
    if not is_model_code(function) or _MAKER.match(name.replace("__call__", "call")):
        return False
    inner = inspect.unwrap(function, stop=lambda x: not inspect.isfunction(vars(x)["__wrapped__"]))
    code, names = inner.__code__, facts_of(inner.__code__).names
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    calls_one = any(re.match(r"_*rotate_", x) for x in (*names, *code.co_freevars))
    takes_tables = any(map(_TABLES.search, parameters))
    if name in ("forward", "__call__"):  # Most only make the tables, or pass them on.
        is_rotary = _ROTATION.search(inner.__qualname__.rpartition("<locals>")[2])
        applies = any(re.match(r"_*apply_\w*(rot|rope)", x) and "mrope" not in x for x in names)
        rotates = calls_one or (is_rotary and applies) or _multiplies_and_adds(inner)
        return bool((is_rotary or takes_tables) and rotates)
    is_likely = _ROTATION.search(f"{name} {inner.__name__}") or takes_tables or calls_one
    return bool(is_likely) and any(map(_multiplies_and_adds, functions_in_reach(function)))


def _multiplies_and_adds(function: FunctionType) -> bool:
    facts = facts_of(function.__code__)
    products = facts.operators.count("*") + 2 * ("multiply" in facts.names)
    sums = {"+", "-", "add", "sum"} & {*facts.operators, *facts.names}
    return bool((products >= 2 and sums) or _PRODUCTS & facts.names)


def _full_name(reference: Reference) -> str:
    function, name, binding = reference
    holder = binding.holder if binding else None
    # A lambda or a decorator's wrapper goes by the name that its module gives it.
    if "<" in function.__qualname__ and isinstance(holder, dict) and "__name__" in holder:
        return f"{holder['__name__']}.{name}"
    return ".".join(filter(None, [function.__module__, function.__qualname__]))


def _install(replacement: Replacement, bindings: list[Binding], restore: ExitStack) -> None:
    original, function = replacement.original, replacement.function
    restore.callback(replacement.retire)
    restore.callback(_swap_in_layers, function, original)
    for binding in bindings:
        binding.exchange(original, function, restore)
    swap_in_modules(original, function)
    restore.callback(swap_in_modules, function, original)


def _swap_in_layers(old: object, new: object) -> None:
    """A layer that was made or copied during the patch could not be pickled with `old` in it."""
    for holder in gc.get_referrers(old):
        if type(holder) is dict and is_of_a_layer(holder):
            holder |= {name: new for name, x in holder.items() if x is old}
