"""Builds and loads the benchmark's own CUDA sources."""

from __future__ import annotations

import ctypes
import hashlib
import subprocess
from collections.abc import Sequence
from pathlib import Path

import paddle

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "benchmarks"


class Library:
    """benchmarks/cuda/NAME.cu, whose functions take integers and return a CUDA status."""

    def __init__(self, name: str, includes: Sequence[Path]) -> None:
        source = ROOT / "benchmarks" / "cuda" / f"{name}.cu"
        architecture = "sm_{}{}".format(*paddle.device.cuda.get_device_capability())
        command = ["nvcc", "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC"]
        command += [f"-arch={architecture}", *(f"-I{path}" for path in includes), str(source)]
        digest = hashlib.sha256(f"{command}{source.read_text()}".encode()).hexdigest()[:12]
        built = BUILD / f"{name}-{digest}.so"
        if not built.exists():
            BUILD.mkdir(parents=True, exist_ok=True)
            subprocess.run([*command, "-o", built], check=True)
        self._library = ctypes.CDLL(str(built))

    def call(self, function: str, *arguments: int) -> None:
        status = getattr(self._library, function)(*map(ctypes.c_int64, arguments))
        if status != 0:
            raise RuntimeError(f"{function} failed with CUDA error {status}")
