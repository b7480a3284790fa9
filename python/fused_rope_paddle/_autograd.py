"""Takes views and strided gradients through the registered ops, which would get copies of them.

A PyLayer would see them as they are, but it crashes on a second backward and drops what hooks
return. So the ops keep their own place in the graph, and views go to them in disguise.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from ._library import native

_transpose = paddle._C_ops.transpose
_SAME_ORDER = [0, 1, 2, 3]


# Paddle 2.6 crashes if it saves None under saved_tensors_hooks. The ops take this for None.
_ABSENT = (
    paddle.Tensor(np.empty([0] * 5, np.float32), paddle.CPUPlace())
    if paddle.version.major == "2"
    else None
)


def wants_gradient(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if not tensor.stop_gradient:
            return bool(paddle.is_grad_enabled())
    return False


def disguised(x: Tensor | None) -> Tensor | None:
    """Only for a tensor that goes straight to an op which does not save it."""
    # An unused output's gradient is None or, in Paddle 2.6, a tensor that crashes if asked more.
    return x if x is None or not x._is_initialized() or x.is_contiguous() else native.disguise(x)


def taking_strided_gradients(output: Tensor) -> Tensor:
    """The op's output as the caller may have it. The caller's hooks never see the disguise."""
    shape = output.shape
    if 0 in shape:  # Paddle 2.6 drops an empty gradient, and its transpose then crashes.
        return output
    output._register_grad_hook(disguised)  # register_hook also makes a handle, which is slow.
    # The same memory, one step further along the graph. Gradients pass this as they lie.
    return _transpose(output, _SAME_ORDER[: len(shape)])


def without_gradients(tensors: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """The inputs that an op saves and gives no gradient."""
    return tuple([_ABSENT if x is None else x if x.stop_gradient else x.detach() for x in tensors])


def contiguous(x: Tensor | None) -> Tensor | None:
    """What a registered op would get."""
    return x if x is None or x.is_contiguous() else x.contiguous()
