"""The record of what one patch did."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field

ALREADY_REPLACED = "an earlier patch has replaced it"


@dataclass
class Changes:
    replaced: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    restore: ExitStack = field(default_factory=ExitStack)  # Closing it undoes them, once.
