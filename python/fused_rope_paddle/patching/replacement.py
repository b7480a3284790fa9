"""What stands in for a model's rotation function."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from .._compat import devices
from .._compat.to_static import translated_if_tracing, untranslated
from .checking import Checker
from .forms import Form, describe, small_form
from .recipe import Recipe
from .refusals import Refusal
from .sandbox import is_checking

_RECENT_CALLS = 8  # A forward pass calls a function with one or two sets of shapes.
_KNOWN_FORMS = 1024
_in_effect: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def is_replacement(function: object) -> bool:
    return function in _in_effect


class Replacement:
    """`function` takes the original's arguments, and checks each new form before it fuses it."""

    def __init__(self, original: Callable[..., Any], name: str, checker: Checker) -> None:
        self._original = original
        self._name = name
        self._checker = checker
        self._verdict = functools.lru_cache(_KNOWN_FORMS)(self._check)
        self._recent: list[tuple[list[object], Recipe]] = []
        self._warned = False

        @untranslated
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            values = (*args, *kwargs.values()) if kwargs else args
            if devices.OTHER_DEVICES and devices.on_other_device(values):
                return self._run_original(args, kwargs)
            # This runs in every layer. Comparing these is several times as fast as hashing them.
            call = [(x.shape, x.dtype) if type(x) is Tensor else describe(x) for x in values]
            if kwargs:
                call += kwargs
            for seen, recipe in self._recent:
                if seen == call:
                    return recipe.run(values)
            return self._serve_new_call(call, values, args, kwargs)

        self.function: Callable[..., Any] = function
        _in_effect.add(function)

    def retire(self) -> None:
        """From now on, whoever has kept a reference to `function` gets the original's work."""
        _in_effect.discard(self.function)
        self._recent = []

    def _serve_new_call(
        self, call: list[object], values: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        # Another function that is being checked may call this one.
        if is_checking.get() or not is_replacement(self.function):
            return self._run_original(args, kwargs)
        verdict = self._verdict(small_form(values, list(kwargs)))
        if isinstance(verdict, Recipe):
            self._recent = [(call, verdict), *self._recent[: _RECENT_CALLS - 1]]
            return verdict.run(values)
        result = self._run_original(args, kwargs)  # First: a bad call gets its error and no more.
        if not self._warned:
            self._warned = True
            warnings.warn(f"{self._name} runs unfused in this call: {verdict}", stacklevel=3)
        return result

    def _check(self, form: Form) -> Recipe | str:
        """The recipe, or why there is none."""
        try:
            return self._checker.recipe_for(form)
        except Refusal as refusal:
            return str(refusal)

    def _run_original(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # to_static leaves a replacement as it is, but the original may need translating: a slice
        # up to a size that is not known yet would otherwise be a slice up to -1.
        return translated_if_tracing(self._original)(*args, **kwargs)
