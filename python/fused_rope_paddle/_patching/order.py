"""Tells from a caller's source whether it could notice the order in memory of a rotation's results.

Attention transposes q and k back, and then copies them unless they have kept their inputs' order.
"""

from __future__ import annotations

import ast
import functools
from types import CodeType, FrameType, FunctionType
from typing import Any

from .code import is_model_code, locals_of
from .source import SIZES, are_names, arguments_of, items_of, names_in, statements_after, tree_of

# Operations whose result may keep its input's order, and those whose result cannot show it.
_VIEWS = {"transpose", "reshape", "flatten", "unsqueeze", "squeeze", "expand", "tile"}
_VIEWS |= {"astype", "cast"}
_BLIND = {"matmul", "concat", "cat", "contiguous"}
_BLIND |= {"scaled_dot_product_attention", "flash_attention", "flashmask_attention"}
_OPERATORS = ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp
_GROUPS = ast.Tuple, ast.List, ast.Slice, ast.keyword
_LOOKUPS = ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load
_PLAIN_INDICES = {ast.Slice, ast.Constant, ast.UnaryOp}
_MEANS_EQUAL = {ast.Is: True, ast.Eq: True, ast.IsNot: False, ast.NotEq: False}
_UNKNOWN = object()


class _CouldTell(Exception):
    """The code uses a reordered tensor in a way that might depend on its strides."""


class _Flow:
    """Follows the variables in `reordered`, whose strides would change, through a function."""

    def __init__(
        self, scope: dict[str, Any], values: dict[str, Any], reordered: set[str], depth: int = 0
    ) -> None:
        self.scope, self.values, self.reordered, self.depth = scope, values, reordered, depth
        self.aliases: dict[
            str, ast.expr | None
        ] = {}  # Each variable assigned so far, and from what.
        self.asked: list[tuple[CodeType, object]] = []  # The lookups that the verdict rests on.
        self.returns_them = False

    def value_of(self, node: ast.expr) -> Any:
        """Evaluates a chain of names, attributes and subscripts. Anything else is unknown."""
        if isinstance(node, ast.Name) and node.id in self.aliases:
            alias = self.aliases[node.id]
            return self.value_of(alias) if alias else _UNKNOWN
        is_lookup = all(isinstance(x, _LOOKUPS) for x in ast.walk(node))
        if not is_lookup or names_in(node) & self.aliases.keys():
            return _UNKNOWN
        question = compile(ast.Expression(node), "<order>", "eval")
        self.asked.append((question, answer := _answer(question, self.scope, self.values)))
        return answer

    def decide(self, test: ast.expr) -> bool | None:
        """The outcome of a test like `cache is None` or `config.attention != "sdpa"`, if known."""
        match test:
            case ast.Compare(left, [op], [ast.Constant(None | str() as right)]):
                if type(op) in _MEANS_EQUAL and (value := self.value_of(left)) is not _UNKNOWN:
                    return bool(value == right) == _MEANS_EQUAL[type(op)]
        return None

    def run(self, body: list[ast.stmt], is_certain: bool = True) -> None:
        for statement in body:
            match statement:
                case ast.If(test, first, second) if (holds := self.decide(test)) is not None:
                    self.run(first if holds else second, is_certain)
                case ast.If(test, first, second):
                    self.follow(test)
                    self.run([*first, *second], False)
                case ast.Assign([to], value) | ast.AnnAssign(to, _, value) if value and are_names(
                    to
                ):
                    names = names_in(to)
                    if self.follow(value):
                        self.reordered = self.reordered | names
                    elif is_certain:
                        self.reordered = self.reordered - names
                    is_known = is_certain and type(to) is ast.Name and not names & names_in(value)
                    self.aliases |= dict.fromkeys(names, value if is_known else None)
                case ast.Return(ast.expr() as value) if self.depth:
                    self.returns_them |= self.follow(value)
                case _ if any(map(self.follow, ast.iter_child_nodes(statement))):
                    raise _CouldTell
                case _:
                    self.aliases |= dict.fromkeys(names_in(statement) - self.scope.keys())

    def follow(self, node: Any) -> bool:
        """Whether an expression's value may be reordered too."""
        if not names_in(node) & self.reordered:
            return False
        match node:
            case ast.Name():
                return True
            case ast.Attribute(value, name) if name in SIZES:
                return self.follow(value) and False
            case ast.Subscript(value, index) if not self.follow(index):
                if {*map(type, items_of(index))} <= _PLAIN_INDICES:
                    return self.follow(value)
            case ast.Call(ast.Attribute(value, name)) if self.follow(value):
                if name not in _VIEWS | _BLIND:
                    raise _CouldTell
                return any([*map(self.follow, [*node.args, *node.keywords])]) or name in _VIEWS
            case ast.Call():
                return self.follow_call(node)
            case _ if isinstance(node, _OPERATORS + _GROUPS):
                return any([*map(self.follow, ast.iter_child_nodes(node))])
        raise _CouldTell

    def follow_call(self, call: ast.Call) -> bool:
        """Follows reordered arguments into the source of the function that gets them."""
        arguments = arguments_of(call)
        reordered = {place for place, x in arguments if self.follow(x)}
        if not reordered:
            return False
        function = self.value_of(call.func)
        has_code = type(function) is FunctionType
        is_paddles = not has_code or not is_model_code(function)
        if is_paddles and getattr(function, "__name__", "").lstrip("_") in _BLIND:
            return False
        tree = tree_of(function.__code__) if has_code and self.depth < 4 else None
        if not tree or tree.args.posonlyargs or tree.args.vararg or None in reordered:
            raise _CouldTell
        code, parameters = function.__code__, [x.arg for x in tree.args.args]
        given = {parameters[x] if isinstance(x, int) else x: x in reordered for x, _ in arguments}
        inside = {str(name) for name, is_reordered in given.items() if is_reordered}
        if not inside <= {*parameters}:
            raise _CouldTell
        values = dict.fromkeys([*code.co_varnames, *code.co_cellvars, *code.co_freevars], _UNKNOWN)
        if None not in given and not any(isinstance(x, ast.Starred) for x in call.args):
            defaults = zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)
            values |= {name: x for name, x in defaults if name not in given}
        inner = _Flow(function.__globals__, values, inside, self.depth + 1)
        inner.run(tree.body)
        return inner.returns_them


def _answer(question: CodeType, scope: dict[str, Any], values: dict[str, Any]) -> object:
    """Keeps only None, strings and functions: a cached verdict must not keep tensors alive."""
    try:
        value = eval(question, scope, values)
    except (AttributeError, LookupError, NameError, TypeError):
        return _UNKNOWN
    return value if value is None or type(value) in (str, FunctionType, type(len)) else _UNKNOWN


@functools.lru_cache(64)
def _verdicts(code: CodeType, line: int) -> list[tuple[list[tuple[CodeType, object]], bool]]:
    """The list in which the last few verdicts for one call site are kept."""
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
                verdict = are_names(target)
            except _CouldTell:
                pass
    verdicts[:] = [(flow.asked, verdict), *verdicts[:7]]
    return verdict
