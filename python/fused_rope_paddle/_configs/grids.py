"""Vision towers: each pair's frequency and axis, given the head's width and the base.

Positions are (row, column), with time before them if there are three axes.
"""

from __future__ import annotations

import math

import numpy as np

from .._rope.scaling import Floats, geometric

Grid = tuple[Floats, list[int]]


def _pairs_per_axis(head_dim: int) -> int:
    if head_dim % 4:
        raise ValueError(f"head_dim must be a multiple of 4 for two axes, got {head_dim}")
    return head_dim // 4


def _ladder_for_each(order: tuple[int, ...], pairs: int, base: float) -> Grid:
    return np.tile(geometric(base, pairs), len(order)), np.repeat(order, pairs).tolist()


def rows_then_columns(head_dim: int, base: float) -> Grid:
    return _ladder_for_each((0, 1), _pairs_per_axis(head_dim), base)


def columns_then_rows(head_dim: int, base: float) -> Grid:
    return _ladder_for_each((1, 0), _pairs_per_axis(head_dim), base)


def time_rows_columns(head_dim: int, base: float) -> Grid:
    """Three equal shares of the head. Any elements left over do not rotate."""
    return _ladder_for_each((0, 1, 2), head_dim // 6, base)


def columns_and_rows_in_turn(head_dim: int, base: float) -> Grid:
    pairs = _pairs_per_axis(head_dim)
    return np.repeat(geometric(base, pairs), 2), [1, 0] * pairs


def one_ladder_dealt_out(head_dim: int, base: float) -> Grid:
    """Pixtral: rows get the even steps of the whole head's ladder, and columns the odd ones."""
    pairs = _pairs_per_axis(head_dim)
    ladder = geometric(base, 2 * pairs)
    return np.concatenate([ladder[0::2], ladder[1::2]]), [0] * pairs + [1] * pairs


def in_whole_turns(head_dim: int, base: float) -> Grid:
    """DINOv3, whose positions are the patches' centres, from -1 to 1."""
    frequencies, axes = rows_then_columns(head_dim, base)
    return math.tau * frequencies, axes
