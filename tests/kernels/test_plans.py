"""The planner, on generated work. For cards that are not at hand, this is the only check."""

import functools
import os
import subprocess

import pytest

from tests.support.helpers import ROOT

SEEDS = 20_000
# Multiprocessors; the threads and blocks of one; a block's shared memory; bytes/s; bulk copies.
CARDS = {
    "sm_80 A100": (108, 2048, 32, 163 << 10, 2.0e12, 0),
    "sm_86 A10": (72, 1536, 16, 99 << 10, 0.6e12, 0),
    "sm_89 L40S": (142, 1536, 24, 99 << 10, 0.86e12, 0),
    "sm_90 H100": (132, 2048, 32, 227 << 10, 3.35e12, 1),
    "sm_90 H200": (132, 2048, 32, 227 << 10, 4.8e12, 1),
    "sm_90, a slice of one": (16, 2048, 32, 227 << 10, 0.42e12, 1),
    "sm_100 B200": (148, 2048, 32, 227 << 10, 8.0e12, 1),
    "sm_120 RTX 5090": (170, 1536, 24, 99 << 10, 1.79e12, 1),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """From a card's name to what the checker prints of it, by the first word of each line."""
    folder = tmp_path_factory.mktemp("plans")
    sources = [*ROOT.glob("custom_ops/kernels/plan/*.cc"), ROOT / "tests/kernels/plans/check.cc"]
    options = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}", "-o", "check"]
    subprocess.run([os.environ.get("CXX", "c++"), *options, *sources], cwd=folder, check=True)

    @functools.cache
    def of_card(name):
        command = [folder / "check", *map(str, (SEEDS, *CARDS[name]))]
        lines = {"reached": [], "missed": [], "failed": []}
        for line in subprocess.check_output(command, text=True).splitlines():
            word, rest = line.split(" ", 1)
            lines[word].append(rest)
        return lines

    return of_card


# One test, as each process that ran a part of it would compile the checker again.
def test_plans_fit_each_card_cover_their_work_and_reach_every_instance(report):
    for name, (*_, has_bulk_copies) in CARDS.items():
        assert report(name)["failed"][:5] == [], name
        staged = [x for x in report(name)["reached"] if x.startswith("rotate_staged")]
        assert len(staged) == (12 if has_bulk_copies else 0), name
    assert set.intersection(*({*report(name)["missed"]} for name in CARDS)) == set()
