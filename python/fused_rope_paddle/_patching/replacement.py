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

from .._compat.amp import without_amp
from .._compat.devices import OTHER_DEVICES, is_capturing, on_other_device
from .._compat.to_static import (
    in_sot,
    read_by_sot_alone,
    translated_if_tracing,
    untranslated,
    without_sot,
)
from .._unfused.switch import is_unfused
from ..functional import drop_in_calls
from .code import calling_frame
from .judging import Judge, tensors_in
from .norm import deferred
from .order import nothing_can_tell
from .reads import Call, Reads, originals, stand_in
from .recipes import Recipe, Tables
from .report import Entry, Refusal, Undecided
from .sharing import Share, uncounted_writes
from .source import only_moves_rows
from .trials import is_trial, trial

_RECENT_CALLS = 8  # A forward pass calls a function with one or two sets of shapes.
_KNOWN_FORMS = 1024
_WHILE_CAPTURING = "its first call of this kind came while a CUDA graph was captured"
# A function that has never been fused is judged no more once its refusals have used up this
# patience. An undecided call takes 1.
_PATIENCE, _PER_REFUSAL = 256, 32

# Asking a function for its tables costs the host about as much as rotating three tensors unfused.
# So small calls without a gradient earn a credit for each tensor, and pay for each answer that they
# do not share. When the credit runs out, the next small calls run the original.
_SMALL, _COST_OF_ASKING, _MOST_CREDIT, _CALLS_TO_SKIP = 2**17, 3, 9, 1024

_Verdict = Recipe | str  # Or why there is none.
_judging = threading.RLock()
_thread = threading.local()  # Each fused call sets `fused`, so that its callers are not blamed.


class Replacement:
    """`function` takes the original's arguments, and judges each new form before it fuses it."""

    def __init__(self, original: FunctionType, entry: Entry, owner: object) -> None:
        self.original, self.entry, self._reads = original, entry, Reads(original)
        self._recent: list[tuple[list[object], _Verdict]] = []  # By a call's exact key.
        self._forms: dict[object, _Verdict] = {}
        self._last: Recipe | None = None
        self._offsets: set[int | str] = set()  # Names and places of parameters that choose rows.
        self._is_on, self._patience, self._credit, self._to_skip = True, _PATIENCE, _MOST_CREDIT, 0

        stands_alone, first = False, int(original.__code__.co_varnames[:1] == ("self",))
        with contextlib.suppress(Refusal):
            stands_alone = Reads(original).stands_alone(owner)

        @untranslated
        def in_graph(*args: Any, **kwargs: Any) -> Any:
            return self._serve(args, kwargs)

        @read_by_sot_alone
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if in_sot():  # The translator sees only plain arguments change in an untranslated call.
                is_safe = stands_alone and _are_plain(args[first:]) and _are_plain(kwargs.values())
                return (in_graph if is_safe else original)(*args, **kwargs)
            if is_trial.get():
                return translated_if_tracing(original)(*args, **kwargs)
            return self._serve(args, kwargs)

        self.function: Callable[..., Any] = function
        stand_in(function, original)

    def retire(self) -> None:
        """From now on, whoever has kept a reference to `function` gets the original's work."""
        self._is_on = False
        uncounted_writes.unwatch(self)
        del originals[self.function]

    def _serve(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The usual call is one that was seen lately, and that needs nothing but the op."""
        if is_unfused.get():
            return without_sot(self._run_original, args, kwargs, "")
        if self._to_skip and _is_small((*args, *kwargs.values())):
            self._to_skip -= 1
            return without_sot(self._run_original, args, kwargs, "")
        if not self._is_on or (OTHER_DEVICES and on_other_device((*args, *kwargs.values()))):
            return without_sot(self._run_original, args, kwargs, "")
        try:
            call = Call(self._reads, args, kwargs)
            for key, verdict in self._recent:  # noqa: B007
                if key == call.key:
                    break
            else:
                call, verdict = without_sot(self._verdict, call)
        except Refusal as refusal:
            self._is_on &= isinstance(refusal, Undecided)  # Else calls cannot be told apart.
            verdict = str(refusal)
        if isinstance(verdict, str):
            return without_sot(self._run_original, args, kwargs, verdict)
        if deferred.norms or not verdict.shortcut:
            return without_sot(self._fuse, call, verdict)
        self.entry.fused += 1
        _thread.fused = True
        return verdict.shortcut(call.tensors)

    def _fuse(self, call: Call, recipe: Recipe) -> Any:
        norms, tensors = deferred.take(self.function) if deferred.norms else None, call.tensors
        tables = recipe.own_tables(tensors) if recipe.tables else self._asked(recipe, call)
        by_index = norms.by_index(call) if norms else {}
        if norms and not (tables and recipe.takes(by_index, tensors, tables)):
            return self._serve(*norms.applied(call.args, call.kwargs))
        if not tables:
            return self._run_original(call.args, call.kwargs, "")
        keeps_order = recipe.reorders and nothing_can_tell(calling_frame(), self.function)
        outputs = recipe.rotate(tensors, tables, by_index, keeps_order)
        self.entry.fused += 1
        _thread.fused = True
        if norms:
            norms.count_as_fused()
        return recipe.packed(outputs)

    def _run_original(self, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        if deferred.norms and (norms := deferred.take(self.function)):
            args, kwargs = norms.applied(args, kwargs)
        _thread.fused, before = False, sum(drop_in_calls.values())
        # to_static does not translate what a replacement calls. Untranslated, the original would
        # take a size that is not known yet for -1, as in x[:seq].
        result = translated_if_tracing(self.original)(*args, **kwargs)
        entry = self.entry
        was_fused_inside = _thread.fused or sum(drop_in_calls.values()) != before
        if not was_fused_inside:
            entry.unfused += 1
            if reason and not entry.reason and (entry.is_listed or entry.fused):
                warnings.warn(f"{entry.name} runs unfused in this call: {reason}", stacklevel=5)
        entry.reason = reason or entry.reason
        return result

    def _verdict(self, call: Call) -> tuple[Call, _Verdict]:
        """Judges the call if its form is new, which may add to what the call must watch."""
        with _judging:
            if (verdict := self._forms.get(self._form_of(call))) is None:
                if is_capturing():  # Judging waits for the GPU.
                    raise Undecided(_WHILE_CAPTURING)
                verdict = self._judge(call := self._reads.learn(call.args, call.kwargs))
        self._recent = [(call.key, verdict), *self._recent[: _RECENT_CALLS - 1]]
        return call, verdict

    def _form_of(self, call: Call) -> object:
        """Offsets count as 0, so that decoding is not judged again at each step."""
        if self._offsets and paddle.in_dynamic_mode():
            given = [*enumerate(call.args), *call.kwargs.items()]
            values = [0 if at in self._offsets and type(x) is int else x for at, x in given]
            args, keywords = values[: len(call.args)], values[len(call.args) :]
            call = Call(self._reads, args, dict(zip(call.kwargs, keywords, strict=True)))
        return self._reads.form_of(call)

    def _judge(self, call: Call) -> _Verdict:
        verdict: _Verdict
        try:
            verdict = recipe = Judge(call).recipe(self._last)
            if not self._last:
                self._find_offsets(call, recipe)
            if not recipe.tables:  # Its answers will be shared, but never across a write.
                uncounted_writes.watch(self)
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
        for i, name in enumerate(signature.parameters):
            if only_moves_rows(code, name, data):
                self._offsets |= {name, i} if i < code.co_argcount else {name}

    def _asked(self, recipe: Recipe, call: Call) -> Tables | None:
        """The tables, shared or asked for. None leaves the call to the original."""
        share, is_small = Share(recipe, call), _is_small(call.tensors)
        if is_small:
            cost = 0 if share.tables else _COST_OF_ASKING
            self._credit = min(self._credit + len(recipe.parts) - cost, _MOST_CREDIT)
            if self._credit < 0:
                self._credit, self._to_skip = _MOST_CREDIT, _CALLS_TO_SKIP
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
    """Whether all are tensors, numbers or strings. A generator here would break the graph."""
    for x in values:
        if isinstance(x, (tuple, list)):
            if not _are_plain(x):
                return False
        elif not isinstance(x, (Tensor, int, float, str, NoneType)):
            return False
    return True


def _is_small(values: Sequence[object]) -> bool:
    """Whether the call wants no gradient, and is too small to gain from a faster kernel."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    if not tensors or (paddle.is_grad_enabled() and not all(x.stop_gradient for x in tensors)):
        return False
    return max([0, *[math.prod(shape) for x in tensors if len(shape := x.shape) > 2]]) <= _SMALL
