"""The ops that do more than rotate: rms_norm_rope, split_qkv and split_mla_kv."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from benchmarks.rotation import BY_HEAD, ByPosition, rotated_in_torch
from benchmarks.work import EPS, Array, Floats, Function, Sample, Work, weight
from fused_rope_paddle import RotaryEmbedding, rms_norm_rope, split_mla_kv
from tests.support.oracle import Applied, HeadNorm, MlaSplit, frequencies


def _norm_in_torch(x: Any, scale: Any) -> Any:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * scale


@dataclasses.dataclass(frozen=True)
class RmsNormRope(Work):
    pairing: str = "adjacent"
    out_dtype: str = "bfloat16"

    @property
    def variant(self) -> str:
        return f"rms_norm_rope, {self.pairing}" + f", to {self.out_dtype}" * (not self.variables)

    @property
    def inputs(self) -> list[Array]:
        batch, seq, heads, _, width = self.shape
        return [Array(batch, seq, heads, width), weight(width), *[Array(1, seq, 1, width)] * 2]

    @property
    def outputs(self) -> list[Array]:
        return [dataclasses.replace(self.inputs[0], dtype=self.out_dtype)]

    @property
    def variables(self) -> int:
        return 2 if self.out_dtype == "bfloat16" else 0

    def fused(self) -> Function:
        return lambda x, scale, cos, sin: [
            rms_norm_rope(x, cos, sin, scale, pairing=self.pairing, out_dtype=self.out_dtype)
        ]

    def chain(self) -> Function:
        pairing = self.pairing
        return lambda x, scale, cos, sin: [
            rotated_in_torch(_norm_in_torch(x, scale), cos, sin, pairing).to(x.dtype)
        ]

    def forward(self, sample: Sample) -> list[Floats]:
        x, scale, cos, sin = sample.inputs
        return [Applied(cos, sin, self.pairing).forward(HeadNorm(scale[0, 0], EPS).forward(x))]

    def backward(self, sample: Sample) -> list[Floats]:
        x, scale, cos, sin = sample.inputs
        turned_back = Applied(cos, sin, self.pairing).backward(sample.incoming[0])
        return [HeadNorm(scale[0, 0], EPS).backward(x, turned_back)[0]]


@dataclasses.dataclass(frozen=True)
class SplitQkv(Work):
    variant = "split_qkv, norm by head"
    variables = 3

    @property
    def _counts(self) -> list[int]:
        return [*self.shape.heads, self.shape.k_heads]

    @property
    def inputs(self) -> list[Array]:
        batch, seq, _, _, width = self.shape
        return [Array(batch, seq, 1, sum(self._counts) * width, layout="bsd"), *[weight(width)] * 2]

    @property
    def outputs(self) -> list[Array]:
        return [Array(*self.shape[:2], heads, self.shape.head_dim) for heads in self._counts]

    @property
    def saved_bytes(self) -> int:
        return super().saved_bytes - self.outputs[2].size  # It has no need of v's values.

    def fused(self) -> Function:
        layer, (heads, kv_heads) = RotaryEmbedding(self.shape.head_dim), self.shape.heads
        return lambda qkv, q_weight, k_weight: layer.split_qkv(
            qkv, heads, kv_heads, q_weight=q_weight, k_weight=k_weight
        )

    def chain(self) -> Function:
        import torch

        counts, width = self._counts, self.shape.head_dim
        angles = torch.tensor(np.outer(np.arange(self.shape.seq), frequencies(10000.0, width)))
        cos, sin = (x[:, None].float().cuda() for x in (angles.cos(), angles.sin()))

        def chain(qkv: Any, q_weight: Any, k_weight: Any) -> list[Any]:
            q, k, v = qkv.unflatten(-1, (-1, width)).split(counts, 2)
            outputs = []
            for x, scale in ((q, q_weight), (k, k_weight)):
                a, b = _norm_in_torch(x, scale).chunk(2, -1)
                outputs.append(torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(v.dtype))
            return [*outputs, v.contiguous()]

        return chain

    def _unpacked(self, sample: Sample) -> tuple[ByPosition, Sample, Floats]:
        """The same work on q and k, its sample, and v."""
        heads = sample.inputs[0].reshape(len(sample.tokens), -1, self.shape.head_dim)
        q, k, v = np.split(heads, np.cumsum(self.shape.heads), axis=1)
        unpacked = dataclasses.replace(sample, inputs=[q, k, *sample.inputs[1:]])
        return ByPosition(self.shape, norm=BY_HEAD), unpacked, v

    def forward(self, sample: Sample) -> list[Floats]:
        work, unpacked, v = self._unpacked(sample)
        return [*work.forward(unpacked), v]

    def backward(self, sample: Sample) -> list[Floats]:
        work, unpacked, _ = self._unpacked(sample)
        parts = np.concatenate([*work.backward(unpacked), sample.incoming[2]], axis=1)
        return [parts.reshape(sample.inputs[0].shape)]


@dataclasses.dataclass(frozen=True)
class SplitMlaKv(Work):
    """v and the part of k that does not rotate each have `head_dim` elements."""

    rope_dim: int = 64

    variant = "split_mla_kv"
    variables = 2
    saved_bytes = 0

    @property
    def inputs(self) -> list[Array]:
        batch, seq, heads, _, width = self.shape
        shared, table = (Array(rows, seq, 1, self.rope_dim) for rows in (batch, 1))
        return [Array(batch, seq, heads, 2 * width), shared, table, table]

    @property
    def outputs(self) -> list[Array]:
        batch, seq, heads, _, width = self.shape
        return [Array(batch, seq, heads, each) for each in (width + self.rope_dim, width)]

    def fused(self) -> Function:
        def fused(*inputs: Tensor) -> Sequence[Tensor]:
            return split_mla_kv(*inputs, nope_dim=self.shape.head_dim)

        return fused

    def chain(self) -> Function:
        import torch

        heads, width = self.shape.q_heads, self.shape.head_dim

        def chain(kv: Any, k_rope: Any, cos: Any, sin: Any) -> list[Any]:
            shared = rotated_in_torch(k_rope, cos, sin, "adjacent_to_half")
            k = torch.cat([kv[..., :width], shared.expand(-1, -1, heads, -1)], -1)
            return [k, kv[..., width:].contiguous()]

        return chain

    def _oracle(self, sample: Sample) -> MlaSplit:
        return MlaSplit(Applied(*sample.inputs[2:], "adjacent_to_half"), self.shape.head_dim)

    def forward(self, sample: Sample) -> list[Floats]:
        return [x[0] for x in self._oracle(sample).forward(*(x[None] for x in sample.inputs[:2]))]

    def backward(self, sample: Sample) -> list[Floats]:
        return [x[0] for x in self._oracle(sample).backward(*(x[None] for x in sample.incoming))]
