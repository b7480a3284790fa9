"""What a function's bytecode and frames show, without running it."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .._compat.layers import is_layer_call

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = {"paddle", "numpy", "einops", _PACKAGE, *sys.stdlib_module_names}
PICKS = {"min", "max", "minimum", "maximum", "clip", "clamp", "where", "masked_fill"}
_ROUNDS = {"int", "round", "math", "floor", "ceil", "divmod"}
_OPERATORS_OF_3_10 = {"MULTIPLY": "*", "ADD": "+", "SUBTRACT": "-", "FLOOR_DIVIDE": "//"}
_OPERATORS_OF_3_10 |= {"TRUE_DIVIDE": "/", "MODULO": "%", "POWER": "**", "RSHIFT": ">>"}


class Facts(NamedTuple):
    """What a function's bytecode shows, with that of its lambdas and comprehensions."""

    names: frozenset[str]  # Globals and attributes.
    globals: frozenset[str]
    constants: tuple[object, ...]
    operators: tuple[str, ...]
    has_thresholds: bool  # It compares or picks, so it could act otherwise from some size on.
    has_steps: bool  # It divides or rounds, so a size could give a factor that is 1 while small.
    reads_lengths: bool  # It reads a size other than that of a last dimension.
    of_self: frozenset[str]  # The attributes that it reads on `self`.


def is_model_module(name: object) -> bool:
    return str(name).partition(".")[0] not in _LIBRARIES


def is_model_code(definition: FunctionType | type) -> bool:
    module = getattr(definition, "__module__", "builtins")
    if module == "builtins" and isinstance(definition, type):  # Or made by an exec().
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


def calling_frame() -> FrameType:
    """The model's frame: the nearest that is neither ours nor part of Layer.__call__."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(f"{_PACKAGE}.") or is_layer_call(frame)
    ):
        frame = frame.f_back
    return frame


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Empties the frame's own copy of them, which before Python 3.13 would keep tensors alive."""
    found = dict(snapshot := frame.f_locals)
    if type(snapshot) is dict and snapshot is not frame.f_globals:
        for name in frame.f_code.co_varnames:
            snapshot.pop(name, None)
    return found
