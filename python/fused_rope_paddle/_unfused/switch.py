"""Chooses between the kernels and their formulas."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from .._compat import replays
from .._compat.to_static import eager_only

is_unfused = ContextVar("is_unfused", default=False)


@eager_only
def unfused() -> contextlib.AbstractContextManager[None]:
    """Inside it, this thread's calls are made of Paddle's own ops, and not of the fused kernels.

    `paddle.jit.save` then writes a program that needs nothing from this package, and that
    paddle2onnx can convert. Functions that `patch` has replaced run their originals. Values and
    gradients are the same to within rounding, but dropout draws another mask. Afterwards the model
    is fused as before.

    Raises:
        NotImplementedError: From `rotate_`, `append_kv` and calls on distributed tensors.

    Examples:
        >>> import paddle
        >>> from fused_rope_paddle import RotaryEmbedding, unfused
        >>> rope, q = RotaryEmbedding(64), paddle.randn([2, 16, 8, 64])
        >>> with unfused():
        ...     slow, _ = rope(q)
        >>> bool(paddle.allclose(slow, rope(q)[0], atol=1e-5))
        True
    """
    replays.keep_apart(is_unfused)
    return _turned_on()


@contextlib.contextmanager
def _turned_on() -> Iterator[None]:
    token = is_unfused.set(True)
    try:
        yield
    finally:
        is_unfused.reset(token)
