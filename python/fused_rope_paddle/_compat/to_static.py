"""What paddle.jit.to_static needs to be told, and to be kept from."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.dygraph import base as dygraph
from paddle.jit.dy2static.program_translator import StaticFunction

from .._build_info import FOLDER

_F = TypeVar("_F", bound=Callable[..., object])
_HAS_PIR = paddle.get_flags("FLAGS_enable_pir_api")["FLAGS_enable_pir_api"]  # Not in 2.6.
_SKIPS = "paddle.jit.to_static skips sharding rules. Use dist.to_static or eager mode."

# Where the default to_static runs our functions eagerly, it would otherwise try to translate the
# bytecode of all that they call, and garble it.
core.eval_frame_skip_file_prefix((f"{FOLDER}/",))


def untranslated(function: _F) -> _F:
    """Has the function called as it is, not translated or split at a graph break."""
    if hasattr(paddle.jit, "marker"):
        paddle.jit.marker.unified(function)
        return function
    if inspect.isclass(function):  # Without markers, only its methods can be told apart.
        return function
    if not _HAS_PIR:
        return eager_only(function)
    # Paddle 3.0 puts what is on this list into the graph. A break would do as well, were it not
    # that one inside a comprehension garbles the closure.
    from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

    paddle_api_list.append(paddle.jit.not_to_static(function))
    return function


def eager_only(function: _F) -> _F:
    """Like `untranslated`, but the default to_static breaks its graph to call it eagerly."""
    paddle.jit.not_to_static(function)
    if not hasattr(paddle.jit, "marker"):
        return _hidden_from_bytecode_translator(function)
    paddle.jit.marker.force_dynamic(function)
    return function


def outside_eager_mode() -> AbstractContextManager[None]:
    """Unlike paddle.enable_static, it restores the mode that it found."""
    return cast(AbstractContextManager[None], paddle.base.framework._dygraph_guard(None))


def to_static_mode(is_on: bool) -> AbstractContextManager[None]:
    """Whether Paddle takes itself to be inside to_static."""
    guard = getattr(dygraph, "to_static_mode_guard", None) or dygraph._to_static_mode_guard_
    return cast(AbstractContextManager[None], guard(is_on))


def extent(x: Tensor, dim: int) -> int | Tensor:
    """The length of a dimension: a number if the program knows it, else a tensor."""
    return x.shape[dim] if x.shape[dim] >= 0 else paddle.shape(x)[dim]


def _hidden_from_bytecode_translator(function: _F) -> _F:
    """Before Paddle 3.1 the translator heeds no marker, and garbles the calls that it splits."""
    from paddle.jit.sot.psdb import fallback

    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        fallback()  # It does nothing, but the translator gives up on seeing it.
        translator = core.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(translator)

    vars(hidden)["__signature__"] = inspect.signature(function)  # to_static binds inputs by it.
    return cast(_F, hidden)


def refuse_shards_under_jit(traced_as_distributed: bool) -> None:
    """Makes the to_static function that is being traced, if any, refuse sharded tensors.

    jit.to_static runs on the local shard as if it were a plain tensor, so every shard would be
    rotated as the start of the sequence. The op cannot tell: only the function sees the real
    arguments, now and when its program is reused. dist.to_static never calls the function.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames[:1]:
            function = frame.f_locals.get("self")
            if isinstance(function, StaticFunction):
                _guard(function)
                if frame.f_code.co_name == "_perform_call":
                    _refuse_shards(frame.f_locals["args"], frame.f_locals["kwargs"])
                    if traced_as_distributed:  # Through a weight or a closure.
                        raise NotImplementedError(f"got a distributed tensor, but {_SKIPS}")
        frame = frame.f_back


def refuse_recompute_pass() -> None:
    """For a random op. The pass of dist.to_static runs ops again without restoring generators."""
    if "/auto_parallel/rc_" in paddle.base.framework._full_name_scope():
        raise NotImplementedError(
            "p must be 0 inside recompute under dist.to_static, where backward would draw "
            "another mask. Move the call out of the recomputed part, or use eager mode."
        )


def _guard(function: Any) -> None:
    if "_perform_call" in vars(function):
        return
    perform_call = function._perform_call

    def guarded(*args: Any, **kwargs: Any) -> Any:
        _refuse_shards(args, kwargs)
        return perform_call(*args, **kwargs)

    function._perform_call = guarded


def _refuse_shards(*arguments: object) -> None:
    for x in paddle.utils.flatten(arguments):
        is_distributed = isinstance(x, paddle.Tensor) and x.is_dist()
        if is_distributed and not all(p.is_replicated() for p in x.placements):
            raise NotImplementedError(f"got a tensor placed as {x.placements}, but {_SKIPS}")
