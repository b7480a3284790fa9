"""masked_softmax_dropout in float16. Its shape's `seq` is the queries, and `head_dim` the keys."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from benchmarks.problem import SEED
from benchmarks.work import Array, Floats, Function, Sample, Work
from fused_rope_paddle import masked_softmax_dropout
from tests.support import oracle

DTYPE, P, SCALE = "float16", 0.1, 0.125


@dataclasses.dataclass(frozen=True)
class Softmax(Work):
    mask: str = "boolean"  # Or "additive". It is of padding.

    variables = 1
    can_be_captured = False

    @property
    def variant(self) -> str:
        return f"softmax, {self.mask} mask"

    @property
    def inputs(self) -> list[Array]:
        batch, queries, heads, _, keys = self.shape
        return [Array(batch, queries, heads, keys, DTYPE, "bhsd")]

    @property
    def outputs(self) -> list[Array]:
        return self.inputs

    def _padding(self) -> NDArray[Any]:
        batch, keys = self.shape.batch, self.shape.head_dim
        keeps = np.arange(keys) < np.random.default_rng(0).integers(keys // 2, keys, (batch, 1))
        return keeps if self.mask == "boolean" else np.where(keeps, 0, -np.inf).astype(DTYPE)

    def fused(self) -> Function:
        mask = paddle.to_tensor(self._padding())
        return lambda x: [masked_softmax_dropout(x, mask, p=P, scale=SCALE)]

    def chain(self) -> Function:
        import torch

        mask, is_boolean = (
            torch.tensor(self._padding())[:, None, None].cuda(),
            self.mask == "boolean",
        )

        def chain(x: Any) -> list[Any]:
            x = torch.where(mask, x * SCALE, -math.inf) if is_boolean else x * SCALE + mask
            return [torch.dropout(x.softmax(-1), P, True)]

        return chain

    def _oracle(self, sample: Sample) -> oracle.Softmax:
        """Each token is a batch with one query."""
        batches, queries = sample.tokens.T[:, :, None, None]
        if sample.peer_outputs:
            dropout = (sample.peer_outputs[0][:, :, None] != 0) / (1 - P)
        else:
            rows = batches, np.arange(self.shape.q_heads)[:, None], queries
            dropout = oracle.dropout(self.inputs[0].shape, P, SEED, rows=rows)
        mask = self._padding()[batches.ravel()]
        return oracle.Softmax(sample.inputs[0][:, :, None], mask, SCALE, dropout=dropout)

    def forward(self, sample: Sample) -> list[Floats]:
        return [self._oracle(sample).forward()[:, :, 0]]

    def backward(self, sample: Sample) -> list[Floats]:
        return [self._oracle(sample).backward(sample.incoming[0][:, :, None])[0][:, :, 0]]
