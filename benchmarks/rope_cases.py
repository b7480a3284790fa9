"""The rotations that are timed."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.gpu import item_bytes


class Shape(NamedTuple):
    batch: int
    seq: int
    q_heads: int
    k_heads: int
    head_dim: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


TRAINING = [
    Shape(4, 8192, 32, 8, 128),
    Shape(1, 4096, 32, 8, 128),
    Shape(1, 32768, 8, 1, 128),
    Shape(8, 2048, 16, 16, 64),
]
DECODE = [Shape(64, 1, 32, 8, 128), Shape(1, 1, 32, 8, 128)]
# These go through the drop-in, and the other sources through the layer.
DROP_IN_SOURCES = ("tables", "base", "float32 tables", "tables and ids")


@dataclasses.dataclass(frozen=True)
class Case:
    group: str
    shape: Shape
    source: str = "count"
    pairing: str = "half"
    dtype: str = "bfloat16"
    layout: str = "bshd"
    view: str = ""  # "packed": slices of one projection. "transposed": bshd in memory.
    window: tuple[int, int] | None = None  # Start and width.
    in_place: bool = False
    with_peers: bool = False

    @property
    def variant(self) -> str:
        usual = Case(self.group, self.shape)
        parts = [self.source, self.view, "in place" * self.in_place]
        for name in ("pairing", "dtype", "layout", "window"):
            parts += [str(getattr(self, name))] * (getattr(self, name) != getattr(usual, name))
        return ", ".join(filter(None, parts))

    @property
    def start_and_width(self) -> tuple[int, int]:
        return self.window or (0, self.shape.head_dim)

    @property
    def table_dtype(self) -> str:
        return "float32" if self.source == "float32 tables" else self.dtype

    @property
    def operand_traffic(self) -> int:
        batch, seq, q_heads, k_heads, head_dim = self.shape
        return 2 * batch * seq * (q_heads + k_heads) * head_dim * item_bytes(self.dtype)

    @property
    def traffic(self) -> int:
        table = self.shape.seq * self.start_and_width[1] * item_bytes(self.table_dtype)
        return self.operand_traffic + 2 * table * ("tables" in self.source)


def cases() -> Iterator[Case]:
    product = itertools.product
    for shape, source, pairing in product(TRAINING, ["tables", "base"], ["half", "adjacent"]):
        yield Case("drop-in", shape, source, pairing, with_peers=True)
    for shape, source in product(DECODE, ["tables", "base"]):
        yield Case("decode", shape, source, with_peers=True)
    for shape in TRAINING + DECODE:
        yield Case("in-place", shape, in_place=True, with_peers=True)
    for shape in TRAINING:
        yield from (Case("layouts", shape, layout=x) for x in ("sbhd", "bhsd", "thd"))
        yield Case("layouts", shape, view="packed")
        yield Case("layouts", shape, view="transposed", layout="bhsd")
    sources = ["offset", "ids", "yarn", "axes", "float32 tables", "tables and ids"]
    yield from (Case("sources", shape, source) for shape, source in product(TRAINING, sources))
    for source in ("1 sequence", "2401 sequences"):
        yield Case("packed", Shape(1, 65536, 32, 8, 128), source, layout="thd")
    for shape, dtype, source in product(TRAINING, ["float16", "float32"], ["tables", "base"]):
        yield Case("dtypes", shape, source, dtype=dtype, with_peers=True)
    for head_dim, source in product([80, 96, 192, 256], ["tables", "base"]):
        yield Case("heads", Shape(2, 4096, 32, 8, head_dim), source, with_peers=True)
    for head_dim, window in [(128, (0, 64)), (128, (0, 32)), (80, (0, 32)), (192, (128, 64))]:
        yield Case("heads", Shape(2, 4096, 32, 8, head_dim), window=window)
    for source in ("tables", "base"):
        yield Case("awkward", Shape(2, 4096, 32, 32, 100), source, with_peers=True)
        yield Case("awkward", Shape(2, 8192, 16, 16, 72), source, with_peers=True)
        yield Case("awkward", Shape(8, 32768, 1, 1, 64), source, with_peers=True)
    for source in ("tables", "count"):
        yield Case("awkward", Shape(2, 4096, 32, 32, 80), source, window=(0, 20), with_peers=True)
    for batch, seq in [*((4, 8192 * times) for times in (1, 2, 5, 10)), (1, 2**20)]:
        yield Case("sizes", Shape(batch, seq, 32, 8, 128), "base")
