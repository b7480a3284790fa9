"""Paddle's and FlashInfer's kernels, compiled from the headers in their packages."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from benchmarks import append, gpu
from benchmarks.nvcc import BUILD, Library
from benchmarks.problem import Problem
from benchmarks.records import FLASHINFER, PADDLE, Figures, Job
from benchmarks.rotation import ByPosition
from benchmarks.work import Entry, Work, asking_for
from tests.support.oracle import frequencies

PADDLE_HEADER = "paddle/phi/kernels/fusion/gpu/fused_rope_utils.h"
# The kernels include these and use nothing from them. They need all of Paddle, cuBLAS or cuRAND.
UNUSED_HEADERS = [
    "paddle/phi/kernels/funcs/aligned_vector.h",
    "cublasLt.h",
    "cublas_v2.h",
    "curand_kernel.h",
]


def jobs(groups: Mapping[str, Sequence[Entry]], paddle_include: Path | None) -> list[Job]:
    """Starts the builds that the groups need, in the background."""
    compilers = ThreadPoolExecutor()
    build = functools.cache(lambda name, includes: compilers.submit(Library, name, includes))
    flashinfer, found = _flashinfer_includes(), []
    for peer, source, includes, measure in [
        (PADDLE, "paddle_rope", _paddle_includes(paddle_include), _paddle),
        (FLASHINFER, "flashinfer_rope", flashinfer, _flashinfer),
    ]:
        for group, entry in asking_for(peer, groups) if includes else ():
            job = functools.partial(measure, build(source, includes), entry.work)
            found.append(Job(group, entry.name, job))
    if flashinfer and "append" in groups:
        library = build("flashinfer_append", flashinfer)
        found += append.jobs(functools.partial(_flashinfer_append, library))
    return found


def _empty_headers() -> Path:
    for name in UNUSED_HEADERS:
        path = BUILD / "empty" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return BUILD / "empty"


def _paddle_includes(include: Path | None) -> tuple[Path, ...]:
    include = include or Path(paddle.__file__).parent / "include"
    header = include / PADDLE_HEADER
    if not header.exists() or "FusedRopeKernelLauncher" not in header.read_text():
        print(f"Missing, {PADDLE}: {include} lacks the kernel of 3.3; see --paddle-include")
        return ()
    return _empty_headers(), include


def _flashinfer_includes() -> tuple[Path, ...]:
    spec = importlib.util.find_spec("flashinfer")
    roots = (spec and spec.submodule_search_locations) or []
    if not roots:
        print(f"Missing, {FLASHINFER}: pip install --no-deps flashinfer-python")
        return ()
    folders = ["include", "cccl/libcudacxx/include", "cccl/cub", "cccl/thrust"]
    return _empty_headers(), *(Path(root, "data", folder) for root in roots for folder in folders)


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else int(x.data_ptr()) for x in tensors]


def _cos_and_sin(seq: int, head_dim: int) -> np.typing.NDArray[np.float32]:
    angles = np.outer(np.arange(seq), frequencies(10000.0, head_dim))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _paddle(build: Future[Library], work: Work) -> Figures:
    library, problem = build.result(), Problem(work, gpu.random)

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> list[Tensor]:
        outputs = [paddle.empty(x.shape, x.dtype) for x in (q, k)]
        for x, out in zip((q, k), outputs, strict=True):
            library.call("rotate", *_addresses(x, out, cos, sin), *x.shape, back, gpu.stream())
        return outputs

    def backward(i: int) -> list[Tensor]:
        turn = i % len(problem.inputs)
        (of_q, of_k), (cos, sin) = problem.incoming[turn], problem.inputs[turn][2:]
        return rotate(of_q, of_k, cos, sin, back=True)

    problem.check(rotate(*problem.inputs[0]), backward(0), is_peer=True)
    return {
        f"{PADDLE} forward": gpu.time_steps(problem.step(rotate), work.traffic).microseconds,
        f"{PADDLE} backward": gpu.time_steps(backward, work.traffic).microseconds,
    }


def _flashinfer(build: Future[Library], work: Work) -> Figures:
    """Its tables have one float32 for each pair, which is as many bytes as ours."""
    library, problem = build.result(), Problem(ByPosition(work.shape), gpu.random)
    batch, seq, q_heads, k_heads, head_dim = work.shape
    ids, table = append.upload_ids(np.tile(np.arange(seq), batch)), _cos_and_sin(seq, head_dim)
    for inputs in problem.inputs:
        inputs.append(paddle.to_tensor(table))

    def rotate(q: Tensor, k: Tensor, cos_and_sin: Tensor) -> list[Tensor]:
        outputs = [paddle.empty(x.shape, x.dtype) for x in (q, k)]
        addresses = _addresses(q, k, *outputs, cos_and_sin, ids)
        library.call("rotate", *addresses, batch * seq, q_heads, k_heads, head_dim, gpu.stream())
        return outputs

    problem.check(rotate(*problem.inputs[0]), is_peer=True)
    timing = gpu.time_steps(problem.step(rotate), work.traffic)
    return {f"{FLASHINFER} forward": timing.microseconds}


def _flashinfer_append(build: Future[Library], own: append.Append) -> Figures:
    library, heads = build.result(), (append.HEADS, append.KV_HEADS)
    table = paddle.to_tensor(_cos_and_sin(own.tokens, append.DIM))
    paging = [*map(append.upload_ids, (own.blocks, [0, len(own.blocks)], np.zeros(own.tokens)))]

    def step(qkv: Tensor, *caches: Tensor) -> Tensor:
        q, k = (paddle.empty([own.tokens, count, append.DIM], append.DTYPE) for count in heads)
        addresses = _addresses(qkv, q, k, *caches, *own.weights, table, own.ids, *paging)
        sizes = (own.tokens, *heads, append.DIM, append.PAGE)
        library.call("append", *addresses, *sizes, gpu.stream())
        return q

    return {f"{FLASHINFER} forward": own.time(step).microseconds}
