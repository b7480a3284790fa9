"""Tells from a caller's source whether it could notice the order in memory of a rotation's results.

Attention transposes q and k back, and then copies them unless they have kept their inputs' order.
"""

from __future__ import annotations

import ast
import functools
from types import CodeType, FrameType, FunctionType
from typing import Any

from .code import SIZES, is_model_code, locals_of, names_in, statements_after, tree_of

_VIEWS = {
    "transpose",
    "reshape",
    "flatten",
    "unsqueeze",
    "squeeze",
    "expand",
    "tile",
    "astype",
    "cast",
}
_BLIND = {
    "matmul",
    "concat",
    "cat",
    "contiguous",
    "scaled_dot_product_attention",
    "flash_attention",
}
_BLIND |= {"flashmask_attention"}
_UNKNOWN = object()


class _CouldTell(Exception):
    pass


class _Flow:
    """Follows the variables in `reordered` through a function. Raises at a use that may tell."""

    def __init__(
        self, scope: dict[str, Any], values: dict[str, Any], reordered: set[str], depth: int = 0
    ) -> None:
        self.scope, self.values, self.reordered, self.depth = scope, values, reordered, depth
        self.aliases: dict[str, ast.expr | None] = {}  # What has been assigned, if it is known.
        self.asked: list[tuple[CodeType, object]] = []  # All that the verdict rests on.
        self.returns_them = False

    def value_of(self, node: ast.expr) -> Any:
        """Of a chain of names, attributes and subscripts."""
        if isinstance(node, ast.Name) and node.id in self.aliases:
            alias = self.aliases[node.id]
            return self.value_of(alias) if alias else _UNKNOWN
        parts = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)
        if names_in(node) & self.aliases.keys() or not all(
            isinstance(x, parts) for x in ast.walk(node)
        ):
            return _UNKNOWN
        question = compile(ast.Expression(node), "<order>", "eval")
        self.asked.append((question, answer := _answer(question, self.scope, self.values)))
        return answer

    def decide(self, test: ast.expr) -> bool | None:
        """As in `cache is None` and `config.attention != "sdpa"`."""
        match test:
            case ast.Compare(
                left,
                [ast.Is() | ast.Eq() | ast.IsNot() | ast.NotEq() as op],
                [ast.Constant(None | str() as right)],
            ) if (value := self.value_of(left)) is not _UNKNOWN:
                return bool(value == right) == isinstance(op, (ast.Is, ast.Eq))
        return None

    def run(self, body: list[ast.stmt], is_certain: bool = True) -> None:
        for statement in body:
            match statement:
                case ast.If(test, first, second) if (holds := self.decide(test)) is not None:
                    self.run(first if holds else second, is_certain)
                case ast.If(test, first, second):
                    self.follow(test)
                    self.run([*first, *second], False)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if value and all(
                    type(x) is ast.Name for x in getattr(target, "elts", [target])
                ):
                    names = names_in(target)
                    self.reordered = (
                        self.reordered | names
                        if self.follow(value)
                        else self.reordered - (names if is_certain else set())
                    )
                    is_known = (
                        is_certain and type(target) is ast.Name and not names & names_in(value)
                    )
                    self.aliases |= dict.fromkeys(names, value if is_known else None)
                case ast.Return(ast.expr() as value) if self.depth:
                    self.returns_them |= self.follow(value)
                case _ if any(map(self.follow, ast.iter_child_nodes(statement))):
                    raise _CouldTell
                case _:
                    self.aliases |= dict.fromkeys(names_in(statement) - self.scope.keys())

    def follow(self, node: Any) -> bool:
        """Whether an expression's value may have the order too."""
        if not names_in(node) & self.reordered:
            return False
        match node:
            case ast.Name():
                return True
            case ast.Attribute(value, name) if name in SIZES:
                return self.follow(value) and False
            case ast.Subscript(value, index) if not self.follow(index) and all(
                type(x) in (ast.Slice, ast.Constant, ast.UnaryOp)
                for x in getattr(index, "elts", [index])
            ):
                return self.follow(value)
            case ast.Call(ast.Attribute(value, name)) if self.follow(value):
                if name not in _VIEWS | _BLIND:
                    raise _CouldTell
                return any([*map(self.follow, [*node.args, *node.keywords])]) or name in _VIEWS
            case ast.Call():
                return self.follow_call(node)
            case (
                ast.BinOp()
                | ast.UnaryOp()
                | ast.BoolOp()
                | ast.Compare()
                | ast.IfExp()
                | ast.Tuple()
                | ast.List()
                | ast.Slice()
                | ast.keyword()
            ):
                return any([*map(self.follow, ast.iter_child_nodes(node))])
        raise _CouldTell

    def follow_call(self, call: ast.Call) -> bool:
        arguments = [(i, x) for i, x in enumerate(call.args)] + [
            (x.arg, x.value) for x in call.keywords
        ]
        reordered = {place for place, x in arguments if self.follow(x)}
        if not reordered:
            return False
        function = self.value_of(call.func)
        is_paddles = type(function) is not FunctionType or not is_model_code(function)
        if is_paddles and getattr(function, "__name__", "").lstrip("_") in _BLIND:
            return False
        tree = (
            tree_of(function.__code__)
            if type(function) is FunctionType and self.depth < 4
            else None
        )
        if not tree or tree.args.posonlyargs or tree.args.vararg or None in reordered:
            raise _CouldTell
        parameters = [x.arg for x in tree.args.args]
        given = {parameters[x] if isinstance(x, int) else x: x in reordered for x, _ in arguments}
        if not {name for name, x in given.items() if x} <= {*parameters}:
            raise _CouldTell
        code = function.__code__
        values: dict[str, Any] = dict.fromkeys(
            [*code.co_varnames, *code.co_cellvars, *code.co_freevars], _UNKNOWN
        )
        if None not in given and not any(isinstance(x, ast.Starred) for x in call.args):
            defaults = zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)
            values |= {name: x for name, x in defaults if name not in given}
        inner = _Flow(
            function.__globals__,
            values,
            {str(name) for name, x in given.items() if x},
            self.depth + 1,
        )
        inner.run(tree.body)
        return inner.returns_them


def _answer(question: CodeType, scope: dict[str, Any], values: dict[str, Any]) -> object:
    """Only None, names and functions are of use, and nothing else may be kept alive."""
    try:
        value = eval(question, scope, values)
    except (AttributeError, LookupError, NameError, TypeError):
        return _UNKNOWN
    return value if value is None or type(value) in (str, FunctionType, type(len)) else _UNKNOWN


@functools.lru_cache(64)
def _verdicts(code: CodeType, line: int) -> list[tuple[list[tuple[CodeType, object]], bool]]:
    return []


def nothing_can_tell(caller: FrameType, rotation: object) -> bool:
    values, verdicts = locals_of(caller), _verdicts(caller.f_code, caller.f_lineno)
    for asked, verdict in verdicts:
        if all(_answer(question, caller.f_globals, values) == answer for question, answer in asked):
            return verdict
    flow, verdict, tree = _Flow(caller.f_globals, values, set()), False, tree_of(caller.f_code)
    match tree and not caller.f_code.co_cellvars and statements_after(tree.body, caller.f_lineno):
        case [ast.Assign([target], ast.Call(callee)), *rest] if flow.value_of(callee) is rotation:
            flow.reordered, flow.aliases = names_in(target), dict.fromkeys(names_in(target))
            try:
                flow.run(rest)
                verdict = all(type(x) is ast.Name for x in getattr(target, "elts", [target]))
            except _CouldTell:
                pass
    verdicts[:] = [(flow.asked, verdict), *verdicts[:7]]
    return verdict
