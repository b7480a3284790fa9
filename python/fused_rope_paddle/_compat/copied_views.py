"""Finds the views that Paddle has made as copies, since a write to one never reaches its source.

The default to_static returns every view from a subgraph as a copy, and nothing on the tensor shows
that. So this wraps the call of a subgraph, to note those outputs. It changes no result.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.jit.sot.symbolic.compile_cache import FallbackWrapper
from paddle.jit.sot.symbolic.statement_ir import Symbol

# The functions that give a view in eager mode, by the last part of their names in a subgraph.
_VIEWS = frozenset(
    {"__getitem__", "getitem", "slice", "strided_slice", "narrow", "diagonal", "unfold", "detach"}
    | {"transpose", "permute", "moveaxis", "swapaxes", "swapdims", "matrix_transpose", "t"}
    | {"reshape", "reshape_as", "flatten", "Flatten", "unflatten", "Unflatten", "ravel"}
    | {"squeeze", "unsqueeze", "view", "view_as", "as_strided"}
    | {"split", "chunk", "unbind", "unstack", "tensor_split", "hsplit", "vsplit", "dsplit"}
)
_FLAGS = core.globals()
_copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def refuse_copied_views(names: Sequence[str], targets: Sequence[object], way_out: str) -> None:
    """Raises if a write to one of `targets` could miss the tensor that it was taken from."""
    has_views = _FLAGS["FLAGS_use_stride_kernel"]
    if has_views and not _copies:
        return
    for name, x in zip(names, targets, strict=False):
        if not isinstance(x, Tensor) or not x.is_dense():
            continue
        if any(map(x._is_shared_buffer_with, [*_copies.values()])):
            raise ValueError(
                f"{name} must not be a view that was taken inside to_static: Paddle made it a "
                f"copy, so the write would not reach the tensor that it came from. {way_out}"
            )
        if not has_views and not x.persistable:
            raise ValueError(
                f"{name} must be known not to be a slice or a transpose, which "
                "FLAGS_use_stride_kernel=0 turns into a copy: the write would not reach the tensor "
                f"that it came from. Set that flag to 1 or, if {name} is no such copy, set "
                f"{name}.persistable = True."
            )


def _install() -> None:
    call = FallbackWrapper.__call__

    @functools.wraps(call)
    def call_and_note_copies(self: Any, *arguments: Any, **keywords: Any) -> Any:
        outputs = call(self, *arguments, **keywords)
        views = vars(self).get("fused_rope_views")
        if views is None:
            views = self.fused_rope_views = _views_among_outputs(self.SIR)
        for index, source in views:
            x, known = outputs[index], (*outputs, *arguments[0])
            if not isinstance(x, Tensor) or not x.is_dense():
                continue
            if source is None or not x._is_shared_buffer_with(known[source]):
                _copies[id(x)] = x
        return outputs

    FallbackWrapper.__call__ = call_and_note_copies


def _views_among_outputs(graph: Any) -> list[tuple[int, int | None]]:
    """Each output that is a view of something that outlives the subgraph.

    Each pair is the output's index and its source's index in outputs + inputs, or None if that is a
    weight. A view of an intermediate result is left out, since nothing else can read that.
    """
    made, sources = set(), {}
    for statement in graph.statements:
        results, operands = _names(statement.outputs), _names(statement.inputs)
        made.update(results)
        if statement.name.rpartition(".")[2] in _VIEWS and operands:
            keywords = statement.inputs[1] if not statement.inputs[0] else {}
            (source, *_) = _names([keywords.get("x"), keywords.get("input")]) or operands
            sources.update({name: source for name in results if name != source})
    outputs = _names(graph.outputs)
    known = outputs + _names(graph.inputs)
    views = []
    for index, name in enumerate(outputs):
        while name in sources:
            name = sources[name]
            if name in known or name not in made:
                views.append((index, known.index(name) if name in known else None))
                break
    return views


def _names(structure: object) -> list[str]:
    return [x.name for x in paddle.utils.flatten(structure) if isinstance(x, Symbol)]


_install()
