"""Lets the layers of one step share the tables that the first of them has asked for."""

from __future__ import annotations

import sys
from collections import deque
from types import FrameType
from typing import Any

import paddle

from .._compat.devices import is_capturing
from .reads import Call
from .recipes import Recipe, Tables
from .trials import is_trial

_NAME = "<fused_rope_paddle>"
_KEPT = 4  # q and k, in two kinds of layer.
_writes = [0]


def count_write() -> None:
    _writes[0] += not is_trial.get()


def _answers() -> deque[Any] | None:
    """Among the locals of the outermost `forward`, so that they go when the step ends."""
    frame: FrameType | None = sys._getframe()
    step = None
    while frame:
        step = frame if frame.f_code.co_name == "forward" else step
        frame = frame.f_back
    return step.f_locals.setdefault(_NAME, deque(maxlen=_KEPT)) if step else None


class Share:
    """`tables` are those of an earlier call that differed only in its data, or None."""

    def __init__(self, recipe: Recipe, call: Call) -> None:
        is_safe = paddle.in_dynamic_mode() and not recipe.changes_state and not is_capturing()
        self._answers = _answers() if is_safe else None
        self.tables: Tables | None = None
        if self._answers is not None:
            data = [part.index for part in recipe.parts]
            self._tensors = [x for i, x in enumerate(call.tensors) if i not in data]
            states = [
                (id(x), x.inplace_version, x.data_ptr(), x.stop_gradient) for x in self._tensors
            ]
            self._key = id(recipe), states, _writes[0], paddle.is_grad_enabled(), call.key
            self.tables = next((x[1] for x in self._answers if x[0] == self._key), None)

    def keep(self, tables: Tables) -> None:
        # Asking for tables that want a gradient saves tensors, which recompute must see each time.
        if self._answers is not None and all(cos.stop_gradient for cos, _ in tables):
            self._answers.append((self._key, tables, self._tensors))
