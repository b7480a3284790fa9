"""The folders of the C++ include each other in one direction only."""

import re

from tests.support.helpers import ROOT

# A file may include those of its own folder, and of the folders in earlier rows.
LAYERS = [
    ["custom_ops/kernels"],
    ["custom_ops/core"],
    ["custom_ops/ops", "spmd_rules"],
    ["custom_ops"],
    ["custom_ops/compat/eager"],
    ["custom_ops/python"],
]
LEVELS = {folder: level for level, row in enumerate(LAYERS) for folder in row}


def folder_of(path):
    folder = path.rpartition("/")[0]
    if folder == "custom_ops/compat":  # The part of core/ that uses more than Paddle documents.
        return "custom_ops/core"
    return "custom_ops/kernels" if folder.startswith("custom_ops/kernels") else folder


def test_a_file_includes_only_its_own_folder_and_lower_ones():
    includes = [
        (path.relative_to(ROOT).as_posix(), header)
        for top in ("custom_ops", "spmd_rules")
        for path in (ROOT / top).rglob("*.*")
        for header in re.findall(r'#include "((?:custom_ops|spmd_rules)/.+)"', path.read_text())
    ]
    assert {folder_of(file) for file, _ in includes} == set(LEVELS)
    for file, header in includes:
        own, other = folder_of(file), folder_of(header)
        assert own == other or LEVELS[other] < LEVELS[own], f"{file} includes {header}"
