"""The rotation of q and k, with or without their norm: by tables, and by position."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

import fused_rope_paddle as library
from benchmarks.work import EPS, Array, Floats, Function, Random, Sample, Work, weight
from tests.support.oracle import Applied, HeadNorm

BY_HEAD, ACROSS_HEADS = "by head", "across heads"
APPLY, DROP_IN, PARTIAL = "tables", "the drop-in's tables", "fused_partial_rope"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
OFFSET = 1000


def rotated_in_torch(x: Any, cos: Any, sin: Any, pairing: str) -> Any:
    import torch

    if pairing == "adjacent_to_half":
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    if pairing == "adjacent":
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)
    return x * cos + turned * sin


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotation(Work):
    """Its inputs are the operands, then any weights, then any tables."""

    pairing: str = "half"
    dtype: str = "bfloat16"
    layout: str = "bshd"  # "bhsd", "sbhd", or "shd" for packed tokens.
    transposed: bool = False  # The layout is "bhsd", and in memory "bshd".
    projection: bool = False  # q and k are slices of one tensor, which holds v too.
    start: int = 0
    window: int = 0  # Its width, if that is not the rest of the head.
    norm: str = ""
    weight_offset: float = 0.0

    @abc.abstractmethod
    def applied(self, sample: Sample) -> Applied: ...

    def describe(self, *angles: str) -> str:
        words = [
            f"norm {self.norm}" * bool(self.norm),
            "weight offset" * bool(self.weight_offset),
            *angles,
            self.pairing * (self.pairing != "half"),
            f"window of {self.width}" * (self.width != self.shape.head_dim),
            f"from {self.start}" * bool(self.start),
            self.dtype * (self.dtype != "bfloat16"),
            "transposed" if self.transposed else self.layout * (self.layout != "bshd"),
            "one projection" * self.projection,
        ]
        return ", ".join(filter(None, words))

    @property
    def width(self) -> int:
        return self.window or self.shape.head_dim - self.start

    @property
    def operands(self) -> list[Array]:
        batch, seq, _, _, head_dim = self.shape
        options = self.dtype, "bhsd" if self.transposed else self.layout, self.transposed
        return [Array(batch, seq, heads, head_dim, *options) for heads in self.shape.heads]

    @property
    def weights(self) -> list[Array]:
        spans = [heads if self.norm == ACROSS_HEADS else 1 for heads in self.shape.heads]
        return [weight(span * self.shape.head_dim, self.dtype) for span in spans if self.norm]

    @property
    def saved_bytes(self) -> int:
        return super().saved_bytes if self.norm else 0

    def make_inputs(self, random: Random) -> list[Any]:
        if not self.projection:
            return super().make_inputs(random)
        batch, seq, q_heads, k_heads, head_dim = self.shape
        qkv = random([batch, seq, q_heads + 2 * k_heads, head_dim], self.dtype)
        views = [qkv[:, :, :q_heads], qkv[:, :, q_heads : q_heads + k_heads]]
        views = [x.transpose([0, 2, 1, 3]) if self.transposed else x for x in views]
        return views + [x.make(random) for x in self.inputs[2:]]

    def norm_arguments(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        if not self.norm:
            return {}
        return {"q_weight": inputs[2], "k_weight": inputs[3], "weight_offset": self.weight_offset}

    def _norms(self, sample: Sample) -> list[HeadNorm]:
        weights = [x[0, 0] for x in sample.inputs[2:4]] if self.norm else [None] * 2
        return [HeadNorm(x, EPS, self.weight_offset) for x in weights[: len(self.operands)]]

    def forward(self, sample: Sample) -> list[Floats]:
        pairs = zip(self._norms(sample), sample.inputs, strict=False)
        return [self.applied(sample).forward(norm.forward(x)) for norm, x in pairs]

    def backward(self, sample: Sample) -> list[Floats]:
        triples = zip(self._norms(sample), sample.inputs, sample.incoming, strict=False)
        return [norm.backward(x, self.applied(sample).backward(g))[0] for norm, x, g in triples]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByTables(Rotation):
    """The outputs keep the inputs' order in memory."""

    call: str = APPLY
    float32_tables: bool = False
    per_batch: bool = False
    per_pair: bool = False
    with_ids: bool = False
    learned: bool = False

    @property
    def variant(self) -> str:
        tables = "learned " * self.learned + "float32 " * self.float32_tables + self.call
        tables += " per batch" * self.per_batch + " per pair" * self.per_pair
        return self.describe(tables, "ids" * self.with_ids)

    @property
    def inputs(self) -> list[Array]:
        rows = self.shape.batch if self.per_batch else 1, self.shape.seq
        dtype = "float32" if self.float32_tables else self.dtype
        layout = {APPLY: "bsd", DROP_IN: "sd", PARTIAL: "bshd"}[self.call]
        table = Array(*rows, 1, self.width // 2 if self.per_pair else self.width, dtype, layout)
        return [*self.operands, *self.weights, table, table]

    @property
    def outputs(self) -> list[Array]:
        return self.operands

    @property
    def variables(self) -> int:
        return len(self.inputs) - (0 if self.learned else 2)

    @property
    def saved_bytes(self) -> int:
        return sum(x.size for x in self.inputs) if self.learned else super().saved_bytes

    def fused(self) -> Function:
        ids = paddle.to_tensor(np.arange(self.shape.seq)) if self.with_ids else None
        heads_dim, adjacent = self.operands[0].layout.index("h"), self.pairing == "adjacent"

        def apply(*inputs: Tensor) -> Sequence[Any]:
            q, k, *_, cos, sin = inputs
            options = (heads_dim, self.pairing, self.per_pair, self.start)
            return library.apply_rotary_pos_emb(
                q, k, cos, sin, *options, **self.norm_arguments(inputs)
            )

        def drop_in(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Any]:
            return library.fused_rotary_position_embedding(q, k, None, sin, cos, ids, adjacent)[:2]

        def partial(*inputs: Tensor) -> Sequence[Any]:
            return [library.fused_partial_rope(*inputs)]

        functions: dict[str, Function] = {APPLY: apply, DROP_IN: drop_in, PARTIAL: partial}
        return functions[self.call]

    def applied(self, sample: Sample) -> Applied:
        return Applied(*sample.inputs[-2:], self.pairing, self.per_pair, self.start)

    def backward(self, sample: Sample) -> list[Floats]:
        gradients = super().backward(sample)
        if self.learned:
            of_tables = map(self.applied(sample).table_gradients, sample.inputs, sample.incoming)
            gradients += [*np.sum([*of_tables], axis=0)]
        return gradients

    def for_torch(self) -> Work:
        """Without views, for which PyTorch's backward would add a copy of each gradient."""
        return dataclasses.replace(self, layout="bshd", transposed=False, projection=False)

    def chain(self) -> Function:
        import torch

        if self.per_pair or self.start or self.call == PARTIAL:
            return super().chain()
        norm, offset, pairing, width = self.norm, self.weight_offset, self.pairing, self.width

        def chain(*inputs: Any) -> list[Any]:
            cos, sin, outputs = inputs[-2].unsqueeze(-2), inputs[-1].unsqueeze(-2), []
            for i, x in enumerate(inputs[:2]):
                if norm:
                    rows = x.flatten(2) if norm == ACROSS_HEADS else x
                    scale = inputs[2 + i] + offset if offset else inputs[2 + i]
                    x = torch.nn.functional.rms_norm(rows, scale.shape, scale, EPS).view(x.shape)
                if width == x.shape[-1]:
                    outputs.append(rotated_in_torch(x, cos, sin, pairing).to(x.dtype))
                else:
                    window = rotated_in_torch(x[..., :width], cos, sin, pairing).to(x.dtype)
                    outputs.append(torch.cat([window, x[..., width:]], -1))
            return outputs

        return chain


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByPosition(Rotation):
    """Through the layer, which computes the angles. The outputs are contiguous."""

    source: str = "a base"  # Or "an offset", "ids", "YaRN", "three axes" or "packed sequences".
    in_place: bool = False

    @property
    def variant(self) -> str:
        return self.describe(f"angles from {self.source}", "in place" * self.in_place)

    @property
    def inputs(self) -> list[Array]:
        return self.operands + self.weights

    @property
    def outputs(self) -> list[Array]:
        return [dataclasses.replace(x, transposed=False) for x in self.operands]

    @property
    def variables(self) -> int:
        return 0 if self.in_place else len(self.inputs)

    def _layer(self) -> library.RotaryEmbedding:
        return library.RotaryEmbedding(
            self.shape.head_dim,
            pairing=self.pairing,
            rotary_start=self.start,
            rotary_dim=self.width,
            scaling=YARN if self.source == "YaRN" else None,
            axes=[i % 3 for i in range(self.width // 2)] if self.source == "three axes" else None,
            layout="thd" if self.layout == "shd" else self.operands[0].layout,
        )

    def _bounds(self) -> NDArray[np.int64]:
        """Of packed sequences, which average 27 tokens."""
        seq = self.shape.seq
        return np.unique([0, *np.random.default_rng(0).integers(seq, size=seq // 27), seq])

    def _ids(self) -> NDArray[np.int64]:
        """[axes, batch, seq]"""
        batch, seq = self.shape[:2]
        if self.source == "three axes":
            return np.random.default_rng(0).integers(seq, size=(3, batch, seq))
        ids = np.arange(seq) + OFFSET * (self.source == "an offset")
        if self.source == "packed sequences":
            ids -= np.repeat(self._bounds()[:-1], np.diff(self._bounds()))
        return np.tile(ids, (1, batch, 1))

    def _positions(self) -> int | Tensor | None:
        if self.source == "packed sequences":
            return library.packed_positions(paddle.to_tensor(self._bounds()), self.shape.seq)
        if self.source in ("ids", "three axes"):
            return paddle.to_tensor(self._ids()[0] if self.source == "ids" else self._ids())
        return OFFSET if self.source == "an offset" else None

    def fused(self) -> Function:
        layer, positions = self._layer(), self._positions()
        call: Function = layer.rotate_ if self.in_place else layer
        return lambda *inputs: call(*inputs[:2], positions, **self.norm_arguments(inputs))

    def applied(self, sample: Sample) -> Applied:
        layer, ids = self._layer(), self._ids()[:, sample.tokens[:, 0], sample.tokens[:, 1]]
        angles = (ids.T[:, list(layer.axes or [0])] * layer.frequencies)[:, None]
        cos, sin = (layer.amplitude * f(angles) for f in (np.cos, np.sin))
        return Applied(cos, sin, self.pairing, True, self.start)

    def for_torch(self) -> Work:
        """Model code reads tables."""
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(Rotation)}
        return ByTables(**shared).for_torch()
