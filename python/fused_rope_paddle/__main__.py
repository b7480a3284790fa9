"""Prints what this build is, and checks the kernels on each device against float64 NumPy."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Iterator

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from . import RotaryEmbedding, __version__, masked_softmax_dropout, rms_norm_rope
from ._build_info import BUILD_INFO, FOLDER, HAS_CUDA, HAS_SHARDING_RULES
from ._compat.devices import OTHER_DEVICES
from ._compat.registry import native

TOLERANCE = 1e-5


def find_devices() -> dict[str, str]:
    simd = "AVX2" if native.cpu_uses_avx2() else "baseline instructions"
    devices = {"cpu": f"{native.cpu_threads()} threads, {simd}"}
    cuda = paddle.device.cuda
    for i in range(cuda.device_count() if HAS_CUDA else 0):
        major, minor = cuda.get_device_capability(i)
        devices[f"gpu:{i}"] = f"{cuda.get_device_name(i)}, sm_{major}{minor}"
    return devices


def run_ops() -> Iterator[tuple[str, Tensor, NDArray[np.float64]]]:
    """On the current device: each op's name, its result, and what that should be."""
    x = np.random.default_rng(0).standard_normal((2, 16, 4, 64)).astype(np.float32).astype(float)
    angles = np.tile(np.arange(16)[:, None, None] * 10000.0 ** -np.linspace(0, 1, 32, False), 2)
    cos, sin = np.cos(angles), np.sin(angles)
    turned = np.concatenate([-x[..., 32:], x[..., :32]], axis=-1)
    q, *tables = (paddle.to_tensor(array.astype(np.float32)) for array in (x, cos, sin))

    leaf = q.detach()
    leaf.stop_gradient = False
    out, _ = RotaryEmbedding(64)(leaf)
    yield "rotation", out, x * cos + turned * sin
    yield "its gradient", paddle.grad([out], [leaf], [q])[0], x * cos - turned * sin
    rms = np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)
    yield "rms_norm_rope", rms_norm_rope(q, *tables, pairing="half"), (x * cos + turned * sin) / rms
    split = RotaryEmbedding(64).split_qkv(q.reshape([2, 16, 256]), 2, 1)[0]
    yield "split_qkv", split, (x * cos + turned * sin)[:, :, :2]
    softmax = np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)
    yield "masked_softmax_dropout", masked_softmax_dropout(q), softmax


def main() -> int:
    argparse.ArgumentParser(prog="python -m fused_rope_paddle", description=__doc__).parse_args()
    print(f"fused_rope_paddle {__version__}, in {FOLDER}")
    print(f"Python {platform.python_version()}")
    build = f"{'with' if HAS_CUDA else 'without'} CUDA, commit {paddle.version.commit[:10]}"
    print(f"Paddle {paddle.version.full_version}, {build}")
    kernels = f"{BUILD_INFO['cuda_architectures']}, by nvcc {BUILD_INFO['nvcc_version']}"
    print(f"CUDA architectures: {kernels if HAS_CUDA else 'none'}")
    print(f"Sharding rules: {'built in' if HAS_SHARDING_RULES else 'none; they need Paddle 3.1'}")
    for name in OTHER_DEVICES:
        print(f"{name}: not supported. patch() leaves calls there to the original code")

    failures = 0
    for device, description in find_devices().items():
        print(f"{device}: {description}")
        paddle.set_device(device)
        for name, result, expected in run_ops():
            error = np.abs(result.numpy() - expected).max()
            passed = error <= TOLERANCE
            failures += not passed
            print(f"  {name:24}{'ok' if passed else 'WRONG'}, off by at most {error:.1e}")
    print(f"Self-check {'FAILED' if failures else 'passed'}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
