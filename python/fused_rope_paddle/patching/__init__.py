"""Points Paddle's incubate function at ours, for code that cannot be edited."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import ModuleType

from paddle.incubate.nn import functional as incubate

from ..functional import fused_rotary_position_embedding


class Patch:
    """A replacement that is in effect. Leaving it as a context manager undoes it."""

    def __init__(self) -> None:
        self._original = incubate.fused_rotary_position_embedding
        self._active = self._original is not fused_rotary_position_embedding
        self._ours_before = set(_bindings_of(fused_rotary_position_embedding))
        self._replaced = set(_bindings_of(self._original)) if self._active else set()
        for module, name in self._replaced:
            _globals_of(module)[name] = fused_rotary_position_embedding

    def undo(self) -> None:
        """Also restores modules that imported the function from Paddle in the meantime."""
        if not self._active:
            return
        self._active = False
        for binding in set(_bindings_of(fused_rotary_position_embedding)) - self._ours_before:
            module, name = binding
            if binding in self._replaced or not _imports_this_package(module):
                _globals_of(module)[name] = self._original

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """Replaces the built-in at once, also in modules that imported it already, under any name.

    If it is replaced already, this changes nothing, and neither does undoing it.
    """
    return Patch()


def _bindings_of(function: object) -> Iterator[tuple[ModuleType, str]]:
    for module in list(sys.modules.values()):
        # Not isinstance or getattr, either of which would make a lazy module load.
        if issubclass(type(module), ModuleType):
            names = list(_globals_of(module).items())
            yield from ((module, name) for name, value in names if value is function)


def _globals_of(module: ModuleType) -> dict[str, object]:
    names: dict[str, object] = object.__getattribute__(module, "__dict__")
    return names


def _imports_this_package(module: ModuleType) -> bool:
    """If so, it may have asked for our function by name, and keeps it."""
    try:
        return __name__.partition(".")[0] in inspect.getsource(module)
    except (OSError, TypeError):  # It has no source.
        return False
