"""Shapes drawn from all that the ops take, to find the slow ones that a list would miss."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterator

from benchmarks.fused import RmsNormRope, SplitQkv
from benchmarks.rotation import ACROSS_HEADS, BY_HEAD, DROP_IN, ByPosition, ByTables
from benchmarks.softmax import Softmax
from benchmarks.work import Entry, Shape, Work

ELEMENTS = 2**25  # Of 16 bits, read and written: 128 MiB.
MAX_SEQ = 32768
SOURCES = ["a base", "an offset", "ids", "YaRN", "three axes"]


def _between(rng: random.Random, low: int, high: int, multiple: int = 1) -> int:
    """Each doubling is as likely as any other."""
    return round(low / multiple * math.pow(high / low, rng.random())) * multiple


def _shape(rng: random.Random, head_dim: int, max_heads: int = 128) -> Shape:
    q_heads = _between(rng, 1, max_heads)
    k_heads = _between(rng, 1, q_heads)
    tokens = math.ceil(ELEMENTS / ((q_heads + k_heads) * head_dim))
    batch = max(_between(rng, 1, 8), math.ceil(tokens / MAX_SEQ))
    return Shape(batch, math.ceil(tokens / batch), q_heads, k_heads, head_dim)


def _rotation(rng: random.Random, is_aligned: bool) -> Work:
    while True:
        head_dim = _between(rng, 32, 512, 8 if is_aligned else 2)
        width = rng.choice([head_dim, 2 * rng.randint(3, head_dim // 2)])
        if is_aligned == (head_dim % 8 == width % 16 == 0):
            break
    shape, pairing = _shape(rng, head_dim), rng.choice(["half", "adjacent"])
    if rng.random() < 3 / 8:
        wide, ids = rng.choice([(False, False), (True, False), (False, True)])
        return ByTables(
            shape, call=DROP_IN, pairing=pairing, window=width, float32_tables=wide, with_ids=ids
        )
    source, layout = rng.choice(SOURCES), rng.choice(["bshd", "sbhd", "bhsd", "shd"])
    if layout == "shd":
        shape = shape._replace(batch=1, seq=shape.batch * shape.seq)
    return ByPosition(shape, source=source, pairing=pairing, window=width, layout=layout)


def _norm(rng: random.Random) -> Work:
    op, head_dim = rng.choice(["wide", "packed", BY_HEAD, ACROSS_HEADS]), _between(rng, 32, 512, 8)
    if op == "wide":
        width, pairing = _between(rng, 512, 16384, 8), rng.choice(["half", "adjacent"])
        return RmsNormRope(Shape(1, math.ceil(ELEMENTS / width), 1, 0, width), pairing)
    if op == "packed":
        return SplitQkv(_shape(rng, head_dim))
    shape = _shape(rng, head_dim, min(128, 16384 // head_dim) if op == ACROSS_HEADS else 128)
    return ByTables(shape, pairing=rng.choice(["half", "adjacent", "adjacent_to_half"]), norm=op)


def _softmax(rng: random.Random, is_aligned: bool) -> Work:
    keys = _between(rng, 32, 8192, 8) + (0 if is_aligned else rng.randint(1, 7))
    heads, queries = _between(rng, 1, 32), min(keys, _between(rng, 32, 1024))
    shape = Shape(math.ceil(ELEMENTS / (heads * queries * keys)), queries, heads, 0, keys)
    return Softmax(shape, rng.choice(["boolean", "additive"]))


KINDS: dict[str, Callable[[random.Random], Work]] = {
    "Rotation, head and half window multiples of 8": functools.partial(_rotation, is_aligned=True),
    "Any other rotation": functools.partial(_rotation, is_aligned=False),
    "The norm ops": _norm,
    "Softmax, keys a multiple of 8": functools.partial(_softmax, is_aligned=True),
    "Any other softmax": functools.partial(_softmax, is_aligned=False),
}


def entries(seed: int, draws: int) -> Iterator[Entry]:
    """`draws` of each kind."""
    for number in range(draws):
        for kind, draw in KINDS.items():
            yield Entry(kind, draw(random.Random(f"{seed} {kind} {number}")), draw=number + 1)
