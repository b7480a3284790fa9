"""The manual's charts, written as SVG directly so that they change only with the data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.models import LONG, SHORT
from benchmarks.named import DECODING, TRAINING
from benchmarks.records import COMPILED, DIRECTIONS, FLASHINFER, PADDLE, Results, Row, ratios

OURS = "fused_rope_paddle"
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#999999"]
WIDTH, HEIGHT, TOP, BOTTOM = 960, 350, 70, 295


def _text(x: float, y: float, text: str, size: int = 13, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" text-anchor="{anchor}">{text}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


class _Panel:
    def __init__(self, left: int, right: int, title: str, ticks: Sequence[float]) -> None:
        self.left, self.right, self.title, self.ticks = left, right, title, ticks

    def x(self, share: float) -> float:
        return self.left + share * (self.right - self.left)

    def y(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        return BOTTOM - (value - low) / (high - low) * (BOTTOM - TOP)

    def frame(self) -> Iterator[str]:
        yield _text(self.x(0.5), TOP - 18, self.title, 15)
        for tick in self.ticks:
            yield _box(self.left, self.y(tick), self.right - self.left, 1, "#dddddd")
            yield _text(self.left - 6, self.y(tick) + 4, f"{tick:g}", 12, "end")

    def bars(self, clusters: Mapping[str, Sequence[float | None]], digits: int) -> Iterator[str]:
        for i, (name, values) in enumerate(clusters.items()):
            width = 0.85 * (self.right - self.left) / len(clusters) / len(values)
            middle = self.x((i + 0.5) / len(clusters))
            yield _text(middle, BOTTOM + 18, name, 12)
            for place, value in enumerate(values):
                if value:
                    x, y = middle + (place - len(values) / 2) * width, self.y(value)
                    yield _box(x, y, width, BOTTOM - y, COLOURS[place])
                    yield _text(x + width / 2, y - 4, f"{value:.{digits}f}", 11)

    def curve(self, values: Sequence[float], colour: str) -> str:
        last = max(len(values) - 1, 1)
        points = " ".join(f"{self.x(i / last):.1f},{self.y(x):.1f}" for i, x in enumerate(values))
        return f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'


def _svg(parts: Sequence[str], legend: Sequence[str], caption: str) -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif">',
        _box(0, 0, WIDTH, HEIGHT, "white"),
    ]
    for i, (name, colour) in enumerate(zip(legend, itertools.cycle(COLOURS))):
        x = WIDTH / 2 + 190 * (i - len(legend) / 2) + 20
        lines += [_box(x, 10, 14, 12, colour), _text(x + 20, 21, name, anchor="start")]
    return "\n".join([*lines, *parts, _text(WIDTH / 2, HEIGHT - 10, caption), "</svg>\n"])


def peers(card: str, results: Results) -> str:
    """The rotation's forward, beside each peer that ran."""
    training, decoding = (results.rows("rotation", label) for label in (TRAINING, DECODING))
    ran = [x for x in (COMPILED, FLASHINFER, PADDLE) if any(r.over(x, "forward") for r in training)]
    keys = ["forward", *(f"{peer} forward" for peer in ran)]

    def times(row: Row) -> list[float | None]:
        return [row.figures.get(key) for key in keys]

    shares = {row.shape: [row.quotient("forward copy", key) for key in keys] for row in training}
    step = math.ceil(max((x or 0 for row in decoding for x in times(row)), default=1) / 3.8) or 1
    left = _Panel(45, 625, "Training: share of a copy's speed, higher is better", [0, 0.5, 1, 1.1])
    right = _Panel(670, 950, "Decoding: µs, lower is better", range(0, 5 * step, step))
    parts = [*left.frame(), *left.bars(shares, 2), *right.frame()]
    parts += right.bars({row.shape: times(row) for row in decoding}, 1)
    return _svg(
        parts, [OURS, *ran], f"Batch, sequence, q+k heads, head size. bfloat16 on an {card}"
    )


def models(cards: Mapping[str, Results]) -> str:
    """Every draw's ratio to the copy, for each card and size."""
    series = {
        f"{card}, {label[0].lower()}{label[1:]}": results.rows("models", label)
        for card, results in cards.items()
        for label in (LONG, SHORT)
    }
    every = [x for rows in series.values() for way in DIRECTIONS for x in ratios(rows, way)]
    tenths = range(math.floor(min([0.9, *every]) * 10), math.ceil(max([1, *every]) * 10) + 1)
    parts: list[str] = []
    for left, direction in zip((45, 520), DIRECTIONS, strict=True):
        title = f"Share of a copy's speed, {direction}"
        panel = _Panel(left, left + 420, title, [x / 10 for x in tenths])
        parts += panel.frame()
        parts += [_text(panel.x(x / 100), BOTTOM + 18, f"{x}%", 12) for x in range(0, 101, 25)]
        for rows, colour in zip(series.values(), itertools.cycle(COLOURS)):
            parts.append(panel.curve(ratios(rows, direction), colour))
    return _svg(parts, [*series], "The drawn shapes, slowest first")
