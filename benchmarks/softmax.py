"""Checks and times masked_softmax_dropout, beside torch.compile and PyTorch's unfused ops."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from benchmarks import gpu, torch_gpu
from benchmarks.backward import prepare_backward, saved_bytes, time_backward
from benchmarks.results import Job, Row
from fused_rope_paddle import masked_softmax_dropout
from tests.support import oracle

DTYPE, P, SCALE, SEED, CHECKED_ROWS = "float16", 0.1, 0.125, 1, 4
USUAL = [(32, 16, 512, 512), (4, 16, 2048, 2048)]
OTHERS = [
    (512, 16, 128, 128),
    (256, 12, 197, 197),
    (32, 12, 577, 577),
    (8, 16, 1280, 1280),
    (1, 2, 512, 131072),
]


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int]
    mask: str  # "boolean" or "additive" padding.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * gpu.item_bytes(DTYPE)

    def padding(self) -> np.typing.NDArray[Any]:
        batch, keys = self.shape[::3]
        keeps = np.arange(keys) < np.random.default_rng(0).integers(keys // 2, keys, (batch, 1))
        return keeps if self.mask == "boolean" else np.where(keeps, 0, -np.inf).astype(DTYPE)

    def last_rows(self, x: Any) -> np.typing.NDArray[np.float64]:
        return gpu.last_rows(x, CHECKED_ROWS, self.shape[3], DTYPE)[None, None]

    def check(self, name: str, x: Any, g: Any, results: tuple[Any, Any], dropout: Any) -> None:
        """`results` are the output and the gradient of x."""
        softmax = oracle.Softmax(self.last_rows(x), self.padding()[-1:], SCALE, dropout=dropout)
        expected = softmax.forward(), softmax.backward(self.last_rows(g))[0]
        for result, value in zip(results, expected, strict=True):
            allowed = 4e-3 * np.abs(value).max() + 2**-24
            np.testing.assert_allclose(self.last_rows(result), value, 0, allowed, err_msg=name)


def jobs(with_torch: bool) -> Iterator[Job]:
    cases = [Case(shape, mask) for shape in USUAL for mask in ("boolean", "additive")]
    for case in cases + [Case(shape, "boolean") for shape in OTHERS]:
        yield "softmax", functools.partial(measure, case, with_torch)


def measure(case: Case, with_torch: bool = False) -> Row:
    traffic, mask = 2 * case.size, paddle.to_tensor(case.padding())
    scores, gradients = ([[gpu.random(case.shape, DTYPE)] for _ in range(2)] for _ in range(2))

    def forward(_: int, x: Tensor) -> list[Tensor]:
        return [masked_softmax_dropout(x, mask, p=P, scale=SCALE)]

    def step(i: int) -> list[Tensor]:
        return forward(i, *scores[i % 2])

    paddle.seed(SEED)
    (out,) = step(0)
    paddle.seed(SEED)
    (of_scores,) = prepare_backward(forward, scores[:1], gradients[:1])()
    batch, heads, queries, _ = case.shape
    rows = np.ix_([batch - 1], [heads - 1], range(queries - CHECKED_ROWS, queries))
    dropout = oracle.dropout(case.shape, P, SEED, rows=rows)
    case.check("ours", scores[0][0], gradients[0][0], (out, of_scores), dropout)

    shape, variant = ",".join(map(str, case.shape)), f"softmax, {case.mask} padding"
    row = Row("softmax", shape, variant, gpu.time_queued(step, traffic), gpu.time_copy(traffic))
    row.call = gpu.time_calls(step, gpu.launches(traffic), paddle.device.cuda.synchronize)
    row.backward = time_backward(forward, scores, gradients, 3 * case.size)
    row.backward_copy = gpu.time_copy(3 * case.size)
    if with_torch and case.shape in USUAL:
        leaf = scores[0][0].detach()
        leaf.stop_gradient = False
        row.saved_bytes["ours"] = saved_bytes(lambda: forward(0, leaf))
        _add_torch(row, case, "unfused PyTorch", lambda function: function)
    if with_torch:
        _add_torch(row, case, "torch.compile", torch_gpu.compiled)
    return row


def _add_torch(row: Row, case: Case, name: str, prepare: Callable[[Any], Any]) -> None:
    import torch

    mask = torch.tensor(case.padding())[:, None, None].cuda()

    def unfused(x: Any) -> Any:
        x = x * SCALE
        x = torch.where(mask, x, -math.inf) if case.mask == "boolean" else x + mask
        return torch.dropout(x.softmax(-1), P, True)

    def make() -> tuple[list[Any], list[Any]]:
        return [torch_gpu.random(case.shape, DTYPE)], [torch_gpu.random(case.shape, DTYPE)]

    function, sizes = prepare(unfused), []
    (x,), (g,) = make()

    def note(saved: Any) -> Any:
        sizes.append(saved.nbytes)
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        out = function(x.requires_grad_())
    (of_x,) = torch.autograd.grad(out, x, g, retain_graph=True)
    case.check(name, x, g, (out, of_x), (case.last_rows(out) != 0) / (1 - P))
    row.saved_bytes[name] = sum(sizes)
    row.peers |= torch_gpu.time_both_ways(name, function, make, 1, 2 * case.size)
