"""Runs a model's function on other data than its own, and stops it before it does any harm."""

from __future__ import annotations

import contextlib
import contextvars
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._arguments import dtype_name, is_tensor
from .._compat.constants import from_numpy
from .._compat.writes import versions_of
from ..functional import drop_in_calls
from .code import facts_of, is_model_module
from .reads import Call, order_of
from .report import Refusal, summary_of

Watch = Callable[[FrameType], None]
is_trial = contextvars.ContextVar("is_trial", default=False)  # If so, replacements run originals.

_ON_THE_HOST = "it reads a tensor on the host, so any call could take another path"
# Names that the model's code must not use, and why.
_OBJECTIONS = {
    r"dropout.*|rand.*|normal|uniform|bernoulli|multinomial|seed|choices?|shuffle": (
        "it draws random numbers"
    ),
    r"detach_?|data|stop_gradient|requires_grad_?|register_hook|apply|\w+_grad(_enabled)?": (
        "it uses {}, so it may not have a rotation's gradients"
    ),
    r"item|tolist|numpy": _ON_THE_HOST,
    r"isnan|isinf|isfinite|nan_to_num": "it uses {}, so it is a rotation for some values only",
    r"get_flags|globals|eval|exec|next": "it uses {}, so what it reads cannot be watched",
}
# Functions of Paddle that the model's code must not call, and why.
_CALLS = dict.fromkeys(["__bool__", "__array__", "_int_", "_float_", "_index_"], _ON_THE_HOST)
_CALLS |= {"__call__": "it calls another layer or object", "dropout": "it draws random numbers"}
# Libraries whose functions give the same for the same arguments.
_STEADY = {"paddle", "numpy", "einops", "math", "builtins", "operator", "_operator", "functools"}
_STEADY |= {"_functools", "itertools", "contextlib", "collections", "typing", "logging", "warnings"}
_STEADY |= {"None", __name__.partition(".")[0]}
_RESHAPES = {"reshape_", "squeeze_", "unsqueeze_", "flatten_", "transpose_"}


@contextlib.contextmanager
def trial() -> Iterator[None]:
    token = is_trial.set(True)
    try:
        yield
    finally:
        is_trial.reset(token)


def _objection(frame: FrameType, call: Call) -> str | None:
    """Why the function that is about to run in `frame` must not, if there is a reason."""
    reads = call.reads
    code = frame.f_code
    if code.co_name in drop_in_calls:
        return "it calls a fused op"
    if code not in reads.codes:
        if not frame.f_back or frame.f_back.f_code not in reads.codes:
            return None
        if is_model_module(frame.f_globals.get("__name__")):
            return f"it calls {code.co_name} in a way that cannot be watched"
        if code.co_name in ("to_tensor", "tensor") and is_tensor(frame.f_locals.get("data")):
            return "it uses to_tensor, so it may not have a rotation's gradients"
        return _CALLS.get(code.co_name)
    facts = facts_of(code)
    for pattern, reason in _OBJECTIONS.items():
        for name in sorted(filter(re.compile(pattern).fullmatch, facts.names)):
            return reason.format(name)
    for name in sorted(facts.globals | facts.names & sys.modules.keys() & {*code.co_varnames}):
        value = frame.f_globals.get(name, sys.modules.get(name))
        owner = value if issubclass(type(value), (ModuleType, type)) or callable(value) else None
        module = getattr(owner, "__name__" if isinstance(owner, ModuleType) else "__module__", None)
        if not is_model_module(module) and str(module).partition(".")[0] not in _STEADY:
            return f"it uses {name}, so what it reads cannot be watched"
    in_place = {x for x in facts.names if re.fullmatch(r"[a-z]\w*_", x) and hasattr(Tensor, x)}
    in_place |= facts.names & {"set_value", "assign", "increment"}
    if call.state_tensors and (in_place - _RESHAPES or "STORE_SUBSCR" in facts.operators):
        return "it may write to a tensor that outlives the call"
    return None


def run(call: Call, tensors: Sequence[object], watch: Watch | None = None) -> Any:
    """Makes the call with `tensors` in place of its arguments' tensors. Raises only Refusals.

    `watch` gets each frame of the model's code as it starts and as it ends.
    """
    objections: list[str] = []

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        is_watched = watch and frame.f_code in call.reads.codes and event != "line"
        if watch and is_watched:
            watch(frame)
        if event != "call":
            return on_call
        if objection := _objection(frame, call):
            objections.append(objection)  # The function might catch the exception.
            raise Refusal(objection)
        return on_call if is_watched else None

    args, kwargs = call.arguments_with(tensors)
    versions = versions_of(tensors)
    debugger = sys.gettrace()
    sys.settrace(on_call)
    try:
        result = call.reads.function(*args, **kwargs)
    except Exception as error:
        raise Refusal([*objections, f"it raises {summary_of(error)}"][0]) from error
    finally:
        sys.settrace(debugger)
    if versions != versions_of(tensors):
        objections.append("it changes its arguments in place")
    if objections:
        raise Refusal(objections[0])
    return result


def lacks_a_kernel(refusal: Refusal) -> bool:
    """Whether Paddle had no kernel for the dtype, as on the CPU for much 16-bit arithmetic."""
    return "is not registered" in str(refusal.__cause__)


def is_float(x: Tensor) -> bool:
    return "float" in dtype_name(x.dtype)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_name(x.dtype) == dtype else x.astype(dtype)


def wide(dtype: str) -> str:
    return "float32" if "16" in dtype else dtype


def copy_of(x: Tensor) -> Tensor:
    """A detached copy whose dimensions lie in memory in the same order as x's."""
    order = order_of(x.shape, x.strides)
    if x.is_contiguous():
        return x.detach().clone()
    return x.detach().transpose(order).contiguous().clone().transpose(np.argsort(order).tolist())


def noise(shape: Sequence[int], dtype: str, place: Any, seed: int, largest: float) -> Tensor:
    """Random values, summed from small 2-D arrays so that little is copied from the host."""
    if "complex" in dtype:
        real = "float32" if dtype == "complex64" else "float64"
        return paddle.complex(*(noise(shape, real, place, 99 * seed + i, largest) for i in (1, 2)))
    rng, leading = np.random.default_rng(seed), max(len(shape) - 1, 1)
    terms = (
        rng.uniform(-1, 1, [n if i in (dim, leading) else 1 for i, n in enumerate(shape)])
        for dim in range(leading)
    )
    arrays = (np.asarray(x * largest / leading, wide(dtype)) for x in terms)
    first, *rest = (from_numpy(x, place) for x in arrays)
    return cast(sum(rest, first), dtype)


def are_close(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> bool:
    """`tolerance` is a share of the largest value in each of `theirs`."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    pairs = ((cast(a, "float32"), cast(b, "float32")) for a, b in zip(ours, theirs, strict=True))
    return all(
        ((a - b).abs() <= tolerance * b.abs().max()).all() & b.isfinite().all() for a, b in pairs
    )
