"""Points Paddle's incubate functions at our drop-ins."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from paddle.incubate.nn import functional as incubate

from .. import functional
from .._compat import devices
from .._compat.to_static import untranslated
from .bindings import globals_of, module_globals_holding
from .changes import ALREADY_REPLACED, Changes

BUILT_INS = [
    name
    for name in ("fused_rotary_position_embedding", "fused_partial_rope")
    if hasattr(incubate, name)  # Older versions of Paddle lack the second.
]


def built_in_name(name: str) -> str:
    return f"{incubate.__name__}.{name}"


def replace_built_ins() -> Changes:
    changes = Changes()
    for name in BUILT_INS:
        built_in, ours = getattr(incubate, name), getattr(functional, name)
        if inspect.unwrap(built_in) is inspect.unwrap(ours):
            changes.skipped[built_in_name(name)] = ALREADY_REPLACED
        else:
            if devices.OTHER_DEVICES:
                ours = _by_device(built_in, ours)
            changes.restore.callback(_replace(built_in, ours))
            changes.replaced.append(built_in_name(name))
    return changes


def _by_device(built_in: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Ours, except on a device that we have no kernels for."""

    @untranslated
    @functools.wraps(ours)
    def function(*args: Any, **kwargs: Any) -> Any:
        is_theirs = devices.on_other_device((*args, *kwargs.values()))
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
