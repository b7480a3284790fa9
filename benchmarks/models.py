"""Shapes of the q/k norm, drawn at random as models have them."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Any

from benchmarks.records import COMPILED
from benchmarks.rotation import ACROSS_HEADS, BY_HEAD, ByPosition, ByTables, Rotation
from benchmarks.work import Entry, Shape

LONG, SHORT = "From 128 MiB", "2,048 tokens"
LONG_BYTES, SHORT_TOKENS = 2**27, 2048
COMPILED_DRAWS = 2  # The first are also timed with torch.compile, at both sizes.
ANY_HEAD, ANY_COUNT = "any multiple of 8 from 64 to 256", "any from 4 to 128"
# Each choice's chance in percent. The manual prints this.
CHANCES: dict[str, dict[Any, int]] = {
    "Head size": {128: 50, 64: 15, 256: 10, 96: 5, 80: 5, ANY_HEAD: 15},
    "q heads": {4: 5, 8: 10, 12: 5, 16: 20, 24: 10, 32: 20, 40: 5, 64: 10, 128: 5, ANY_COUNT: 10},
    "q heads for each k head": {1: 30, 2: 15, 4: 25, 8: 20, 16: 10},
    "Window": {"whole": 70, "half": 20, "quarter": 10},
    "Pairing": {"half": 60, "adjacent": 30, "adjacent_to_half": 10},
    "Angles": {"16-bit tables": 40, "float32 tables": 35, "computed": 25},
    "Tables": {"per batch": 50, "shared": 50},
    "Norm": {BY_HEAD: 75, ACROSS_HEADS: 25},
    "Dtype": {"bfloat16": 80, "float16": 20},
    "q and k": {"separate": 60, "views of one projection": 40},
    "Order": {"sequence first": 50, "transposed": 50},
    "Long sequence": {2048: 25, 4096: 50, 8192: 25},
}


def draw(seed: int, number: int) -> tuple[Rotation, Rotation]:
    """One model's call: with the batch that makes q and k move LONG_BYTES, and short."""
    rng = random.Random(f"{seed} models {number}")
    drawn = {name: rng.choices([*x], [*x.values()])[0] for name, x in CHANCES.items()}
    head_dim = rng.randrange(64, 257, 8) if drawn["Head size"] == ANY_HEAD else drawn["Head size"]
    q_heads = rng.randint(4, 128) if drawn["q heads"] == ANY_COUNT else drawn["q heads"]
    k_heads = max(q_heads // drawn["q heads for each k head"], 1)
    options = {
        "pairing": drawn["Pairing"],
        "dtype": drawn["Dtype"],
        "transposed": drawn["Order"] == "transposed",
        "projection": drawn["q and k"] != "separate",
        "window": head_dim // {"whole": 1, "half": 2, "quarter": 4}[drawn["Window"]],
        "norm": drawn["Norm"],
    }

    def work(batch: int, seq: int) -> Rotation:
        shape = Shape(batch, seq, q_heads, k_heads, head_dim)
        # The layer has no adjacent_to_half.
        if drawn["Angles"] == "computed" and drawn["Pairing"] != "adjacent_to_half":
            return ByPosition(shape, **options)
        wide, per_batch = drawn["Angles"] == "float32 tables", drawn["Tables"] == "per batch"
        return ByTables(shape, float32_tables=wide, per_batch=per_batch, **options)

    seq = drawn["Long sequence"]
    batch = math.ceil(LONG_BYTES / (4 * seq * (q_heads + k_heads) * head_dim))
    return work(batch, seq), work(1, SHORT_TOKENS)


def entries(seed: int, draws: int) -> Iterator[Entry]:
    for number in range(draws):
        peers = [COMPILED] * (number < COMPILED_DRAWS)
        for label, work in zip((LONG, SHORT), draw(seed, number), strict=True):
            yield Entry(label, work, peers, number + 1)
