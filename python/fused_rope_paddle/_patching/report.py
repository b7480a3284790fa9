"""What a patch has to say about each function."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

ALREADY_REPLACED = "an earlier patch has replaced it"
OUT_OF_REACH = "the model holds it where it cannot be exchanged, as in a partial or a default"


@dataclass
class Counts:
    fused: int = 0
    unfused: int = 0  # Calls that ran the model's own code.


@dataclass
class Entry(Counts):
    name: str = ""
    reason: str = ""  # Why a call was last left unfused. If none was ever fused, it is skipped.
    is_listed: bool = True  # False for a helper of another replaced function.

    def counts(self) -> Counts:
        return Counts(self.fused, self.unfused)


class Refusal(Exception):
    """Calls of this form stay unfused. The message is a sentence for the report."""


class Undecided(Refusal):
    """This call shows too little, and a later one of its form may show more."""


def summary_of(error: Exception) -> str:
    """Its first line, without the C++ source location that Paddle adds."""
    first_line = str(error).strip().partition("\n")[0].partition(" (at ")[0]
    return f"{type(error).__name__}: {textwrap.shorten(first_line, 120)}"
