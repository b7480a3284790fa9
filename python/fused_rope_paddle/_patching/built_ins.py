"""Points Paddle's incubate functions at our drop-ins."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from paddle.incubate.nn import functional as incubate

from .. import functional
from .._compat import devices
from .._compat.to_static import untranslated
from .bindings import globals_of, module_globals_holding, swap_in_modules
from .report import ALREADY_REPLACED, OUT_OF_REACH, Counts, Entry
from .search import Reference

# Older versions of Paddle lack fused_partial_rope.
BUILT_INS = [name for name in functional.drop_in_calls if hasattr(incubate, name)]


class _BuiltIn(Entry):
    """Reads the drop-in's own count of calls, so that no wrapper need stand around it."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"{incubate.__name__}.{name}")
        self._calls: Callable[[], int] = lambda: functional.drop_in_calls[name]
        self._before = self._calls()

    def counts(self) -> Counts:
        return Counts(self._calls() - self._before, self.unfused)

    def freeze(self) -> None:
        last = self._calls()
        self._calls = lambda: last


def is_built_in(function: Any) -> bool:
    """Whether it is one of Paddle's two functions, or our drop-in for one."""
    module = str(function.__module__)
    return function.__name__ in BUILT_INS and module.startswith(("paddle.", functional.__name__))


def replace_built_ins(held: Mapping[str, list[Reference]], restore: ExitStack) -> list[Entry]:
    """Replaces each named built-in in all modules, and wherever its references hold it."""
    entries: list[Entry] = []
    for name, references in held.items():
        built_in, ours = getattr(incubate, name), getattr(functional, name)
        entry = _BuiltIn(name)
        if inspect.unwrap(built_in) is inspect.unwrap(ours):
            entries.append(Entry(name=entry.name, reason=ALREADY_REPLACED))
            ours = built_in
        else:
            entries.append(entry)
            ours = _by_device(built_in, ours, entry) if devices.OTHER_DEVICES else ours
            _replace_in_modules(built_in, ours, restore)
            restore.callback(entry.freeze)
        for function, _, binding in references:
            if not binding:
                entries.append(Entry(name=f"another reference to {name}", reason=OUT_OF_REACH))
            elif str(function.__module__).startswith("paddle."):
                binding.exchange(function, ours, restore)
    return entries


def _by_device(
    built_in: Callable[..., Any], ours: Callable[..., Any], entry: Entry
) -> Callable[..., Any]:
    """Calls the drop-in, or the built-in on a device that we have no kernels for."""

    @untranslated
    @functools.wraps(ours)
    def function(*args: Any, **kwargs: Any) -> Any:
        is_theirs = devices.on_other_device((*args, *kwargs.values()))
        entry.unfused += is_theirs
        return (built_in if is_theirs else ours)(*args, **kwargs)

    return function


def _replace_in_modules(built_in: object, ours: object, restore: ExitStack) -> None:
    ours_before = set(module_globals_holding(ours))
    replaced = set(module_globals_holding(built_in))
    swap_in_modules(built_in, ours)

    @restore.callback
    def undo() -> None:
        # A module that was imported meanwhile may have asked for our function by its own name.
        for module, name in set(module_globals_holding(ours)) - ours_before:
            if (module, name) in replaced or not _imports_this_package(module):
                globals_of(module)[name] = built_in


def _imports_this_package(module: ModuleType) -> bool:
    try:
        return __name__.partition(".")[0] in inspect.getsource(module)
    except (OSError, TypeError):  # It has no source.
        return False
