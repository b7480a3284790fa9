"""What the ops aim for on each card, and whether a file of results meets it."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.models import LONG, SHORT
from benchmarks.records import COMPILED, DIRECTIONS, Results, leads, percentile

# For a percentile of the group `models`: its lowest ratio to the copy, forward and backward.
MODELS = {
    "h100": {(LONG, 50): (0.98, 0.95), (LONG, 10): (0.95, 0.90), (SHORT, 50): (0.95, 0.82)},
    "h200": {(LONG, 50): (0.95, 0.90), (LONG, 10): (0.90, 0.82), (SHORT, 50): (0.92, 0.78)},
}


def verdicts(results: Results) -> Iterator[str]:
    def verdict(figure: float, limit: float, target: str) -> str:
        return f"{'met' if figure >= limit else 'MISSED':7}{figure:.3f} for {limit:.2f}  {target}"

    for (label, percent), limits in MODELS.get(results.path.stem, {}).items():
        for direction, limit in zip(DIRECTIONS, limits, strict=True):
            if figure := percentile(results.rows("models", label), direction, percent):
                yield verdict(figure, limit, f"{label}, {percent}th percentile, {direction}")
    for direction in DIRECTIONS:
        for place, (lead, row) in enumerate(leads(results.rows(), COMPILED, direction)):
            if place == 0 or lead < 1:
                yield verdict(lead, 1, f"Ahead of {COMPILED}, {direction}: {row.name}")
