"""What a child process of the self-check does. A step returns results, and what they should be."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.device.cuda.graphs import CUDAGraph
from paddle.static import InputSpec

from .. import RotaryEmbedding, masked_softmax_dropout, patch, rms_norm_rope
from .._build_info import HAS_CUDA
from .._compat.devices import OTHER_DEVICES
from .._compat.registry import native

Array = NDArray[np.float64]
Results = tuple[Any, Array]

TOLERANCE = 1e-5
X = np.random.default_rng(0).standard_normal((2, 16, 4, 64)).astype(np.float32).astype(float)
ANGLES = np.tile(np.arange(16)[:, None, None] * 10000.0 ** -np.linspace(0, 1, 32, False), 2)


class CannotRun(Exception):
    """This Paddle or device lacks what the step needs."""


def require_paddles_kernels() -> None:
    """A wheel that has no code for the card returns garbage, and no error."""
    if not np.array_equal((tensor(X) + tensor(X)).numpy(), 2 * X):
        raise CannotRun("this Paddle's own kernels give wrong results on this device")


def tensor(array: Array, wants_gradient: bool = False) -> Tensor:
    return paddle.to_tensor(array.astype(np.float32), stop_gradient=not wants_gradient)


def rotated(x: Array, angles: Array = ANGLES) -> Array:
    turned = np.concatenate([-x[..., 32:], x[..., :32]], axis=-1)
    return np.array(x * np.cos(angles) + turned * np.sin(angles))


def rms(x: Array) -> Array:
    return np.array(np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6))


class Scaled(paddle.nn.Layer):
    """A layer with scaled frequencies, which a program has to hold as a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.rope = RotaryEmbedding(64, scaling={"rope_type": "linear", "factor": 2})
        self.weight = self.create_parameter([64])
        self.weight.set_value(np.ones(64, np.float32))

    def forward(self, q: Tensor) -> Tensor:
        return self.rope(q, q_weight=self.weight)[0]


SCALED = rotated(X / rms(X), ANGLES / 2)


def rotation() -> Results:
    return RotaryEmbedding(64)(tensor(X))[0], rotated(X)


def gradient() -> Results:
    q = tensor(X, wants_gradient=True)
    return paddle.grad(RotaryEmbedding(64)(q)[0], q, tensor(X))[0], rotated(X, -ANGLES)


def norm() -> Results:
    tables = tensor(np.cos(ANGLES)), tensor(np.sin(ANGLES))
    return rms_norm_rope(tensor(X), *tables, pairing="half"), rotated(X) / rms(X)


def split() -> Results:
    return RotaryEmbedding(64).split_qkv(tensor(X.reshape(2, 16, 256)), 2, 1)[0], rotated(
        X[:, :, :2]
    )


def softmax() -> Results:
    return masked_softmax_dropout(tensor(X)), np.exp(X) / np.exp(X).sum(axis=-1, keepdims=True)


def gradient_through_a_view() -> Results:
    """The norm saves its input, which here starts inside its memory and has gaps."""
    view, x, incoming = tensor(X)[:, :, 1:3], X[:, :, 1:3], X[:, :, 2:]
    view.stop_gradient = False
    out = RotaryEmbedding(64)(view, q_weight=tensor(np.ones(64)))[0]
    g, unit = rotated(incoming, -ANGLES), x / rms(x)
    expected = (g - unit * (g * unit).mean(axis=-1, keepdims=True)) / rms(x)
    return paddle.grad(out, view, tensor(incoming))[0], expected


def to_static() -> Results:
    return paddle.jit.to_static(Scaled(), full_graph=True)(tensor(X)), SCALED


def predictor() -> Results:
    require_paddles_kernels()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model"))
        paddle.jit.save(paddle.jit.to_static(Scaled(), [InputSpec(X.shape)], full_graph=True), path)
        (program,) = (x for x in Path(folder).iterdir() if x.suffix in (".json", ".pdmodel"))
        config = paddle.inference.Config(str(program), f"{path}.pdiparams")
        if (place := tensor(X).place).is_gpu_place():
            config.enable_use_gpu(64, place.gpu_device_id())
        return paddle.inference.create_predictor(config).run([tensor(X)])[0], SCALED


def cuda_graph() -> Results:
    q, model = tensor(X[::-1]), Scaled()
    if not q.place.is_gpu_place():
        raise CannotRun("it needs a GPU")
    graph = CUDAGraph()
    with paddle.no_grad():
        graph.capture_begin()
        out = model(q)
        graph.capture_end()
    q.copy_(tensor(X), True)
    graph.replay()
    return out.numpy(), SCALED


MODEL = """
def apply_rotary(x, cos, sin):
    first, second = paddle.chunk(x, 2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin

class Model(paddle.nn.Layer):
    def forward(self, q, cos, sin):
        return apply_rotary(q, cos, sin)
"""


def patched() -> Results:
    require_paddles_kernels()
    # Compiled from text, because patch skips this package's own code.
    model_code: dict[str, Any] = {"__name__": "model", "paddle": paddle}
    exec(MODEL, model_code)
    model, q = model_code["Model"](), tensor(X, wants_gradient=True)
    with patch(model) as report:
        out = model(q, tensor(np.cos(ANGLES)[None]), tensor(np.sin(ANGLES)[None]))
    if not report.calls["model.apply_rotary"].fused:
        raise RuntimeError(f"the model's own function ran: {report}")
    return out, rotated(X)


STEPS: dict[str, Callable[[], Results]] = {
    "rotation": rotation,
    "its gradient": gradient,
    "rms_norm_rope": norm,
    "split_qkv": split,
    "masked_softmax_dropout": softmax,
    "a gradient through a view": gradient_through_a_view,
    "to_static": to_static,
    "a CUDA graph": cuda_graph,
    "the predictor": predictor,
    "patch": patched,
}


def describe(device: str) -> str:
    if device == "cpu":
        simd = "AVX2" if native.cpu_uses_avx2() else "baseline instructions"
        return f"{native.cpu_threads()} threads, {simd}"
    major, minor = paddle.device.cuda.get_device_capability(device)
    return f"{paddle.device.cuda.get_device_name(device)}, sm_{major}{minor}"


def main(tell: Callable[[str, str], None], device: str, *done: str) -> None:
    """An exception ends the process, since a GPU may be of no use after one."""
    tell("begin", "start the device" if device else "find the devices")
    if not device:
        build = f"with CUDA {paddle.version.cuda()}" if HAS_CUDA else "without CUDA"
        tell("note", f"Imported Paddle {paddle.version.full_version}, {build}")
        for name in OTHER_DEVICES:
            tell("note", f"{name}: not supported. patch() leaves calls there to the original code")
        tell("device", "cpu")
        for i in range(paddle.device.cuda.device_count() if HAS_CUDA else 0):
            tell("device", f"gpu:{i}")
        return

    if not done:
        tell("note", f"{device}: {describe(device)}")
    paddle.set_device(device)
    for name in (name for name in STEPS if name not in done):
        tell("begin", name)
        try:
            result, expected = STEPS[name]()
        except CannotRun as reason:
            tell("skipped", f"not run: {reason}")
            continue
        error = np.abs(np.array(result) - expected).max()
        passed = error <= TOLERANCE
        tell("passed" if passed else "failed", f"{'ok' if passed else 'WRONG'}, off by {error:.1e}")
