"""What a function's source shows, without running it."""

from __future__ import annotations

import ast
import functools
import inspect
from types import CodeType

SIZES = {"shape", "ndim", "dtype", "place"}


@functools.lru_cache(256)
def _tree_at(code: CodeType, file: str) -> ast.FunctionDef | None:
    try:
        lines, first = inspect.getsourcelines(code)
        opening = ["if 1:\n"] if lines[0][0].isspace() else []  # A method must be in a block.
        module = ast.parse("".join([*"\n" * (first - 1 - len(opening)), *opening, *lines]))
    except (OSError, SyntaxError):  # It has no file, or is a lambda within a line.
        return None
    functions = (x for x in ast.walk(module) if isinstance(x, ast.FunctionDef))
    return next((x for x in functions if x.name == code.co_name), None)


def tree_of(code: CodeType) -> ast.FunctionDef | None:
    """A function's parsed source. Code objects of different files can be equal as cache keys."""
    return _tree_at(code, code.co_filename)


def names_in(*nodes: ast.AST) -> set[str]:
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}


def items_of(node: ast.expr) -> list[ast.expr]:
    """The elements of a tuple or list, or else the expression itself."""
    return getattr(node, "elts", [node])


def arguments_of(call: ast.Call) -> list[tuple[int | str | None, ast.expr]]:
    """Each with its position or its keyword, or with None if it follows `**`."""
    return [*enumerate(call.args), *((x.arg, x.value) for x in call.keywords)]


def are_names(target: ast.expr) -> bool:
    return all(type(x) is ast.Name for x in items_of(target))


def reads_any(node: ast.AST, tensors: set[str]) -> bool:
    """Whether it uses the values of one of these variables, and not only its size or kind."""
    match node:
        case ast.Attribute(attr=name) if name in SIZES | {"size", "dim", "numel"}:
            return False
        case ast.Call(ast.Name("len" | "isinstance")):
            return False
        case ast.Name(name):
            return name in tensors
    return any(reads_any(x, tensors) for x in ast.iter_child_nodes(node))


def statements_after(body: list[ast.stmt], line: int) -> list[ast.stmt] | None:
    """The assignment at this line and all that may follow it. None in any block but an `if`."""
    for i, statement in enumerate(body):
        if statement.lineno <= line <= (statement.end_lineno or 0):
            if isinstance(statement, ast.Assign):
                return body[i:]
            if isinstance(statement, ast.If):
                blocks = statement.body, statement.orelse
                inner = next(filter(None, (statements_after(x, line) for x in blocks)), None)
                return inner and inner + body[i + 1 :]
    return None


def branches_on_arithmetic(code: CodeType) -> bool:
    """As in `if length % 8 == 0`, which holds at sizes that appear nowhere in the code."""

    def computes(node: ast.AST) -> bool:
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.Attribute():
                return False
        is_one = isinstance(node, ast.BinOp) or getattr(node, "id", None) in computed
        return is_one or any(map(computes, ast.iter_child_nodes(node)))

    computed: set[str] = set()
    nodes = [*ast.walk(tree_of(code) or ast.Pass())]
    for node in nodes:
        if isinstance(node, ast.Assign) and computes(node.value):
            computed |= names_in(*node.targets)
    return any(computes(x.test) for x in nodes if isinstance(x, (ast.If, ast.IfExp, ast.While)))


def only_moves_rows(code: CodeType, name: str, data: set[str]) -> bool:
    """Whether a parameter is used only as in `table[name : name + n]` or `arange(n) + name`."""
    if (tree := tree_of(code)) is None:
        return False
    steps = [x for x in ast.walk(tree) if isinstance(x, (ast.stmt, ast.comprehension))][1:]
    for step in steps * len(tree.body):  # What is assigned from data is data, also in a loop.
        if reads_any(step, data):
            stores = (x for x in ast.walk(step) if isinstance(getattr(x, "ctx", 0), ast.Store))
            data = data | names_in(*stores) | {x.arg for x in ast.walk(step) if type(x) is ast.arg}

    def has_it(node: ast.AST | None) -> bool:
        return node is not None and name in names_in(node)

    def is_harmless(node: ast.AST) -> bool:
        match node:
            case ast.Subscript(table, rows) if not reads_any(table, data) and not has_it(table):
                return all(
                    type(x) is ast.Slice and has_it(x.lower) and has_it(x.upper)
                    for x in filter(has_it, items_of(rows))
                )
            case ast.Call(f) | ast.BinOp(ast.Call(f)) if getattr(f, "attr", "") == "arange":
                return True
            case ast.Name(other):
                return other != name
        return all(map(is_harmless, ast.iter_child_nodes(node)))

    return is_harmless(tree)
