"""Finds in a layer's source the norms whose results nothing but a rotation reads."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from .report import Refusal
from .source import are_names, arguments_of, items_of, names_in, statements_after, tree_of

QK_NORM = re.compile(r"(q|k|query|key)_?(layer_?)?norm|norm_(q|k)")
_IN_PLACE = re.compile(r"[a-z]_$|set_value")


class Site(NamedTuple):
    """Where a norm is called."""

    attribute: str
    lines: range
    rotation: str  # The global function that gets the result,
    argument: int | str  # as this argument.
    ranks: frozenset[int]  # Each ndim for which the transposes on the way keep head_dim last.


def sites_in(code: CodeType) -> list[Site]:
    """Raises a Refusal if one of the norms' results could be read by anything else."""
    if (tree := tree_of(code)) is None:
        raise Refusal("the layer's source cannot be read")
    calls = [x for x in ast.walk(tree) if _norm_called_by(x)]
    return [_site(tree, code, call) for call in calls if isinstance(call, ast.Call)]


def _norm_called_by(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [_], []) if QK_NORM.fullmatch(name):
            return name
    return None


def _assignments(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr]]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            yield from zip(targets, values, strict=True)
        case ast.Assign([target], value):
            yield target, value


def _under_transposes(node: ast.expr) -> tuple[ast.expr, set[int]]:
    """The `x` of `x.transpose(...)`, and each ndim for which its last dimension stays last."""
    match node:
        case ast.Call(ast.Attribute(inner, "transpose"), arguments, keywords):
            try:
                dims = [ast.literal_eval(x) for x in [*arguments, *(x.value for x in keywords)]]
            except ValueError:
                return node, set()
            inner, ranks = _under_transposes(inner)
            if len(dims) == 2:  # As in PyTorch: the two are swapped.
                return inner, {n for n in ranks if n - 1 not in (dims[0] % n, dims[1] % n)}
            order = dims[0] if len(dims) == 1 else dims
            return inner, {n for n in ranks if len(order) == n and order[-1] % n == n - 1}
    return node, {3, 4}


def _site(tree: ast.FunctionDef, code: CodeType, call: ast.Call) -> Site:
    attribute = str(_norm_called_by(call))
    refusal = Refusal(f"the result of {attribute} does not go only to a rotation in {code.co_name}")
    first, *rest = statements_after(tree.body, call.lineno) or [ast.Pass()]
    chains = [(target, *_under_transposes(value)) for target, value in _assignments(first)]
    target, _, ranks = next((x for x in chains if x[1] is call), (None, None, set()))
    name = target.id if isinstance(target, ast.Name) else None
    if name is None or name in code.co_cellvars or "locals" in code.co_names:
        raise refusal
    for i, statement in enumerate(rest):
        uses = [x for x in ast.walk(statement) if isinstance(x, ast.Name) and x.id == name]
        match statement:
            case ast.Assign([results], ast.Call(ast.Name(rotation), args) as taker) if uses:
                places = [place for place, x in arguments_of(taker) if x in uses]
                reads = [x for x in uses if isinstance(x.ctx, ast.Load)]
                is_rebound = any(getattr(x, "id", "") == name for x in items_of(results))
                # An earlier call of the rotation would take this norm for its own.
                taken = {*code.co_varnames, *code.co_freevars, *names_in(*rest[:i])}
                if (
                    len(places) == len(reads) == 1
                    and places[0] is not None
                    and not any(isinstance(x, ast.Starred) for x in args)
                    and (is_rebound or name not in names_in(*rest[i + 1 :]))
                    and rotation not in taken
                ):
                    lines = range(call.lineno, (call.end_lineno or 0) + 1)
                    return Site(attribute, lines, rotation, places[0], frozenset(ranks))
                raise refusal
        for target, value in _assignments(statement):
            inner, kept = _under_transposes(value)
            if getattr(target, "id", "") == getattr(inner, "id", "") == name:
                ranks, uses = ranks & kept, [x for x in uses if x not in (target, inner)]
        if uses or not _is_harmless(statement):
            raise refusal
    raise refusal


def _is_harmless(statement: ast.stmt) -> bool:
    """Whether it can neither return nor write to the norm's input, which is now read later."""
    if isinstance(statement, ast.If):
        return all(map(_is_harmless, [*statement.body, *statement.orelse]))
    targets = [target for target, _ in _assignments(statement)]
    in_place = any(_IN_PLACE.search(getattr(x, "attr", "")) for x in ast.walk(statement))
    return bool(targets) and all(map(are_names, targets)) and not in_place
