"""The manual's charts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Row
from benchmarks.sweep import DIRECTIONS, Spread

OURS = "fused_rope_paddle"
COLOURS = {
    OURS: "#0072b2",
    "torch.compile": "#e69f00",
    "FlashInfer": "#009e73",
    "Paddle": "#999999",
}


def draw_peers(rows: Sequence[Row], card: str, path: Path) -> None:
    """The drop-in with tables, beside each peer that ran."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    training, decode = figure.subplots(1, 2, width_ratios=[2, 1])
    for axes, group in [(training, "drop-in"), (decode, "decode")]:
        _bars(axes, [row for row in rows if (row.group, row.variant) == (group, "tables")])
    training.axhline(1, color="black", linewidth=0.8, linestyle=":")
    training.set(title="Training: share of copy speed, higher is better", ylim=(0, 1.1))
    decode.set(title="Decoding: µs, lower is better")
    figure.supxlabel(f"Batch, sequence, q heads, k heads, head size. bfloat16 on {card}", size=10)
    figure.legend(
        *training.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    _save(figure, path)


def draw_sweep(spreads: Sequence[Spread], card: str, seed: int, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), DIRECTIONS, strict=True):
        for spread in spreads:
            if spread.direction == direction:
                shares = np.linspace(0, 100, len(spread.ratios))
                axes.plot(shares, sorted(spread.ratios), label=spread.kind)
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set(title=f"Share of copy speed, {direction}", xlim=(0, 100), ylim=(0, 1.1))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.supxlabel(f"Percent of the random shapes, slowest first. Seed {seed}, {card}", size=10)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    # With no random ids and no date, the file changes only with the data.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def _bars(axes: Axes, rows: Sequence[Row]) -> None:
    names = [name for name in COLOURS if name == OURS or name in rows[0].peers]
    width, decoding = 0.85 / len(names), rows[0].group == "decode"
    for i, name in enumerate(names):
        times = [row.peers.get(name, row.forward).microseconds for row in rows]
        shares = [row.copy.microseconds / time for row, time in zip(rows, times, strict=True)]
        places = [n + (i - (len(names) - 1) / 2) * width for n in range(len(rows))]
        bars = axes.bar(
            places, times if decoding else shares, width, label=name, color=COLOURS[name]
        )
        axes.bar_label(bars, fmt="%.1f" if decoding else "%.2f", size=8, padding=2)
    axes.set_xticks(range(len(rows)), [row.shape.replace(",", ", ") for row in rows], size=9)
    axes.spines[["top", "right"]].set_visible(False)
