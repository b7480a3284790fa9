"""Checks and times apply_rotary_pos_emb and fused_partial_rope, on the calls that models make.

The peers are the chain of ops in model code, in PyTorch: as it is, and compiled.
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
from fused_rope_paddle import apply_rotary_pos_emb, fused_partial_rope
from tests.support.oracle import Applied

DTYPE, SWAP = "bfloat16", [0, 2, 1, 3]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    tokens: tuple[int, ...]  # Batch and sequence, or a tower's tokens.
    heads: tuple[int, ...]  # Of q, and of k if there is one.
    head_dim: int
    columns: int  # Of the tables, which have a row for each token.
    pairing: str = "half"
    per_pair: bool = False
    transposed: bool = True  # q is a [batch, heads, seq, head_dim] view of a projection.
    table_dtype: str = DTYPE
    trailing: bool = False  # Through fused_partial_rope.
    learned: bool = False

    @property
    def start(self) -> int:
        return self.head_dim - self.columns if self.trailing else 0

    @property
    def operand_bytes(self) -> int:
        return math.prod(self.tokens) * sum(self.heads) * self.head_dim * gpu.item_bytes(DTYPE)

    @property
    def table_bytes(self) -> int:
        return 2 * math.prod(self.tokens) * self.columns * gpu.item_bytes(self.table_dtype)

    def inputs(self, random: Callable[[Sequence[int], str], Any]) -> list[Any]:
        """The operands and then the tables, in Paddle or in PyTorch."""
        operands = [random([*self.tokens, heads, self.head_dim], DTYPE) for heads in self.heads]
        tables = [random([*self.tokens, 1, self.columns], self.table_dtype) for _ in range(2)]
        if not self.transposed:
            return operands + tables
        return [
            x.transpose(SWAP) if isinstance(x, Tensor) else x.permute(SWAP)
            for x in operands + tables
        ]

    def last_token(self, x: Any, dtype: str = DTYPE) -> NDArray[np.float64]:
        """[heads, head_dim], of a tensor with any strides."""
        strides, heads = x.strides if isinstance(x, Tensor) else x.stride(), -2 - self.transposed
        extents = list(x.shape)
        extents[heads] = extents[-1] = 1
        offset = int(np.dot(np.array(extents) - 1, strides)) * gpu.item_bytes(dtype)
        return gpu.read_rows(
            x.data_ptr() + offset, x.shape[heads], x.shape[-1], strides[heads], dtype
        )

    def oracle(self, inputs: Sequence[Any]) -> Applied:
        cos, sin = (self.last_token(x, self.table_dtype) for x in inputs[-2:])
        return Applied(cos, sin, self.pairing, self.per_pair, self.start)

    def check(self, name: str, results: Sequence[Any], expected: Sequence[Any]) -> None:
        for i, (result, value) in enumerate(zip(results, expected, strict=True)):
            actual = self.last_token(result, DTYPE if i < len(self.heads) else self.table_dtype)
            np.testing.assert_allclose(actual, value, 2**-6, 2**-5, err_msg=f"{name}, {self.name}")


CASES = [
    Case("Llama, Qwen", (4, 4096), (32, 8), 128, 128),
    Case("Llama, float32 tables", (4, 4096), (32, 8), 128, 128, table_dtype="float32"),
    Case("ERNIE, adjacent per pair", (4, 4096), (20, 4), 128, 64, "adjacent", per_pair=True),
    Case("gpt-oss, per pair", (4, 4096), (64, 8), 64, 32, per_pair=True),
    Case("GLM-4.5, half the head", (2, 4096), (96, 8), 128, 64),
    Case("DeepSeek, to half", (2, 4096), (128, 1), 64, 64, "adjacent_to_half"),
    Case(
        "fused_partial_rope",
        (1, 4096),
        (128,),
        192,
        64,
        "adjacent_to_half",
        False,
        False,
        trailing=True,
    ),
    Case("Qwen-VL tower", (32768,), (16, 16), 80, 80, transposed=False, table_dtype="float32"),
    Case("Llama, learned tables", (4, 4096), (32, 8), 128, 128, learned=True),
]


def jobs(with_torch: bool) -> Iterator[Job]:
    for case in CASES:
        yield "apply", functools.partial(_measure, case, with_torch)


def _measure(case: Case, with_torch: bool) -> Row:
    traffic, count = 2 * case.operand_bytes + case.table_bytes, len(case.heads)
    sets = [case.inputs(gpu.random) for _ in range(gpu.input_sets(traffic))]
    variables = [each[: count + 2 * case.learned] for each in sets]

    def forward(i: int, *given: Tensor) -> Sequence[Tensor]:
        q, *others, cos, sin = *given, *sets[i % len(sets)][len(given) :]
        if case.trailing:
            return [fused_partial_rope(q, cos, sin)]
        outputs = apply_rotary_pos_emb(q, others[0], cos, sin, None, case.pairing, case.per_pair)
        return outputs

    def step(i: int) -> Sequence[Tensor]:
        return forward(i, *variables[i % len(sets)])

    gradients = [case.inputs(gpu.random)[:count] for _ in sets]
    oracle = case.oracle(sets[0])
    xs, gs = ([case.last_token(x) for x in each[0][:count]] for each in (sets, gradients))
    case.check("forward", step(0), [*map(oracle.forward, xs)])
    expected = [*map(oracle.backward, gs)]
    expected += [*np.sum([*map(oracle.table_gradients, xs, gs)], axis=0)] if case.learned else []
    case.check("backward", prepare_backward(forward, variables[:1], gradients[:1])(), expected)

    shape = ",".join(map(str, (*case.tokens, *case.heads, case.head_dim)))
    row = Row("apply", shape, case.name, gpu.time_steps(step, traffic), gpu.time_copy(traffic))
    if case.learned:  # It also reads the operands, and writes the tables' gradients.
        traffic += case.operand_bytes + case.table_bytes
        row.backward_copy = gpu.time_copy(traffic)
    row.backward = time_backward(forward, variables, gradients, traffic)
    if with_torch:
        chain = functools.partial(_chain, case)
        _add_torch(row, case, "PyTorch", chain, traffic)
        _add_torch(row, case, "torch.compile", torch_gpu.compiled(chain), traffic)
    return row


def _chain(case: Case, *inputs: Any) -> list[Any]:
    import torch

    *operands, cos, sin = inputs
    is_adjacent = case.pairing == "adjacent"
    if case.per_pair:
        cos, sin = (
            x.repeat_interleave(2, -1) if is_adjacent else torch.cat([x, x], -1) for x in (cos, sin)
        )
    outputs, end = [], case.start + cos.shape[-1]
    for whole in operands:
        x = torch_gpu.rotated(whole[..., case.start : end], cos, sin, case.pairing).to(whole.dtype)
        is_whole = x.shape == whole.shape
        outputs.append(
            x if is_whole else torch.cat([whole[..., : case.start], x, whole[..., end:]], -1)
        )
    return outputs


def _add_torch(row: Row, case: Case, name: str, chain: Callable[..., Any], traffic: int) -> None:
    count = len(case.heads)

    def make() -> tuple[list[Any], list[Any]]:
        return case.inputs(torch_gpu.random), case.inputs(torch_gpu.random)[:count]

    inputs = case.inputs(torch_gpu.random)
    expected = [case.oracle(inputs).forward(case.last_token(x)) for x in inputs[:count]]
    case.check(name, chain(*inputs), expected)
    row.peers |= torch_gpu.time_both_ways(name, chain, make, count + 2 * case.learned, traffic)
