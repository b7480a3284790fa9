"""Prints the times of two files of results row by row, and fails if a row got over 2% slower."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.records import DIRECTIONS, Results, Row

LIMIT = 1.02


def changes(old: Results, new: Results) -> Iterator[tuple[float, str, Row, Row]]:
    """The new time as a share of the old, for each row and direction that both have."""
    earlier = {(row.group, row.name): row for row in old.rows()}
    for row in new.rows():
        before = earlier.get((row.group, row.name))
        for direction in DIRECTIONS:
            if before and direction in before.figures and direction in row.figures:
                yield row.figures[direction] / before.figures[direction], direction, before, row


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    options = parser.parse_args(arguments)
    found = sorted(changes(Results(options.old), Results(options.new)), key=lambda x: x[0])
    if not found:
        parser.error("the files are missing, or have no row in common")
    print(f"{'new/old':>7}{'old':>9}{'new':>9}{'noise':>7}")
    for change, direction, before, row in found:
        noise = max(x.figures.get("noise", 0) for x in (before, row))
        times = "".join(f"{x.figures[direction]:9.1f}" for x in (before, row))
        print(f"{change:7.3f}{times}{noise:7.1%} {direction:8} {row.group}: {row.name}")
    slower, median = sum(x[0] > LIMIT for x in found), statistics.median(x[0] for x in found)
    print(f"The median is {median:.3f}, and {slower} of {len(found)} are above {LIMIT}.")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
