"""The ways in which a config with no `layer_types` says which layer is of which kind.

A pattern takes the config and a number of layers, and gives each layer's kind. One that reads a
list gives as many as that list has.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from .keys import FULL, SLIDING, Entries, counts, integer, listed

Pattern = Callable[[Entries, int], list[str]]


@dataclasses.dataclass(frozen=True)
class Schedule:
    pattern: Pattern
    depth: int = 0  # The type's default number of layers, if the pattern depends on that.


def by_index(kind_at: Callable[[int], str]) -> Pattern:
    return lambda config, count: [kind_at(index) for index in range(count)]


def cycle(*kinds: str) -> Pattern:
    return by_index(lambda index: kinds[index % len(kinds)])


def every(
    period: int, *keys: str, usual: str = SLIDING, rare: str = FULL, first: bool = False
) -> Pattern:
    """One rare layer ends each period, or starts it. Any of `keys` replaces the period."""

    def pattern(config: Entries, count: int) -> list[str]:
        length = next((integer(config, key) for key in keys if key in config), period)
        place = 0 if first else length - 1
        return [rare if index % length == place else usual for index in range(count)]

    return pattern


def ending_in_full(inner: Pattern) -> Pattern:
    return lambda config, count: [*inner(config, count)[:-1], FULL]


def backwards(inner: Pattern) -> Pattern:
    return lambda config, count: inner(config, count)[::-1]


def indices(key: str, named: str, others: str, default: Sequence[int] = ()) -> Pattern:
    """The key lists the layers of one kind."""

    def pattern(config: Entries, count: int) -> list[str]:
        places = counts({key: default} | config, key)
        return [named if index in places else others for index in range(count)]

    return pattern


def codes(key: str, kinds: Mapping[int, str]) -> Pattern:
    """The key has a number for each layer."""

    def pattern(config: Entries, count: int) -> list[str]:
        entries = counts(config, key)
        if not set(entries) <= kinds.keys():
            raise ValueError(f"config[{key!r}] must hold only {[*kinds]}, got {entries}")
        return [kinds[entry] for entry in entries]

    return pattern


def names(key: str) -> Pattern:
    """The key is another name for `layer_types`."""
    return lambda config, count: listed(config, key)


def first_given(by_key: Mapping[str, Pattern], otherwise: Pattern | None = None) -> Pattern:
    def pattern(config: Entries, count: int) -> list[str]:
        chosen = next((by_key[key] for key in by_key if key in config), otherwise)
        return chosen(config, count) if chosen else []

    return pattern


def window_pattern(period: int) -> Pattern:
    """`sliding_window_pattern` is a period, or in EXAONE 4 letters for local and global."""
    key, letters = "sliding_window_pattern", {"L": SLIDING, "G": FULL}

    def pattern(config: Entries, count: int) -> list[str]:
        word = config.get(key)
        if not isinstance(word, str):
            return every(period, key, f"_{key}")(config, count)
        if not set(word) <= letters.keys():
            raise ValueError(f"config[{key!r}] must be a number or the letters L, G, got {word!r}")
        return cycle(*(letters[letter] for letter in word))(config, count)

    return pattern
