"""Shapes drawn at random, so that no kernel is tuned to a list, and the spread of their speed."""

from __future__ import annotations

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks import norm, rope, rope_peers, softmax, step
from benchmarks.results import Job, Row
from benchmarks.rope_cases import Case, Shape

ELEMENTS = 2**25  # Of 16 bits, read and written: 128 MiB.
MAX_SEQ = 32768
COMPILED_DRAWS = 2  # Of each kind, the first are also timed with torch.compile.
SOURCES = ["count", "offset", "ids", "yarn", "axes", "tables", "float32 tables", "tables and ids"]
DIRECTIONS = ("forward", "backward")
HEADER = f"{'kind of shape':34}{'':9}{'median':>7}{'5%':>7}{'worst':>7}"


def _between(rng: random.Random, low: int, high: int, multiple: int = 1) -> int:
    """Each doubling is as likely as any other."""
    return round(low / multiple * math.pow(high / low, rng.random())) * multiple


def _shape(rng: random.Random, head_dim: int, max_heads: int = 128) -> Shape:
    q_heads = _between(rng, 1, max_heads)
    k_heads = _between(rng, 1, q_heads)
    tokens = math.ceil(ELEMENTS / ((q_heads + k_heads) * head_dim))
    batch = max(_between(rng, 1, 8), math.ceil(tokens / MAX_SEQ))
    return Shape(batch, math.ceil(tokens / batch), q_heads, k_heads, head_dim)


def _rotation(rng: random.Random, with_torch: bool, is_aligned: bool) -> Row:
    while True:
        head_dim = _between(rng, 32, 512, 8 if is_aligned else 2)
        width = rng.choice([head_dim, 2 * rng.randint(3, head_dim // 2)])
        if is_aligned == (head_dim % 8 == width % 16 == 0):
            break
    source, pairing = rng.choice(SOURCES), rng.choice(["half", "adjacent"])
    if with_torch:  # Model code reads tables.
        source = "tables"
    # The drop-in, which takes the tables, has one layout.
    layout = "bshd" if "tables" in source else rng.choice(["bshd", "sbhd", "bhsd", "thd"])
    case = Case("", _shape(rng, head_dim), source, pairing, layout=layout, window=(0, width))
    problem = rope.Problem(case)
    row = rope.measure(problem)
    row.peers = rope_peers.torch_compiled(problem) if with_torch else {}
    return row


def _norm(rng: random.Random, with_torch: bool) -> Row:
    op, head_dim = rng.choice(["wide", "packed", "each", "across"]), _between(rng, 32, 512, 8)
    if op == "wide":
        width, pairing = _between(rng, 512, 16384, 8), rng.choice(["half", "adjacent"])
        sizes = math.ceil(ELEMENTS / width), 1, width
        return norm.measure_rms_norm_rope(sizes, with_torch=with_torch, pairing=pairing)
    if op == "packed":
        return norm.measure_split_qkv(_shape(rng, head_dim), with_torch)
    shape = _shape(rng, head_dim, min(128, 16384 // head_dim) if op == "across" else 128)
    pairing = rng.choice(["half", "adjacent", "adjacent_to_half"])
    name = f"{'across heads' if op == 'across' else 'each head'}, {pairing}"
    case = step.QkNorm(name, shape[:2], shape[2:4], head_dim, pairing, spans=op == "across")
    return step.measure(case, with_torch)


def _softmax(rng: random.Random, with_torch: bool, is_aligned: bool) -> Row:
    keys = _between(rng, 32, 8192, 8) + (0 if is_aligned else rng.randint(1, 7))
    heads, queries = _between(rng, 1, 32), min(keys, _between(rng, 32, 1024))
    shape = math.ceil(ELEMENTS / (heads * queries * keys)), heads, queries, keys
    return softmax.measure(softmax.Case(shape, rng.choice(["boolean", "additive"])), with_torch)


# Each is the group of the rows that it draws and measures.
KINDS: dict[str, Callable[[random.Random, bool], Row]] = {
    "Rotation, whole vectors": functools.partial(_rotation, is_aligned=True),
    "Rotation, any other shape": functools.partial(_rotation, is_aligned=False),
    "Norm": _norm,
    "Softmax, keys a multiple of 8": functools.partial(_softmax, is_aligned=True),
    "Softmax, any other length": functools.partial(_softmax, is_aligned=False),
}


def jobs(seed: int, draws: int, with_torch: bool) -> Iterator[Job]:
    def measure(kind: str, number: int) -> Row:
        rng = random.Random(f"{seed} {kind} {number}")
        row = KINDS[kind](rng, with_torch and number < COMPILED_DRAWS)
        return dataclasses.replace(row, group=kind)

    for kind in KINDS:
        yield from (("sweep", functools.partial(measure, kind, i)) for i in range(draws))


@dataclasses.dataclass(frozen=True)
class Spread:
    kind: str
    direction: str
    ratios: list[float]  # To the copy.
    worst_row: str

    def format(self) -> str:
        figures = "".join(f"{x:7.3f}" for x in np.percentile(self.ratios, [50, 5, 0]))
        return f"{self.kind:34}{self.direction:9}{figures} {self.worst_row}"


def spreads(rows: Sequence[Row]) -> Iterator[Spread]:
    for kind in KINDS:
        own = [row for row in rows if row.group == kind]
        for direction in DIRECTIONS if own else ():
            ratios = [getattr(row, f"{direction}_of_copy") for row in own]
            worst = own[int(np.argmin(ratios))]
            yield Spread(kind, direction, ratios, f"{worst.shape} {worst.variant}")
