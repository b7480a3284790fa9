"""Tells whether a tensor has been written to, which Paddle tracks for some writes only."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from paddle import Tensor

_UNCOUNTED = "copy_", "set_value", "get_tensor"  # They leave `inplace_version` as it is.


def versions_of(values: Iterable[object]) -> list[tuple[int, int]]:
    """Equal for the same eager tensors until an in-place op writes to one."""
    return [(id(x), x.inplace_version if isinstance(x, Tensor) else 0) for x in values]


def contents_of(tensors: Iterable[Tensor]) -> list[object]:
    """Like `versions_of`, but it also changes when a tensor is given other memory."""
    return [(id(x), x.inplace_version, x.data_ptr(), x.stop_gradient) for x in tensors]


class UncountedWrites:
    """Counts calls of the methods that Paddle does not count, while anyone is watching."""

    def __init__(self, is_exempt: Callable[[], bool]) -> None:
        self.count, self._is_exempt = 0, is_exempt
        self._watchers: set[object] = set()
        self._wrappers: dict[str, Any] = {}

    def watch(self, watcher: object) -> None:
        self._watchers.add(watcher)
        for name in {*_UNCOUNTED} - self._wrappers.keys():
            self._wrappers[name] = self._counting(getattr(Tensor, name))
            setattr(Tensor, name, self._wrappers[name])

    def unwatch(self, watcher: object) -> None:
        """The last watcher unwraps the methods, except any that another library has wrapped."""
        self._watchers.discard(watcher)
        while self._wrappers and not self._watchers:
            name, wrapper = self._wrappers.popitem()
            if getattr(Tensor, name) is wrapper:
                setattr(Tensor, name, wrapper.__wrapped__)

    def _counting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self.count += not self._is_exempt()
            return method(*args, **kwargs)

        return wrapper
