"""Paddle keeps work to run it again: the programs of to_static, and the functions of recompute.

It knows nothing of `unfused()`, so it would replay fused work inside it, and unfused work after it.
These wrappers are installed by the first `unfused()`.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from paddle.jit.dy2static.program_translator import ASTStaticFunction, CacheKey
from paddle.jit.sot.opcode_translator.custom_code import CustomCode
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

from .registry import schema_in_program

_installing = threading.Lock()


def keep_apart(is_unfused: ContextVar[bool]) -> None:
    with _installing:
        _wrap_to_static(is_unfused)
        _wrap_recompute(is_unfused)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function with the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))

    return replace


@functools.cache
def _wrap_to_static(is_unfused: ContextVar[bool]) -> None:
    @_around(CacheKey, "__hash__")
    def a_program_for_each_mode(original: Callable[..., int], key: object) -> int:
        return hash((original(key), "unfused")) if is_unfused.get() else original(key)

    # The default to_static has one cache for the whole process, whose guards cannot see the mode.
    @_around(type(OpcodeExecutorCache()), "__call__")
    def eager_if_unfused(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return CustomCode(None, True) if is_unfused.get() else original(*args, **kwargs)

    @_around(ASTStaticFunction, "concrete_program_specify_input_spec")  # What jit.save writes.
    def without_our_ops(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        traced = original(*args, **kwargs)
        if is_unfused.get():
            for name in filter(schema_in_program, _ops_in(traced.main_program)):
                raise NotImplementedError(
                    f"the model holds {name} in a program that was loaded, which unfused() cannot "
                    "rewrite. Save the model that the program was made from."
                )
        return traced


def _ops_in(program: Any) -> Iterator[str]:
    def within(block: Any) -> Iterator[str]:
        for op in block.ops:
            yield op.name() if hasattr(op, "name") else op.type  # The latter in Paddle 2.6.
            for inner in op.blocks() if hasattr(op, "blocks") else ():
                yield from within(inner)

    for block in program.blocks:
        yield from within(block)


@functools.cache
def _wrap_recompute(is_unfused: ContextVar[bool]) -> None:
    """In the other mode, backward would find other saved tensors, and another mask of dropout."""
    package = "paddle.distributed.fleet.recompute"  # Its functions hide its modules.
    plain, hybrid = (importlib.import_module(f"{package}.recompute{x}") for x in ("", "_hybrid"))

    def in_this_mode(function: Callable[..., Any]) -> Callable[..., Any]:
        mode = is_unfused.get()

        def replay(*args: Any, **kwargs: Any) -> Any:
            token = is_unfused.set(mode)
            try:
                return function(*args, **kwargs)
            finally:
                is_unfused.reset(token)

        return replay

    def reentrant(original: Callable[..., Any], ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(ctx, *args, **kwargs)
        ctx.run_function = in_this_mode(ctx.run_function)
        return outputs

    def by_hooks(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(in_this_mode(function), *args, **kwargs)

    _around(plain.RecomputeFunction, "forward")(reentrant)
    _around(hybrid._HPRecomputeFunction, "forward")(reentrant)
    plain._recompute_without_reentrant = functools.partial(  # type: ignore[attr-defined]
        by_hooks, plain._recompute_without_reentrant
    )
