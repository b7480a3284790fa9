"""What a function's bytecode and source show, without running it."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .._compat.layers import is_layer_call

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = {"paddle", "numpy", "einops", _PACKAGE, *sys.stdlib_module_names}
PICKS = {"min", "max", "minimum", "maximum", "clip", "clamp", "where", "masked_fill"}
SIZES = {"shape", "ndim", "dtype", "place"}
_ROUNDS = {"int", "round", "math", "floor", "ceil", "divmod"}
_OPERATORS_OF_3_10 = {"MULTIPLY": "*", "ADD": "+", "SUBTRACT": "-", "FLOOR_DIVIDE": "//"}
_OPERATORS_OF_3_10 |= {"TRUE_DIVIDE": "/", "MODULO": "%", "POWER": "**", "RSHIFT": ">>"}


class Facts(NamedTuple):
    """Of a function's own code, with its lambdas and comprehensions."""

    names: frozenset[str]  # Globals and attributes.
    globals: frozenset[str]
    constants: tuple[object, ...]
    operators: tuple[str, ...]
    has_thresholds: bool  # It could change its ways at any size.
    has_steps: bool  # It could turn a size into a factor that is 1 for small ones.
    reads_lengths: bool  # Any size but that of a last dimension.
    of_self: frozenset[str]  # The attributes that it reads there.


def is_model_module(name: object) -> bool:
    return str(name).partition(".")[0] not in _LIBRARIES


def is_model_code(definition: FunctionType | type) -> bool:
    module = getattr(definition, "__module__", "builtins")
    if module == "builtins" and isinstance(definition, type):  # Or it was defined in an exec().
        return any(isinstance(x, FunctionType) for x in vars(definition).values())
    return is_model_module(module)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@functools.lru_cache(4096)
def facts_of(code: CodeType) -> Facts:
    instructions = [x for inner in codes_in(code) for x in dis.get_instructions(inner)]
    operators, pairs = [], [*itertools.pairwise(instructions)]
    for before, x in pairs:
        if x.opname in ("BINARY_OP", "COMPARE_OP"):
            symbol = x.argval if x.opname == "COMPARE_OP" else x.argrepr.removesuffix("=")
        else:
            symbol = _OPERATORS_OF_3_10.get(x.opname.partition("_")[2], x.opname)
        operators.append("halve" if symbol == "//" and before.argval == 2 else symbol)
    names = frozenset(name for inner in codes_in(code) for name in inner.co_names)
    constants = [x.argval for x in instructions if "CONST" in x.opname]
    constants += [item for x in constants if isinstance(x, (tuple, frozenset)) for item in x]
    return Facts(
        names,
        frozenset(x.argval for x in instructions if x.opname.endswith("_GLOBAL")),
        tuple(constants),
        tuple(operators),
        bool(PICKS & names or {"<", "<=", ">", ">="} & {*operators}),
        bool(_ROUNDS & names or {"/", "//", "%", "**", ">>"} & {*operators}),
        bool({"size", "numel", "len"} & names)
        or any(x.argval == "shape" and after.argval != -1 for x, after in pairs),
        frozenset(str(x.argval) for y, x in pairs if y.argval == "self" and "LOAD" in y.opname),
    )


@functools.lru_cache(256)
def _tree_at(code: CodeType, file: str) -> ast.FunctionDef | None:
    try:
        lines, first = inspect.getsourcelines(code)
        is_indented = lines[0][0].isspace()
        module = ast.parse(
            "\n" * (first - 1 - is_indented) + "if 1:\n" * is_indented + "".join(lines)
        )
    except (OSError, SyntaxError):  # It has no file, or is a lambda within a line.
        return None
    functions = (x for x in ast.walk(module) if isinstance(x, ast.FunctionDef))
    return next((x for x in functions if x.name == code.co_name), None)


def tree_of(code: CodeType) -> ast.FunctionDef | None:
    """Its source, with the file's line numbers."""
    return _tree_at(code, code.co_filename)


def names_in(*nodes: ast.AST) -> set[str]:
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}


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
    """The one at this line, and all that may run after it. None inside any block but an `if`."""
    for i, statement in enumerate(body):
        if statement.lineno <= line <= (statement.end_lineno or 0):
            if isinstance(statement, ast.Assign):
                return body[i:]
            if isinstance(statement, ast.If):
                blocks = statement.body, statement.orelse
                inner = next(filter(None, (statements_after(x, line) for x in blocks)), None)
                return inner and inner + body[i + 1 :]
    return None


def calling_frame() -> FrameType:
    """The nearest that is not this package's, nor Paddle's way into a layer."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(f"{_PACKAGE}.") or is_layer_call(frame)
    ):
        frame = frame.f_back
    return frame


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps this copy, and with it tensors that it has dropped."""
    found = dict(snapshot := frame.f_locals)
    if type(snapshot) is dict and snapshot is not frame.f_globals:
        for name in frame.f_code.co_varnames:
            snapshot.pop(name, None)
    return found


def branches_on_arithmetic(code: CodeType) -> bool:
    """As in `if length % 8 == 0`, which no number in the code gives away."""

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

    for _ in tree.body:  # What is made of the data is data, in whatever order it is written.
        for x in ast.walk(tree):
            if (
                isinstance(x, (ast.stmt, ast.comprehension))
                and x is not tree
                and reads_any(x, data)
            ):
                stores = (y for y in ast.walk(x) if isinstance(getattr(y, "ctx", 0), ast.Store))
                data = data | names_in(*stores) | {y.arg for y in ast.walk(x) if type(y) is ast.arg}

    def is_harmless(node: ast.AST) -> bool:
        match node:
            case ast.Subscript(table, rows) if not reads_any(table, data) and name not in names_in(
                table
            ):
                return all(
                    name not in names_in(x)
                    or (
                        type(x) is ast.Slice
                        and all(y and name in names_in(y) for y in (x.lower, x.upper))
                    )
                    for x in getattr(rows, "elts", [rows])
                )
            case ast.Call(ast.Attribute(attr="arange")) | ast.BinOp(
                ast.Call(ast.Attribute(attr="arange"))
            ):
                return True
        return getattr(node, "id", None) != name and all(
            map(is_harmless, ast.iter_child_nodes(node))
        )

    return is_harmless(tree)
