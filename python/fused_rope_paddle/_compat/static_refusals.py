"""Refuses the static programs that Paddle would run and get wrong."""

from __future__ import annotations

import inspect
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

_SKIPS = "paddle.jit.to_static skips sharding rules. Use dist.to_static or eager mode."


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
    """For a random op: dist.to_static's recompute runs it again without restoring the seed."""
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
