"""Unfused rotations as model libraries write them, for patch(model)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

Pair = tuple[Tensor, Tensor]


def rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return paddle.concat([-x[..., half:], x[..., :half]], axis=-1)


def rope_of_llama(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def rope_by_ids(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, ids: Tensor) -> Pair:
    cos, sin = cos[ids].unsqueeze(1), sin[ids].unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def rope_at_an_offset(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offset: int) -> Pair:
    cos, sin = cos[offset : offset + q.shape[2]], sin[offset : offset + q.shape[2]]
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def rope_in_sections(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sizes: list[int]) -> Pair:
    cos, sin = (
        paddle.concat([x[i % 3] for i, x in enumerate(table.split(sizes * 2, -1))], -1).unsqueeze(1)
        for table in (cos, sin)
    )
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


class Layers(nn.Layer):
    """A step of a model in which each layer only rotates."""

    def __init__(self, rotation: Callable[..., Pair], count: int) -> None:
        super().__init__()
        self.rotation, self.count = rotation, count

    def forward(self, *args: Any) -> None:
        for _ in range(self.count):
            self.rotation(*args)
