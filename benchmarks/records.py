"""The files of results: one for each card and one for the host, with a line for each row.

A file maps each group to its `run`, which says what was measured and with what, and its `rows`.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

DIRECTIONS = ("forward", "backward")
COMPILED, EAGER, PADDLE, FLASHINFER = "torch.compile", "PyTorch", "Paddle", "FlashInfer"
# Microseconds, unless the key says otherwise: "forward", "forward copy", "Paddle forward"...
Figures = dict[str, float]


class Job(NamedTuple):
    """Jobs of one group and name add their figures to one row."""

    group: str
    name: str
    measure: Callable[[], Figures]


def file_name(card: str) -> str:
    """Without the maker or the memory: h100.json for "NVIDIA H100 80GB HBM3"."""
    return "-".join(re.findall(r"\w+", re.sub(r"^nvidia|\d+gb.*", "", card.lower()))) + ".json"


def row_name(label: str, shape: object, variant: str) -> str:
    """It identifies the row in every run, so it holds all that bears on the row's time."""
    return f"{label}; {shape}; {variant}"


@dataclasses.dataclass(frozen=True)
class Row:
    group: str
    name: str
    figures: Figures
    failures: Sequence[str] = ()

    @property
    def label(self) -> str:
        return self.name.split("; ")[0]

    @property
    def shape(self) -> str:
        return self.name.split("; ")[1]

    @property
    def variant(self) -> str:
        return self.name.split("; ")[2]

    def of_copy(self, direction: str) -> float | None:
        return self.quotient(f"{direction} copy", direction)

    def over(self, peer: str, direction: str) -> float | None:
        """How many times as long the peer takes."""
        return self.quotient(f"{peer} {direction}", direction)

    def quotient(self, first: str, second: str) -> float | None:
        figures = self.figures
        return figures[first] / figures[second] if first in figures and second in figures else None


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.groups: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def begin(self, group: str, run: Mapping[str, object], names: Sequence[str]) -> None:
        """Replaces the group. A row that is never measured stays in the file, with no figures."""
        self.groups[group] = {"run": dict(run), "rows": {name: {} for name in names}}
        self._save()

    def add(self, job: Job, figures: Figures) -> None:
        rounded = {key: float(f"{value:.5g}") for key, value in figures.items()}
        self.groups[job.group]["rows"][job.name] |= rounded
        self._save()

    def add_failure(self, job: Job, message: str) -> None:
        self.groups[job.group]["rows"][job.name].setdefault("failures", []).append(message)
        self._save()

    def rows(self, group: str | None = None, label: str | None = None) -> list[Row]:
        rows = [
            Row(own, name, {k: x[k] for k in x if k != "failures"}, x.get("failures", ()))
            for own, content in self.groups.items()
            for name, x in content["rows"].items()
        ]
        return [row for row in rows if group in (None, row.group) and label in (None, row.label)]

    def _save(self) -> None:
        groups = []
        for group, content in sorted(self.groups.items()):
            rows = (f"{json.dumps(name)}: {json.dumps(x)}" for name, x in content["rows"].items())
            head = f'"{group}": {{"run": {json.dumps(content["run"])}, "rows": {{\n  '
            groups.append(head + ",\n  ".join(rows) + "\n}}")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_suffix(".part")  # So that a killed run leaves a whole file.
        unfinished.write_text("{\n" + ",\n".join(groups) + "\n}\n")
        unfinished.replace(self.path)


def ratios(rows: Sequence[Row], direction: str) -> list[float]:
    """To the copy, lowest first."""
    return sorted(filter(None, (row.of_copy(direction) for row in rows)))


def percentile(rows: Sequence[Row], direction: str, percent: float) -> float | None:
    values = ratios(rows, direction)
    return float(np.percentile(values, percent)) if values else None


def leads(rows: Sequence[Row], peer: str, direction: str) -> list[tuple[float, Row]]:
    """How many times as long the peer takes on each row that has it, closest first."""
    pairs = [(lead, row) for row in rows if (lead := row.over(peer, direction))]
    return sorted(pairs, key=lambda pair: pair[0])
