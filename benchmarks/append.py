"""Checks and times append_kv on views of one projection, with pages in a random order.

The peer is FlashInfer: its fused kernel where there is no norm, and else its separate ones.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import paddle
from paddle import Tensor

from benchmarks import gpu
from benchmarks.nvcc import Library
from benchmarks.results import Job, Row
from benchmarks.rope_peers import address_of, flashinfer_includes
from fused_rope_paddle import RotaryEmbedding
from tests.support.oracle import HeadNorm, Rotation, frequencies

DTYPE, HEADS, KV_HEADS, DIM, PAGE = "bfloat16", 32, 8, 128, 16
FUSED, SEPARATE = "FlashInfer fused", "FlashInfer separate"
DECODE, PREFILL = (1, 16, 64, 256), (4096, 16384)


class Problem:
    def __init__(self, tokens: int, normalises: bool) -> None:
        self.tokens, self.layer = tokens, RotaryEmbedding(DIM, layout="thd")
        self.traffic = 2 * tokens * (HEADS + 2 * KV_HEADS) * DIM * gpu.item_bytes(DTYPE)
        self.blocks = np.random.default_rng(0).permutation(-(-tokens // PAGE))
        ids = np.arange(tokens)
        self.ids, self.slots = map(_upload_ids, (ids, self.blocks[ids // PAGE] * PAGE + ids % PAGE))
        self.weights = [gpu.random([DIM], DTYPE) if normalises else None for _ in "qk"]
        cache = [len(self.blocks), PAGE, KV_HEADS, DIM]
        self.sets = [
            [gpu.random(x, DTYPE) for x in ([tokens, HEADS + 2 * KV_HEADS, DIM], cache, cache)]
            for _ in range(gpu.input_sets(self.traffic))
        ]

    def step(self, i: int) -> Tensor:
        qkv, *caches = self.sets[i % len(self.sets)]
        q, k, v = qkv[:, :HEADS], qkv[:, HEADS:-KV_HEADS], qkv[:, -KV_HEADS:]
        q_weight, k_weight = self.weights
        return self.layer.append_kv(
            q,
            k,
            v,
            caches[0],
            caches[1],
            self.slots,
            self.ids,
            q_weight=q_weight,
            k_weight=k_weight,
        )

    def check(self, name: str, i: int, q_out: Tensor) -> None:
        """The last token, after a step on the i-th set."""
        qkv, *caches = self.sets[i]
        *qk, v = np.split(gpu.last_rows(qkv, qkv.shape[1], DIM, DTYPE), [HEADS, HEADS + KV_HEADS])
        rotation = Rotation.by_base(self.tokens - 1, DIM, "half")
        weights = [w if w is None else gpu.last_rows(w, 1, DIM, DTYPE)[0] for w in self.weights]
        expected = [
            rotation.forward(HeadNorm(w).forward(x)) for w, x in zip(weights, qk, strict=True)
        ]
        slot = int(self.blocks[-1]) * PAGE + (self.tokens - 1) % PAGE
        start = slot * KV_HEADS * DIM * gpu.item_bytes(DTYPE)
        actual = [gpu.last_rows(q_out, HEADS, DIM, DTYPE)]
        actual += [gpu.read_rows(x.data_ptr() + start, KV_HEADS, DIM, DIM, DTYPE) for x in caches]
        np.testing.assert_allclose(
            np.vstack(actual), np.vstack([*expected, v]), 2**-6, 2**-5, err_msg=name
        )


def jobs(with_peers: bool) -> Iterator[Job]:
    for normalises, tokens in itertools.product((False, True), DECODE + PREFILL):
        yield "append", functools.partial(_measure, tokens, normalises, with_peers)


def _upload_ids(ids: object) -> Tensor:
    return paddle.to_tensor(np.asarray(ids, np.int32))


def _measure(tokens: int, normalises: bool, with_peers: bool) -> Row:
    problem = Problem(tokens, normalises)
    problem.check("append_kv", 0, problem.step(0))
    row = Row(
        "append",
        f"{tokens},{HEADS},{KV_HEADS},{DIM}",
        "with the norm" if normalises else "without a norm",
        gpu.time_steps(problem.step, problem.traffic),
        gpu.time_copy(problem.traffic),
    )
    if with_peers and flashinfer_includes():
        name, step = SEPARATE if normalises else FUSED, _flashinfer(problem)
        problem.sets[0][1:] = [gpu.random(x.shape, DTYPE) for x in problem.sets[0][1:]]
        problem.check(name, 0, step(0))
        row.peers[name] = gpu.time_steps(step, problem.traffic)
    return row


@functools.cache
def _library() -> Library:
    return Library(
        "flashinfer_append", ["-DENABLE_BF16", *(f"-I{x}" for x in flashinfer_includes())]
    )


def _flashinfer(problem: Problem) -> Callable[[int], Tensor]:
    tokens = problem.tokens
    angles = np.arange(tokens)[:, None] * frequencies(10000.0, DIM)
    cos_sin = gpu.upload(np.hstack([np.cos(angles), np.sin(angles)]), "float32")
    paging = [*map(_upload_ids, (problem.blocks, [0, len(problem.blocks)], np.zeros(tokens)))]

    def step(i: int) -> Tensor:
        qkv, *caches = problem.sets[i % len(problem.sets)]
        q, k = (paddle.empty([tokens, heads, DIM], DTYPE) for heads in (HEADS, KV_HEADS))
        tensors = (qkv, q, k, *caches, *problem.weights, cos_sin, problem.ids, *paging)
        _library().call(
            "append", *map(address_of, tensors), tokens, HEADS, KV_HEADS, DIM, PAGE, gpu.stream()
        )
        return q

    return step
