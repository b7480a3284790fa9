"""Guesses from names whether a function is a rotation, and what each parameter is for.

A guess only decides what is tried. A wrong one fails the check, and the function is skipped.
"""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator
from inspect import Parameter
from types import FunctionType
from typing import NamedTuple

from .bindings import Binding
from .forms import Form, ListSpec, ObjectSpec, TensorSpec, is_float
from .refusals import Refusal

LOOKED_FOR = (
    "functions and methods of two or more arguments that have rope, rotary or rotate in their "
    "name, take cos and sin, or call something like rotate_half"
)
_ROTATION = re.compile(r"(?<![a-z])(rope|rotary|rotat)", re.IGNORECASE)
_COS = re.compile(r"(?<![a-z])cos(ines?)?(?![a-z])")
_SIN = re.compile(r"(?<![a-z])sin(es?)?(?![a-z])")
_ANGLES = re.compile(r"freq|angle|theta|emb")
_KEY = re.compile(r"x?k$|key")

# Batch, sequence and heads have one size in the examples, so that each serves every layout.
_DATA_SHAPES = [(3, 3, 3, 8), (3, 3, 8)]
_TABLE_SHAPES = [
    (*leading, width)
    for leading in [(3, 3), (3,), (1, 3, 1), (1, 1, 3), (3, 3, 3)]
    for width in (8, 4)
]
# Values to try for the other required parameters, by a pattern of their names.
_OTHERS: dict[str, list[object]] = {
    r"section": [ListSpec(list, (1, 1, 2))],
    r"(^|_)(ids|pos|positions?)$": [None, TensorSpec((3, 3), "int64")],
    r"unsqueeze|axis": [1],
    r"offset|start": [0],
    r"dim$": [8],
    r"^(is|use)_|interleave|neox": [False, True],
}


class Roles(NamedTuple):
    """The names of the parameters that a rotation is made of."""

    q: str
    k: str | None
    cos: str
    sin: str | None  # None if `cos` holds the angles themselves.


class Places(NamedTuple):
    """Where those parameters are among the arguments of a call."""

    q: int
    k: int | None
    cos: int
    sin: int | None


def signature_of(function: FunctionType, name: str) -> inspect.Signature:
    """Sees through a decorator that hides it, if that holds a function of the same name."""
    if function.__name__ != name:
        for inner in (Binding(cell).get() for cell in function.__closure__ or ()):
            if isinstance(inner, FunctionType) and inner.__name__ == name:
                return inspect.signature(inner)
    # What it wraps may be written in C, and have no signature.
    is_python = isinstance(inspect.unwrap(function), FunctionType)
    return inspect.signature(function, follow_wrapped=is_python)


def receiver_of(signature: inspect.Signature) -> str | None:
    first = next(iter(signature.parameters), None)
    return first if first in ("self", "cls") else None


def might_rotate(function: FunctionType, name: str, signature: inspect.Signature) -> bool:
    tensors = _tensor_parameters(signature)
    if len(tensors) < 2:
        return False
    takes_tables = all(any(map(pattern.search, tensors)) for pattern in (_COS, _SIN))
    return takes_tables or _mentions_rotating(function, name)


def only_passes_tables_on(function: FunctionType, name: str) -> bool:
    """Such as an attention layer's forward(x, cos, sin), which is not worth reporting."""
    class_and_method = function.__qualname__.rpartition("<locals>")[2].lower()
    is_rotary_layer = "rotary" in class_and_method or "rope" in class_and_method
    return name == "forward" and not is_rotary_layer and not _mentions_rotating(function, name)


def guess_roles(signature: inspect.Signature) -> Roles:
    tensors = _tensor_parameters(signature)
    tables = [x for pattern in (_COS, _SIN) for x in tensors if pattern.search(x)]
    if len(set(tables)) != 2:
        only_angles = len(tensors) == 2 or (len(tensors) == 3 and _ANGLES.search(tensors[-1]))
        tables = tensors[-1:] if only_angles else tensors[-2:]
    data = [x for x in tensors if x not in tables]
    if len(data) not in (1, 2):
        raise Refusal(f"its parameters ({', '.join(tensors)}) are not q, k and their tables")
    q, k, *_ = [*data, None]
    cos, sin, *_ = [*tables, None]
    return Roles(q, k, cos, sin)


def places_in(form: Form, signature: inspect.Signature, roles: Roles) -> Places:
    args, kwargs = form.split(range(len(form.arguments)))
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise Refusal(f"the arguments do not fit its signature: {error}") from error
    places = {x: i for x, i in given.items() if x in roles and is_float(form.arguments[i])}
    for name in (roles.q, roles.cos, roles.sin):
        if name and name not in places:
            raise Refusal(f"{name} is not a floating-point tensor")
    k, sin = (places.get(name) if name else None for name in (roles.k, roles.sin))
    return Places(places[roles.q], k, places[roles.cos], sin)


def example_forms(signature: inspect.Signature, roles: Roles, owner: type) -> Iterator[Form]:
    """Calls that a rotation with this signature might accept. `owner` is the class of `self`."""
    others = {
        name: _values_to_try(name)
        for name, parameter in signature.parameters.items()
        if _is_required(parameter) and name not in roles
    }
    if receiver := receiver_of(signature):
        others[receiver] = [ObjectSpec(owner)]
    choices = _DATA_SHAPES, _TABLE_SHAPES, itertools.product(*others.values())
    for data, table, rest in itertools.product(*choices):
        shapes = zip(roles, (data, data, table, table), strict=True)
        named: dict[str, object] = {x: TensorSpec(shape, "float32") for x, shape in shapes if x}
        named.update(zip(others, rest, strict=True))
        call = inspect.BoundArguments(signature, named)
        yield Form((*call.args, *call.kwargs.values()), tuple(call.kwargs))


def _mentions_rotating(function: FunctionType, name: str) -> bool:
    code = function.__code__
    calls_helper = any("rotate_" in x for x in (*code.co_names, *code.co_freevars))
    return calls_helper or bool(_ROTATION.search(f"{name} {function.__name__}"))


def _tensor_parameters(signature: inspect.Signature) -> list[str]:
    return [
        name
        for name, parameter in signature.parameters.items()
        if name != receiver_of(signature)
        if _COS.search(name)
        or _SIN.search(name)
        or (parameter.default is None and _KEY.match(name))
        or (_is_required(parameter) and not _values_to_try(name))
    ]


def _is_required(parameter: Parameter) -> bool:
    variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return parameter.default is Parameter.empty and not variadic


def _values_to_try(name: str) -> list[object]:
    return next((values for pattern, values in _OTHERS.items() if re.search(pattern, name)), [])
