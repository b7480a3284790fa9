"""One row of the benchmark, and the table that the rows make."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Sequence


@dataclasses.dataclass(frozen=True)
class Timing:
    microseconds: float  # The median.
    noise: float  # The interquartile range, as a share of that.

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples)
        return cls(median, (high - low) / median)

    def __add__(self, other: Timing) -> Timing:
        return Timing(self.microseconds + other.microseconds, max(self.noise, other.noise))


@dataclasses.dataclass
class Row:
    group: str
    shape: str
    variant: str
    forward: Timing
    copy: Timing  # Of as many bytes as the inputs and outputs have, each counted once.
    backward: Timing | None = None
    backward_copy: Timing | None = None  # Where backward's bytes differ from forward's.
    bare_copy: Timing | None = None  # Of the operands alone, where tables add to the bytes.
    call: float | None = None  # Microseconds through the public Python call.
    peers: dict[str, Timing] = dataclasses.field(default_factory=dict)
    saved_bytes: dict[str, int] = dataclasses.field(default_factory=dict)  # For backward.

    @property
    def forward_of_copy(self) -> float:
        return self.copy.microseconds / self.forward.microseconds

    @property
    def backward_of_copy(self) -> float | None:
        copy = self.backward_copy or self.copy
        return copy.microseconds / self.backward.microseconds if self.backward else None

    @property
    def lower_of_copy(self) -> float:
        return min(self.forward_of_copy, self.backward_of_copy or self.forward_of_copy)

    def format(self) -> str:
        cells = [f"{self.shape:22}{self.variant:34}", f"{self.copy.microseconds:7.1f}"]
        cells.append(f"{self.forward.microseconds:7.1f} {self.forward_of_copy:5.3f}")
        backward = (
            self.backward and f"{self.backward.microseconds:7.1f} {self.backward_of_copy:5.3f}"
        )
        cells += [backward or " " * 13, f"{self.call:7.1f}" if self.call else " " * 7]
        if self.bare_copy:
            cells.append(
                f"of bare copy {self.bare_copy.microseconds / self.forward.microseconds:.3f};"
            )
        cells += [f"{name} {timing.microseconds:.1f};" for name, timing in self.peers.items()]
        cells += [
            f"{name} saves {size / 2**20:.1f} MiB;" for name, size in self.saved_bytes.items()
        ]
        return " ".join(cells).rstrip("; ")


Job = tuple[str, Callable[[], Row]]  # A row's group, and what measures it.
HEADER = f"{'shape':22}{'variant':34}    copy forward ratio backward ratio   call peers"
