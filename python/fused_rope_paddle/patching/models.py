"""Replaces the rotation functions that a model or a module uses."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from paddle import nn

from .bindings import Binding, globals_of, module_globals_holding
from .built_ins import BUILT_INS, built_in_name
from .changes import ALREADY_REPLACED, Changes
from .checking import Checker
from .parameters import LOOKED_FOR, might_rotate, only_passes_tables_on, signature_of
from .refusals import Refusal
from .replacement import Replacement, is_replacement
from .search import Reference, is_model_code, references_from

_BUILT_IN = "it is Paddle's built-in, which patch() with no argument replaces"
_OUT_OF_REACH = "the model holds it where it cannot be exchanged, as in a partial or a default"


@dataclass
class _Candidate:
    name: str
    verdict: Checker | str  # The checker that it passed, or why it is skipped.
    bindings: list[Binding] = field(default_factory=list)


def replace_rotations(target: nn.Layer | ModuleType) -> Changes:
    candidates = _candidates(target)
    changes = Changes()
    for function, candidate in candidates.items():
        name, verdict = candidate.name, candidate.verdict
        if isinstance(verdict, str) or not candidate.bindings:
            changes.skipped[name] = verdict if isinstance(verdict, str) else _OUT_OF_REACH
        else:
            replacement = Replacement(function, name, verdict)
            _install(function, replacement, candidate.bindings, changes.restore)
            changes.replaced.append(name)
    for name in changes.replaced:  # A decorator shares the name of the function inside it.
        if name in changes.skipped:
            changes.skipped[f"the decorator of {name}"] = changes.skipped.pop(name)

    if not changes.replaced and ALREADY_REPLACED not in changes.skipped.values():
        where = target.__name__ if isinstance(target, ModuleType) else type(target).__name__
        reasons = "".join(f"\nSkipped {name}: {why}" for name, why in changes.skipped.items())
        raise ValueError(
            f"target ({where}) has no rotation function to replace. Looked for {LOOKED_FOR}."
            + reasons
        )
    return changes


def _candidates(target: nn.Layer | ModuleType) -> dict[FunctionType, _Candidate]:
    candidates: dict[FunctionType, _Candidate] = {}

    def is_rotation(reference: Reference) -> bool:
        """If so, its helpers are not called any more, and need no replacing."""
        candidate = candidates.get(reference.function)
        passed = candidate is not None and isinstance(candidate.verdict, Checker)
        return passed or is_replacement(reference.function)

    for reference in references_from(target, is_leaf=is_rotation):
        function = reference.function
        if function not in candidates and (verdict := _judge(reference)):
            candidates[function] = _Candidate(_full_name(reference), verdict)
        if function in candidates and reference.binding:
            candidates[function].bindings.append(reference.binding)
    return candidates


def _judge(reference: Reference) -> Checker | str | None:
    """None if nothing suggests that it is a rotation."""
    function, name, binding = reference
    if is_replacement(function):
        return ALREADY_REPLACED
    if not is_model_code(function):
        is_built_in = function.__name__ in BUILT_INS and function.__module__.startswith("paddle.")
        return _BUILT_IN if is_built_in else None
    signature = signature_of(function, name)
    if not might_rotate(function, name, signature):
        return None
    owner = binding.holder if binding and isinstance(binding.holder, type) else object
    try:
        checker = Checker(function, signature)
        checker.require_a_rotation(owner)
    except Refusal as refusal:
        return None if only_passes_tables_on(function, name) else str(refusal)
    return checker


def _full_name(reference: Reference) -> str:
    function, name, binding = reference
    if not is_model_code(function):
        return built_in_name(function.__name__)
    holder = binding.holder if binding else None
    # A lambda or a decorator's wrapper goes by the name that its module gives it.
    if "<" in function.__qualname__ and isinstance(holder, dict) and "__name__" in holder:
        return f"{holder['__name__']}.{name}"
    return ".".join(filter(None, [function.__module__, function.__qualname__]))


def _install(
    original: FunctionType, replacement: Replacement, bindings: list[Binding], restore: ExitStack
) -> None:
    restore.callback(replacement.retire)
    for binding in bindings:
        held: Any = binding.get()  # The function, or a staticmethod or classmethod around it.
        if held is original or getattr(held, "__func__", None) is original:
            new = replacement.function if held is original else type(held)(replacement.function)
            binding.swap(held, new)
            restore.callback(binding.swap, new, held)
    _swap_in_modules(original, replacement.function)
    restore.callback(_swap_in_modules, replacement.function, original)


def _swap_in_modules(old: object, new: object) -> None:
    for module, name in module_globals_holding(old):
        globals_of(module)[name] = new
