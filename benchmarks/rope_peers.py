"""Other libraries' kernels, from their installed packages, on the same problems."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from benchmarks import gpu, torch_gpu
from benchmarks.nvcc import BUILD, Library, for_each_dtype
from benchmarks.results import Timing
from benchmarks.rope import Problem
from tests.support import oracle

PADDLE_HEADER = "paddle/phi/kernels/fusion/gpu/fused_rope_utils.h"
Timings = dict[str, Timing]
Peer = Callable[[Problem], Timings]


def find_peers(paddle_include: Path | None) -> tuple[list[Peer], dict[str, str]]:
    """The peers that can run, and why each of the others cannot."""
    peers: list[Peer] = []
    missing = {}
    include = paddle_include or Path(paddle.__file__).parent / "include"
    header = include / PADDLE_HEADER
    if header.exists() and "FusedRopeKernelLauncher" in header.read_text():
        peers.append(functools.partial(_paddle, _build_paddle(include)))
    else:
        missing["Paddle"] = f"{include} lacks the kernel of Paddle 3.3; see --paddle-include"

    if flashinfer_includes():
        libraries = for_each_dtype("flashinfer_rope", flashinfer_includes())
        peers.append(functools.partial(_flashinfer, libraries))
    else:
        missing["FlashInfer"] = "pip install --no-deps flashinfer-python"

    for name, package, peer in [
        ("torch.compile", "torch", torch_compiled),
        ("Liger", "liger_kernel", _liger),
    ]:
        if importlib.util.find_spec(package) and torch_gpu.is_available():
            peers.append(peer)
        else:
            missing[name] = f"needs {package}, and PyTorch with CUDA"
    return peers, missing


def flashinfer_includes() -> list[Path]:
    """None if it is not installed."""
    spec = importlib.util.find_spec("flashinfer")
    folders = ["include", "cccl/libcudacxx/include", "cccl/cub", "cccl/thrust"]
    roots = (spec and spec.submodule_search_locations) or []
    return [Path(root, "data", folder) for root in roots for folder in folders]


def _build_paddle(include: Path) -> dict[str, Library]:
    # The kernel uses nothing from the one header that it includes, which needs all of Paddle.
    stub = BUILD / "stubs/paddle/phi/kernels/funcs/aligned_vector.h"
    stub.parent.mkdir(parents=True, exist_ok=True)
    stub.touch()
    return for_each_dtype("paddle_rope", [BUILD / "stubs", include])


def address_of(x: Tensor | None) -> int:
    return 0 if x is None else int(x.data_ptr())


def _paddle(libraries: dict[str, Library], problem: Problem) -> Timings:
    case, library = problem.case, libraries[problem.case.dtype]
    adjacent = case.pairing == "adjacent"
    if case.in_place or case.window or (case.source == "base" and not adjacent):  # It cannot.
        return {}

    def step(i: int, backward: bool) -> list[Tensor]:
        outputs = []
        for x in problem.operands[i % problem.sets]:
            outputs.append(paddle.empty(x.shape, x.dtype))
            addresses = map(address_of, (x, outputs[-1], *problem.tables[i % problem.sets]))
            library.call("rotate", *addresses, *x.shape, adjacent, backward, gpu.stream())
        return outputs

    timings = {}
    for name, backward in (("Paddle", False), ("Paddle backward", True)):
        each = functools.partial(step, backward=backward)
        problem.check(name, problem.operands[0], functools.partial(each, 0), backward)
        timings[name] = gpu.time_steps(each, case.traffic)
    return timings


def _flashinfer(libraries: dict[str, Library], problem: Problem) -> Timings:
    case, library = problem.case, libraries[problem.case.dtype]
    batch, seq, q_heads, k_heads, head_dim = case.shape
    if head_dim not in (64, 128, 256) or case.window:  # The sizes that it has kernels for.
        return {}
    ids = paddle.to_tensor(np.tile(np.arange(seq, dtype=np.int32), batch))
    angles = problem.pair_angles(np.arange(seq))
    cache = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    caches = [gpu.upload(cache, "float32") for _ in range(problem.sets)]

    def step(i: int, cached: bool) -> Sequence[Tensor]:
        inputs = problem.operands[i % problem.sets]
        outputs = inputs if case.in_place else [paddle.empty(x.shape, x.dtype) for x in inputs]
        tensors = (*inputs, *outputs, caches[i % problem.sets] if cached else None, ids)
        sizes = (batch * seq, q_heads, k_heads, head_dim, case.pairing == "adjacent")
        library.call("rotate", *map(address_of, tensors), *sizes, gpu.stream())
        return outputs

    timings = {}
    for name, cached in (("FlashInfer", True), ("FlashInfer from base", False)):
        if case.in_place or cached == (case.source == "tables"):
            each = functools.partial(step, cached=cached)
            problem.check(name, problem.operands[0], functools.partial(each, 0))
            timings[name] = gpu.time_steps(each, case.traffic)
    return timings


def _in_torch(problem: Problem, name: str, rotate: Callable[..., Sequence[Any]]) -> Timings:
    """`rotate` takes q, k, cos and sin."""
    import torch

    dtype = problem.case.dtype
    angles = oracle.per_element(problem.pair_angles(np.arange(problem.seq)), problem.case.pairing)
    tables = [torch.tensor(f(angles), dtype=getattr(torch, dtype)).cuda() for f in (np.cos, np.sin)]
    sets = [
        [*(torch_gpu.random(x.shape, dtype) for x in operands), *(x.clone() for x in tables)]
        for operands in problem.operands
    ]
    problem.check(name, sets[0][:2], lambda: rotate(*sets[0]))
    return {
        name: torch_gpu.time_steps(lambda i: rotate(*sets[i % len(sets)]), problem.case.traffic)
    }


def torch_compiled(problem: Problem) -> Timings:
    import torch

    case = problem.case

    def rotate(q: Any, k: Any, cos: Any, sin: Any) -> list[Any]:
        width, outputs = cos.shape[-1], []
        for x in (q, k):
            window = torch_gpu.rotated(x[..., :width], cos[:, None], sin[:, None], case.pairing)
            outputs.append(torch.cat([window, x[..., width:]], -1))
        return outputs

    if case.source != "tables":
        return {}
    return _in_torch(problem, "torch.compile", torch_gpu.compiled(rotate))


def _liger(problem: Problem) -> Timings:
    from liger_kernel.ops.rope import rope_forward

    def rotate(q: Any, k: Any, cos: Any, sin: Any) -> list[Any]:
        outputs = rope_forward(q.transpose(1, 2), k.transpose(1, 2), cos[None], sin[None])
        return [x.transpose(1, 2) for x in outputs[:2]]

    return _in_torch(problem, "Liger", rotate) if problem.case.in_place else {}
