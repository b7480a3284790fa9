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
from .bindings import Binding, globals_of, module_globals_holding
from .report import ALREADY_REPLACED, OUT_OF_REACH, Counts, Entry

# Older versions of Paddle lack the second.
BUILT_INS = [name for name in functional.drop_in_calls if hasattr(incubate, name)]


class _BuiltIn(Entry):
    """The drop-in counts its own calls, as it must stand in the built-in's place unwrapped."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"{incubate.__name__}.{name}")
        self._calls: Callable[[], int] = lambda: functional.drop_in_calls[name]
        self._before = self._calls()

    def counts(self) -> Counts:
        return Counts(self._calls() - self._before, self.unfused)

    def stop(self) -> None:
        last = self._calls()
        self._calls = lambda: last


def built_in_named(function: Any) -> str | None:
    """If it is Paddle's, or ours in its place."""
    is_one = function.__name__ in BUILT_INS and str(function.__module__).startswith(
        ("paddle.", functional.__name__)
    )
    return str(function.__name__) if is_one else None


def replace_built_ins(held: Mapping[str, list[Binding | None]], restore: ExitStack) -> list[Entry]:
    """In all modules, and in the places that are given for each name."""
    entries: list[Entry] = []
    for name, bindings in held.items():
        built_in, ours = getattr(incubate, name), getattr(functional, name)
        entry = _BuiltIn(name)
        if inspect.unwrap(built_in) is inspect.unwrap(ours):
            entries.append(Entry(name=entry.name, reason=ALREADY_REPLACED))
            ours = built_in
        else:
            entries.append(entry)
            ours = _by_device(built_in, ours, entry) if devices.OTHER_DEVICES else ours
            restore.callback(_replace(built_in, ours))
            restore.callback(entry.stop)
        for binding in bindings:
            function = getattr(old := binding and binding.get(), "__func__", old)
            if not binding:
                entries.append(Entry(name=f"another reference to {name}", reason=OUT_OF_REACH))
            elif str(function.__module__).startswith("paddle."):
                binding.swap(old, new := ours if function is old else staticmethod(ours))
                restore.callback(binding.swap, new, old)
    return entries


def _by_device(
    built_in: Callable[..., Any], ours: Callable[..., Any], entry: Entry
) -> Callable[..., Any]:
    """Ours, except on a device that we have no kernels for."""

    @untranslated
    @functools.wraps(ours)
    def function(*args: Any, **kwargs: Any) -> Any:
        is_theirs = devices.on_other_device((*args, *kwargs.values()))
        entry.unfused += is_theirs
        return (built_in if is_theirs else ours)(*args, **kwargs)

    return function


def _replace(built_in: object, ours: object) -> Callable[[], None]:
    """Returns what undoes it."""
    ours_before = set(module_globals_holding(ours))
    replaced = set(module_globals_holding(built_in))
    for module, name in replaced:
        globals_of(module)[name] = ours

    def restore() -> None:
        for module, name in set(module_globals_holding(ours)) - ours_before:
            if (module, name) in replaced or not _imports_this_package(module):
                globals_of(module)[name] = built_in

    return restore


def _imports_this_package(module: ModuleType) -> bool:
    """If so, it may have asked for our function by name, and keeps it."""
    try:
        return __name__.partition(".")[0] in inspect.getsource(module)
    except (OSError, TypeError):  # It has no source.
        return False
