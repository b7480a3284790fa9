"""Finds in a function's source the operations that no trial shows, as they do nothing yet.

Examples are adding a bias that is still 0, and masking positions that have not come yet.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from types import CodeType, FrameType

from .._arguments import is_tensor
from .code import PICKS, codes_in
from .source import reads_any, tree_of
from .trials import cast, is_float


class Variables:
    """Learns which variables hold tensors and which hold data, from a trial with NaN for data."""

    def __init__(self) -> None:
        self._tensors: dict[CodeType, set[str]] = defaultdict(set)
        self._data: dict[CodeType, set[str]] = defaultdict(set)

    def note(self, frame: FrameType) -> None:
        for name, value in frame.f_locals.items():
            for x in filter(is_tensor, value if type(value) in (tuple, list) else [value]):
                self._tensors[frame.f_code].add(name)
                real = x.real() if x.is_complex() else x
                if is_float(real) and 0 not in x.shape and cast(real, "float32").isnan().any():
                    self._data[frame.f_code].add(name)

    def objection(self, needs_source: bool) -> str | None:
        for code in [x for x in self._tensors if x.co_name.isidentifier()]:
            if (tree := tree_of(code)) is None:
                if needs_source:
                    return f"the source of {code.co_name} cannot be read"
                continue
            tensors, data = (
                {name for inner in codes_in(code) for name in found[inner]}
                for found in (self._tensors, self._data)
            )
            for node in ast.walk(tree):
                if _may_be_nonlinear(node, tensors, data):
                    return f"`{ast.unparse(node)}` may make it more than a rotation for some values"
        return None


def _may_be_nonlinear(node: ast.AST, tensors: set[str], data: set[str]) -> bool:
    match node:
        case ast.BinOp(ast.List() | ast.Tuple()) | ast.BinOp(right=ast.List() | ast.Tuple()):
            return False
        case (
            ast.BinOp(a, ast.Add() | ast.Sub(), b)
            | ast.AugAssign(a, ast.Add() | ast.Sub(), b)
            | ast.Call(ast.Attribute(attr="add" | "subtract"), [a, b])
            | ast.Call(ast.Attribute(a, "add" | "subtract"), [b])
        ):
            return reads_any(a, data) != reads_any(b, data)
        case ast.Compare(ops=[op, *_]) if not isinstance(op, (ast.Is, ast.IsNot)):
            return reads_any(node, tensors)
        case ast.BinOp(op=ast.FloorDiv() | ast.Mod()):
            return reads_any(node, tensors)
        case ast.Call(ast.Attribute(attr=name)) if name in PICKS:
            return reads_any(node, tensors)
    return False
