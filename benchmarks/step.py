"""Checks and times the training step before attention: the q/k norm with RoPE, and split_mla_kv.

The peers are the separate passes of model code, in PyTorch: as they are, and compiled.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from benchmarks import gpu, torch_gpu
from benchmarks.backward import prepare_backward, time_backward
from benchmarks.results import Job, Row
from fused_rope_paddle import apply_rotary_pos_emb, split_mla_kv
from tests.support.oracle import Applied, HeadNorm, MlaSplit

DTYPE = "bfloat16"
Shapes = list[tuple[int, ...]]
Arrays = list[NDArray[np.float64]]


@dataclasses.dataclass(frozen=True)
class QkNorm:
    """Each case's inputs are two operands, any weights, and two tables."""

    name: str
    tokens: tuple[int, int]
    heads: tuple[int, int]
    dim: int
    pairing: str = "half"
    offset: float = 0.0
    spans: bool = False
    saves_inputs = True

    def input_shapes(self) -> Shapes:
        weights = [(self.dim * (h if self.spans else 1),) for h in self.heads]
        return [*self.output_shapes(), *weights, *[(1, self.tokens[1], 1, self.dim)] * 2]

    def output_shapes(self) -> Shapes:
        return [(*self.tokens, h, self.dim) for h in self.heads]

    def fused(self, *inputs: Tensor) -> Sequence[Any]:
        q, k, q_weight, k_weight, cos, sin = inputs
        return apply_rotary_pos_emb(
            q,
            k,
            cos,
            sin,
            None,
            self.pairing,
            q_weight=q_weight,
            k_weight=k_weight,
            weight_offset=self.offset,
        )

    def chain(self, *inputs: Any) -> list[Any]:
        import torch

        outputs = []
        for x, weight in zip(inputs[:2], inputs[2:4], strict=True):
            rows = x.flatten(2) if self.spans else x
            weight = weight + self.offset if self.offset else weight
            x = torch.nn.functional.rms_norm(rows, weight.shape, weight, 1e-6).view(x.shape)
            outputs.append(torch_gpu.rotated(x, inputs[4], inputs[5], self.pairing))
        return outputs

    def expected(self, inputs: Arrays, incoming: Arrays) -> tuple[Arrays, Arrays]:
        applied = Applied(*inputs[4:], self.pairing)
        norms = [HeadNorm(w[0], offset=self.offset) for w in inputs[2:4]]
        return (
            [applied.forward(norms[i].forward(inputs[i])) for i in (0, 1)],
            [norms[i].backward(inputs[i], applied.backward(incoming[i]))[0] for i in (0, 1)],
        )


@dataclasses.dataclass(frozen=True)
class Mla:
    name: str
    tokens: tuple[int, int]
    heads: int
    nope: int = 128
    rope: int = 64
    v: int = 128
    saves_inputs = False

    def input_shapes(self) -> Shapes:
        operands = [(*self.tokens, self.heads, self.nope + self.v), (*self.tokens, 1, self.rope)]
        return [*operands, *[(1, self.tokens[1], 1, self.rope)] * 2]

    def output_shapes(self) -> Shapes:
        return [(*self.tokens, self.heads, width) for width in (self.nope + self.rope, self.v)]

    def fused(self, *inputs: Tensor) -> Sequence[Any]:
        return split_mla_kv(*inputs, nope_dim=self.nope)

    def chain(self, *inputs: Any) -> list[Any]:
        import torch

        kv, k_rope, cos, sin = inputs
        shared = torch_gpu.rotated(k_rope, cos, sin, "adjacent_to_half").expand(
            -1, -1, self.heads, -1
        )
        return [torch.cat([kv[..., : self.nope], shared], -1), kv[..., self.nope :].contiguous()]

    def expected(self, inputs: Arrays, incoming: Arrays) -> tuple[Arrays, Arrays]:
        split = MlaSplit(Applied(*inputs[2:], "adjacent_to_half"), self.nope)
        return (
            [x[0, 0] for x in split.forward(*(x[None, None] for x in inputs[:2]))],
            [x[0, 0] for x in split.backward(*(x[None, None] for x in incoming))],
        )


CASES: list[QkNorm | Mla] = [
    QkNorm("Qwen3-8B", (4, 4096), (32, 8), 128),
    QkNorm("Qwen3-235B", (2, 4096), (64, 4), 128),
    QkNorm("Gemma 3 12B", (4, 4096), (16, 8), 256, offset=1.0),
    QkNorm("Gemma 3 27B", (4, 4096), (32, 16), 128, offset=1.0),
    QkNorm("Wan 14B, across heads", (1, 16384), (40, 40), 128, "adjacent", spans=True),
    QkNorm("Wan 1.3B, across heads", (1, 32760), (12, 12), 128, "adjacent", spans=True),
    QkNorm("OLMo 2 32B, across heads", (4, 4096), (40, 8), 128, spans=True),
    Mla("DeepSeek-V3", (1, 4096), 128),
    Mla("DeepSeek-V2-Lite", (4, 4096), 16),
]


def jobs(with_torch: bool) -> Iterator[Job]:
    for case in CASES:
        yield "step", functools.partial(measure, case, with_torch)


def _bytes(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes)) * gpu.item_bytes(DTYPE)


def _last_token(tensors: Sequence[Any]) -> Arrays:
    return [gpu.last_rows(x, math.prod(x.shape[-2:-1]), x.shape[-1], DTYPE) for x in tensors]


def _check(name: str, results: Sequence[Any], expected: Arrays) -> None:
    for actual, value in zip(_last_token(results), expected, strict=True):
        np.testing.assert_allclose(actual, value, 2**-6, 2**-4, err_msg=name)


def measure(case: QkNorm | Mla, with_torch: bool = False) -> Row:
    shapes, outputs = case.input_shapes(), case.output_shapes()
    traffic = _bytes(shapes + outputs)
    backward_traffic = traffic + _bytes(shapes[:2]) * case.saves_inputs
    sets = [[gpu.random(x, DTYPE) for x in shapes] for _ in range(gpu.input_sets(traffic))]
    variables = [each[:-2] for each in sets]
    gradients = [[gpu.random(x, DTYPE) for x in outputs] for _ in sets]

    def forward(i: int, *given: Tensor) -> Sequence[Tensor]:
        return case.fused(*given, *sets[i % len(sets)][-2:])

    def step(i: int) -> Sequence[Tensor]:
        return forward(i, *variables[i % len(sets)])

    expected = case.expected(_last_token(sets[0]), _last_token(gradients[0]))
    _check(case.name, step(0), expected[0])
    _check(case.name, prepare_backward(forward, variables[:1], gradients[:1])()[:2], expected[1])

    shape = ",".join(map(str, (*shapes[0][:3], *shapes[1][2:])))
    row = Row("step", shape, case.name, gpu.time_steps(step, traffic), gpu.time_copy(traffic))
    row.backward_copy = gpu.time_copy(backward_traffic)
    row.backward = time_backward(forward, variables, gradients, backward_traffic)
    if with_torch:
        _add_torch(row, case, "PyTorch", case.chain, traffic)
        _add_torch(row, case, "torch.compile", torch_gpu.compiled(case.chain), traffic)
    return row


def _add_torch(
    row: Row, case: QkNorm | Mla, name: str, chain: Callable[..., Any], traffic: int
) -> None:
    def make() -> tuple[list[Any], list[Any]]:
        inputs = [torch_gpu.random(x, DTYPE) for x in case.input_shapes()]
        return inputs, [torch_gpu.random(x, DTYPE) for x in case.output_shapes()]

    inputs, gradients = make()
    _check(name, chain(*inputs), case.expected(_last_token(inputs), _last_token(gradients))[0])
    row.peers |= torch_gpu.time_both_ways(name, chain, make, len(inputs) - 2, traffic)
