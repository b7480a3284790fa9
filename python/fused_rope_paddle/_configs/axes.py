"""Language models with positions on several axes: which axis each pair follows."""

from __future__ import annotations

import dataclasses
import numbers

from .keys import SHARE, Entries, integer, listed

Sections = tuple[int, int, int]


def _sections(config: Entries, pairs: int, default: Sections | None) -> list[int]:
    sections = listed({"mrope_section": default} | config, "mrope_section")
    are_counts = all(isinstance(x, numbers.Real) and x % 1 == 0 and float(x) >= 0 for x in sections)
    are_counts = are_counts and len(sections) == 3
    if not are_counts or sum(sections) != pairs:
        message = f"mrope_section must be 3 counts that sum to {pairs}, got {sections!r}"
        is_whole_head = config.keys().isdisjoint((SHARE, "rotary_dim", "qk_rope_head_dim"))
        if are_counts and is_whole_head and 0 < sum(sections) < pairs:
            message = (
                f"config[{SHARE!r}] is missing or null, so all {pairs} pairs of the head would "
                f"rotate, but the sections {sections} cover {sum(sections):g}. If only those "
                f"rotate, set it to {sum(sections) / pairs:g}. Otherwise mrope_section must be 3 "
                f"counts that sum to {pairs}."
            )
        raise ValueError(message)
    return [int(count) for count in sections]


@dataclasses.dataclass(frozen=True)
class InBlocks:
    """Qwen2-VL: time's pairs, then height's, then width's."""

    default: Sections | None = None

    def __call__(self, config: Entries, pairs: int) -> list[int]:
        sections = _sections(config, pairs, self.default)
        return [axis for axis, count in enumerate(sections) for _ in range(count)]


@dataclasses.dataclass(frozen=True)
class Interleaved:
    """Qwen3-VL: time, height and width take turns, and time takes what the others leave."""

    default: Sections | None = None

    def __call__(self, config: Entries, pairs: int) -> list[int]:
        # The default need not sum to `pairs`: the models use it for a head of any width.
        by_default = None if "mrope_section" in config else self.default
        sections = by_default or _sections(config, pairs, None)
        return [i % 3 if i // 3 < sections[i % 3] else 0 for i in range(pairs)]


def space_then_time(config: Entries, pairs: int) -> list[int]:
    """ERNIE-4.5-VL: height and width take turns, and time has the slowest pairs."""
    if "mrope_section" in config:
        time = _sections(config, pairs, None)[2]
    else:
        time = integer(config, "freq_allocation", most=pairs)
    return [1 + i % 2 for i in range(pairs - time)] + [0] * time


def row_and_column_in_turn(config: Entries, pairs: int) -> list[int]:
    return [i % 2 for i in range(pairs)]
