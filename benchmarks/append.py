"""Checks and times append_kv on views of one projection, with pages in a random order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import paddle
from paddle import Tensor

from benchmarks import gpu
from benchmarks.problem import TOLERANCE, require_close
from benchmarks.records import Figures, Job, row_name
from benchmarks.work import Floats, Shape
from fused_rope_paddle import RotaryEmbedding
from tests.support.oracle import HeadNorm, Rotation

DTYPE, HEADS, KV_HEADS, DIM, PAGE = "bfloat16", 32, 8, 128, 16
TOKENS = (1, 64, 4096, 16384)
PLAIN, WITH_NORM = "append_kv", "append_kv with the norm"


def upload_ids(ids: object) -> Tensor:
    return paddle.to_tensor(np.asarray(ids, np.int32))


def _token(x: Tensor, index: int, heads: int) -> Floats:
    address = x.data_ptr() + index * heads * DIM * gpu.item_bytes(DTYPE)
    return gpu.read_rows(address, heads, DIM, DIM, DTYPE)


class Append:
    """Each set of inputs is the projection and the two caches."""

    def __init__(self, tokens: int, normalises: bool) -> None:
        self.tokens, self.layer = tokens, RotaryEmbedding(DIM, layout="thd")
        self.traffic = 2 * tokens * (HEADS + 2 * KV_HEADS) * DIM * gpu.item_bytes(DTYPE)
        self.blocks = np.random.default_rng(0).permutation(-(-tokens // PAGE))
        ids = np.arange(tokens)
        self.ids, self.slots = map(upload_ids, (ids, self.blocks[ids // PAGE] * PAGE + ids % PAGE))
        self.weights = [gpu.random([DIM], DTYPE) if normalises else None for _ in "qk"]
        cache = [len(self.blocks), PAGE, KV_HEADS, DIM]
        self.sets = [
            [gpu.random(x, DTYPE) for x in ([tokens, HEADS + 2 * KV_HEADS, DIM], cache, cache)]
            for _ in range(gpu.input_sets(self.traffic))
        ]

    def fused(self, qkv: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        q, k, v = qkv[:, :HEADS], qkv[:, HEADS:-KV_HEADS], qkv[:, -KV_HEADS:]
        q_weight, k_weight = self.weights
        return self.layer.append_kv(
            q, k, v, k_cache, v_cache, self.slots, self.ids, q_weight=q_weight, k_weight=k_weight
        )

    def time(self, function: Callable[..., Tensor]) -> gpu.Timing:
        """After a check of the last token. `function` takes a set of inputs, and returns q."""
        (qkv, *caches), last = self.sets[0], self.tokens - 1
        *qk, v = np.split(_token(qkv, last, qkv.shape[1]), [HEADS, HEADS + KV_HEADS])
        norms = [HeadNorm(w if w is None else _token(w, 0, 1)[0]) for w in self.weights]
        rotation = Rotation.by_base(last, DIM, "half")
        expected = [rotation.forward(norm.forward(x)) for norm, x in zip(norms, qk, strict=True)]
        q, slot = function(qkv, *caches), int(self.blocks[-1]) * PAGE + last % PAGE
        actual = [_token(q, last, HEADS), *(_token(x, slot, KV_HEADS) for x in caches)]
        require_close("q, k or v", np.vstack(actual), np.vstack([*expected, v]), TOLERANCE[DTYPE])
        return gpu.time_steps(lambda i: function(*self.sets[i % len(self.sets)]), self.traffic)


def _ours(append: Append) -> Figures:
    (forward, noise), copy = append.time(append.fused), gpu.time_copy(append.traffic)
    return {"forward": forward, "forward copy": copy, "noise": round(noise, 3)}


def jobs(measure: Callable[[Append], Figures] = _ours) -> Iterator[Job]:
    def run(tokens: int, normalises: bool) -> Figures:
        return measure(Append(tokens, normalises))

    for label, tokens in itertools.product((PLAIN, WITH_NORM), TOKENS):
        name = row_name(label, Shape(1, tokens, HEADS, KV_HEADS, DIM), f"pages of {PAGE}")
        yield Job("append", name, functools.partial(run, tokens, label == WITH_NORM))
