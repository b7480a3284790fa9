"""Lets the layers of one step share the tables that the first of them has asked for."""

from __future__ import annotations

import sys
from collections import deque
from types import FrameType
from typing import Any

import paddle

from .._compat.devices import is_capturing
from .._compat.writes import UncountedWrites, contents_of
from .reads import Call
from .recipes import Recipe, Tables
from .trials import is_trial

_NAME = "<fused_rope_paddle>"
_MOST_ANSWERS = 4  # For q and k, in two kinds of layer.
uncounted_writes = UncountedWrites(is_exempt=is_trial.get)


def _answers() -> deque[Any] | None:
    """This step's tables. They live among the outermost `forward`'s locals, and end with it."""
    frame: FrameType | None = sys._getframe()
    step = None
    while frame:
        step = frame if frame.f_code.co_name == "forward" else step
        frame = frame.f_back
    return step.f_locals.setdefault(_NAME, deque(maxlen=_MOST_ANSWERS)) if step else None


class Share:
    """`tables` are those of an earlier call that differed only in its data, or None."""

    def __init__(self, recipe: Recipe, call: Call) -> None:
        is_safe = paddle.in_dynamic_mode() and not recipe.changes_state and not is_capturing()
        self._answers = _answers() if is_safe else None
        self.tables: Tables | None = None
        if self._answers is not None:
            data = [part.index for part in recipe.parts]
            self._tensors = [x for i, x in enumerate(call.tensors) if i not in data]
            contents = contents_of(self._tensors), uncounted_writes.count
            self._key = id(recipe), contents, paddle.is_grad_enabled(), call.key
            self.tables = next((x[1] for x in self._answers if x[0] == self._key), None)

    def keep(self, tables: Tables) -> None:
        # Tables with a gradient are not shared: recompute needs each run to save the same tensors.
        if self._answers is not None and all(cos.stop_gradient for cos, _ in tables):
            self._answers.append((self._key, tables, self._tensors))  # No id may be reused.
