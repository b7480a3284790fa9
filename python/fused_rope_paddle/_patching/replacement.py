"""What stands in for a model's rotation function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, NoneType
from typing import Any

import paddle
from paddle import Tensor

from .._compat import devices
from .._compat.amp import without_amp
from .._compat.to_static import (
    in_sot,
    read_by_sot_alone,
    translated_if_tracing,
    untranslated,
    without_sot,
)
from .._compat.writes import before_uncounted_writes
from ..functional import drop_in_calls
from .code import calling_frame, only_moves_rows
from .judging import Judge, tensors_in
from .norm import deferred
from .order import nothing_can_tell
from .reads import Call, Reads, originals, stand_in
from .recipes import Recipe, Tables
from .report import Entry, Refusal, Undecided
from .sharing import Share, count_write
from .trials import is_trial, trial

_RECENT_CALLS = 8  # A forward pass calls a function with one or two sets of shapes.
_KNOWN_FORMS = 1024
_PATIENCE, _PER_REFUSAL = 256, 32  # A function that is never fused stops being judged.

# Asking costs the host about as much as turning three tensors unfused. So a small call without a
# gradient gains only if later ones share its answer. If they do not, the next few run the original.
_SMALL, _COST_OF_ASKING, _MOST_CREDIT, _REST = 2**17, 3, 9, 1024

_judging = threading.RLock()
_thread = threading.local()  # `fused` is set by each fused call.


class Replacement:
    """`function` takes the original's arguments, and judges each new form before it fuses it."""

    def __init__(self, original: FunctionType, entry: Entry, owner: object) -> None:
        self.original, self.entry, self._reads = original, entry, Reads(original)
        self._recent: list[tuple[list[object], Recipe | str]] = []
        self._shortcuts: list[tuple[list[object], Callable[[list[Tensor]], Any]]] = []
        self._forms: dict[object, Recipe | str] = {}
        self._last: Recipe | None = None
        self._offsets: dict[str, int] = {}  # Parameters that only choose rows, and their places.
        self._is_on, self._patience, self._credit, self._rest = True, _PATIENCE, _MOST_CREDIT, 0

        self._counting, self._is_counting = contextlib.ExitStack(), False
        stands_alone, first = False, int(original.__code__.co_varnames[:1] == ("self",))
        with contextlib.suppress(Refusal):
            stands_alone = Reads(original).stands_alone(owner)

        @untranslated
        def in_graph(*args: Any, **kwargs: Any) -> Any:
            return self._serve(args, kwargs)

        @read_by_sot_alone
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if in_sot():
                is_guarded = (
                    stands_alone and _are_plain(args[first:]) and _are_plain(kwargs.values())
                )
                return (in_graph if is_guarded else original)(*args, **kwargs)
            if is_trial.get():
                return translated_if_tracing(original)(*args, **kwargs)
            served = self._shortcuts and not deferred.norms and self._by_shortcut(args, kwargs)
            return served[0] if served else without_sot(self._serve, args, kwargs)

        self.function: Callable[..., Any] = function
        stand_in(function, original)

    def retire(self) -> None:
        """From now on, whoever has kept a reference to `function` gets the original's work."""
        self._is_on, self._shortcuts = False, []
        self._counting.close()
        del originals[self.function]

    def _by_shortcut(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any] | None:
        try:
            call = Call(self._reads, args, kwargs)
        except Refusal:  # _serve meets it again, and reports it.
            return None
        for key, shortcut in self._shortcuts:
            if key == call.key:
                self.entry.fused += 1
                _thread.fused = True
                return (shortcut(call.tensors),)
        return None

    def _serve(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        norms = deferred.take(self.function) if deferred.norms else None
        verdict: Recipe | str = ""
        if self._rest and _is_small((*args, *kwargs.values())):
            self._rest -= 1
        elif self._is_on and not (
            devices.OTHER_DEVICES and devices.on_other_device((*args, *kwargs.values()))
        ):
            call, verdict = self._verdict(args, kwargs)
        if isinstance(verdict, Recipe) and call:
            tensors = call.tensors
            tables = verdict.own_tables(tensors) if verdict.tables else self._asked(verdict, call)
            by_index = norms.by_index(args, kwargs, tensors) if norms else {}
            if tables and (not norms or verdict.takes(by_index, tensors, tables)):
                keeps_order = verdict.reorders and nothing_can_tell(calling_frame(), self.function)
                outputs = verdict.rotate(tensors, tables, by_index, keeps_order)
                self.entry.fused += 1
                _thread.fused = True
                if norms:
                    norms.count_as_fused()
                return verdict.packed(outputs)
            verdict = ""
            if norms:
                return self._serve(*norms.applied(args, kwargs))
        return self._run_original(
            *(norms.applied(args, kwargs) if norms else (args, kwargs)), str(verdict)
        )

    def _run_original(self, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        _thread.fused, before = False, sum(drop_in_calls.values())
        # to_static leaves a replacement as it is, but the original may need translating: a slice
        # up to a size that is not known yet would otherwise be a slice up to -1.
        result = translated_if_tracing(self.original)(*args, **kwargs)
        entry = self.entry
        has_passed_it_on = _thread.fused or sum(drop_in_calls.values()) != before
        if not has_passed_it_on:
            entry.unfused += 1
            if reason and not entry.reason and (entry.is_listed or entry.fused):
                warnings.warn(f"{entry.name} runs unfused in this call: {reason}", stacklevel=5)
        entry.reason = reason or entry.reason
        return result

    def _verdict(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call | None, Recipe | str]:
        """The recipe, or why there is none."""
        try:
            call = Call(self._reads, args, kwargs)
            for key, verdict in self._recent:
                if key == call.key:
                    return call, verdict
            with _judging:
                if (found := self._forms.get(self._form_of(call))) is None:
                    if devices.is_capturing():  # Judging waits for the GPU.
                        return (
                            None,
                            "its first call of this kind came while a CUDA graph was captured",
                        )
                    found = self._judge(call := self._reads.learn(args, kwargs))
        except Undecided as undecided:
            return None, str(undecided)
        except Refusal as refusal:  # Its calls cannot even be told apart.
            self._is_on = False
            return None, str(refusal)
        self._recent = [(call.key, found), *self._recent[: _RECENT_CALLS - 1]]
        recipes = ((key, x) for key, x in self._recent if isinstance(x, Recipe))
        self._shortcuts = [(key, x.shortcut) for key, x in recipes if x.shortcut]
        return call, found

    def _form_of(self, call: Call) -> object:
        if self._offsets and paddle.in_dynamic_mode():
            args = [
                0 if i in self._offsets.values() and type(x) is int else x
                for i, x in enumerate(call.args)
            ]
            kwargs = {
                name: 0 if name in self._offsets and type(x) is int else x
                for name, x in call.kwargs.items()
            }
            call = Call(self._reads, args, kwargs)
        return self._reads.form_of(call)

    def _judge(self, call: Call) -> Recipe | str:
        verdict: Recipe | str
        try:
            verdict = recipe = Judge(self._reads, call).recipe(self._last)
            if not self._last:
                self._find_offsets(call, recipe)
            if not recipe.tables and not self._is_counting:
                self._is_counting = True
                self._counting.enter_context(before_uncounted_writes(count_write))
            self._last = recipe
        except Refusal as refusal:
            self._patience -= 1 if isinstance(refusal, Undecided) else _PER_REFUSAL
            if isinstance(refusal, Undecided) and self._patience > 0:
                raise
            self._is_on &= self._patience > 0 or self._last is not None
            verdict = str(refusal)
        if len(self._forms) == _KNOWN_FORMS:
            del self._forms[next(iter(self._forms))]
        self._forms[self._form_of(call)] = verdict
        return verdict

    def _find_offsets(self, call: Call, recipe: Recipe) -> None:
        signature = inspect.signature(self.original, follow_wrapped=False)
        ids = {id(call.tensors[part.index]) for part in recipe.parts}
        given = signature.bind(*call.args, **call.kwargs).arguments
        data = {name for name, x in given.items() if ids & {*map(id, paddle.utils.flatten(x))}}
        code = self.original.__code__
        places = {
            name: i if i < code.co_argcount else -1 for i, name in enumerate(signature.parameters)
        }
        self._offsets = {name: i for name, i in places.items() if only_moves_rows(code, name, data)}

    def _asked(self, recipe: Recipe, call: Call) -> Tables | None:
        """None leaves the call to the original."""
        share, is_small = Share(recipe, call), _is_small(call.tensors)
        if is_small:
            cost = 0 if share.tables else _COST_OF_ASKING
            self._credit = min(self._credit + len(recipe.parts) - cost, _MOST_CREDIT)
            if self._credit < 0:
                self._credit, self._rest = _MOST_CREDIT, _REST
                return None
        if share.tables:
            return share.tables
        # With arguments that do not fit, such as an offset past the end, the original will raise.
        with contextlib.suppress(ValueError, IndexError), trial(), without_amp():
            args, kwargs = call.arguments_with(recipe.probes(call.tensors))
            answers = tensors_in(translated_if_tracing(self.original)(*args, **kwargs))
            share.keep(tables := recipe.tables_in(answers, call.tensors))
            return tables
        return None


def _are_plain(values: Iterable[object]) -> bool:
    """Tensors and numbers. It has no generator, which would break the translator's graph."""
    for x in values:
        if isinstance(x, (tuple, list)):
            if not _are_plain(x):
                return False
        elif not isinstance(x, (Tensor, int, float, str, NoneType)):
            return False
    return True


def _is_small(values: Sequence[object]) -> bool:
    """Or too small to gain from a faster kernel, and without a gradient."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    if not tensors or (paddle.is_grad_enabled() and not all(x.stop_gradient for x in tensors)):
        return False
    return (
        max((math.prod(shape) for x in tensors if len(shape := x.shape) > 2), default=0) <= _SMALL
    )
