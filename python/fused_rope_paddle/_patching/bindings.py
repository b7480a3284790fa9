"""The places that hold a function, and can be made to hold another."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from types import CellType, ModuleType
from typing import Any, NamedTuple


class Binding(NamedTuple):
    """A dictionary's entry (such as a global), a class's attribute, or a closure's cell."""

    holder: dict[Any, Any] | type | CellType
    key: Any = None

    def get(self) -> object:
        holder, key = self
        if isinstance(holder, dict):
            return holder.get(key)
        if isinstance(holder, CellType):
            return None if holder == CellType() else holder.cell_contents
        return vars(holder).get(key)

    def swap(self, old: object, new: object) -> None:
        """Does nothing unless it holds `old`, so that what others have put there stays."""
        if self.get() is not old:
            return
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = new
        elif isinstance(self.holder, dict):
            self.holder[self.key] = new
        else:
            setattr(self.holder, self.key, new)

    def exchange(self, old: object, new: object, restore: ExitStack) -> None:
        """Swaps a function until `restore` closes, also inside a staticmethod or classmethod."""
        held: Any = self.get()
        if held is old or getattr(held, "__func__", None) is old:
            self.swap(held, new := new if held is old else type(held)(new))
            restore.callback(self.swap, new, held)


def module_globals_holding(function: object) -> Iterator[tuple[ModuleType, str]]:
    for module in list(sys.modules.values()):
        # Not isinstance or getattr, either of which would make a lazy module load.
        if issubclass(type(module), ModuleType):
            names = list(globals_of(module).items())
            yield from ((module, name) for name, value in names if value is function)


def swap_in_modules(old: object, new: object) -> None:
    for module, name in module_globals_holding(old):
        globals_of(module)[name] = new


def globals_of(module: ModuleType) -> dict[str, object]:
    names: dict[str, object] = object.__getattribute__(module, "__dict__")
    return names
