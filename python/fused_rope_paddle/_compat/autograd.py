"""Steps in the graph of gradients that move no data."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import FrameType

import paddle
from paddle import Tensor

from .amp import without_amp
from .native import native


def transpose_without_amp(x: Tensor, order: Sequence[int]) -> Tensor:
    with without_amp():
        return x.transpose(order)


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """Unlike x.transpose, it keeps the dtype under AMP, and takes a gradient of None."""
    view = transpose_without_amp(x, order)
    if paddle.in_dynamic_mode() and not view.stop_gradient:
        native.accept_any_gradient(view)
    return view


def note_change(x: Tensor) -> None:
    """Counts a write to x, so that backward raises in an op that saved its old values."""
    x._bump_inplace_version()


def note_overwritten(x: Tensor, result: Tensor) -> None:
    """Gives x the history of `result`, the output of an op that has overwritten x."""
    note_change(x)
    if not x.stop_gradient and not result.stop_gradient:
        native.adopt_history(x, result)


def refuse_third_derivative(output: Tensor) -> None:
    """Paddle records no graph for a named op's second derivative, so a third would be wrong."""
    output.register_hook(_on_first_derivative)


def _on_first_derivative(gradient: Tensor) -> None:
    if _creates_graph(inspect.currentframe()) and not gradient.stop_gradient:
        gradient.register_hook(_on_second_derivative)


def _on_second_derivative(_: Tensor) -> None:
    if _creates_graph(inspect.currentframe()):
        raise NotImplementedError(
            "on distributed tensors the rotation has no third derivative, so take the second "
            "with create_graph=False"
        )


def _creates_graph(hook: FrameType | None) -> bool:
    """Reads `create_graph` from the paddle.grad that runs this hook, since hooks are not told."""
    return bool(hook and hook.f_back and hook.f_back.f_locals.get("create_graph"))


def require_data(name: str, x: Tensor) -> None:
    """Of an eager tensor that one of Paddle's own ops will see before ours can refuse it."""
    if x.is_sparse():
        raise TypeError(f"{name} must be a dense tensor, got a sparse one")
    if x.is_dense() and not x._is_initialized() and 0 not in x.shape:
        raise ValueError(f"{name} must hold data, got an uninitialised tensor")
