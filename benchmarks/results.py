"""One row of the benchmark, and the table that the rows make."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from benchmarks.gpu import Timing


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

    @property
    def forward_of_copy(self) -> float:
        return self.copy.microseconds / self.forward.microseconds

    @property
    def backward_of_copy(self) -> float | None:
        copy = self.backward_copy or self.copy
        return copy.microseconds / self.backward.microseconds if self.backward else None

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
        return " ".join(cells).rstrip("; ")


Job = tuple[str, Callable[[], Row]]  # A row's group, and what measures it.
HEADER = f"{'shape':22}{'variant':34}    copy forward ratio backward ratio   call peers"
