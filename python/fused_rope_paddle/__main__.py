"""Prints what this build is, and checks it on each device against float64 NumPy."""

import argparse
import sys
from pathlib import Path

from ._self_check.report import report

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fused_rope_paddle", description=__doc__)
    parser.add_argument(
        "--ops-library",
        action="store_true",
        help="only print the path of the library that gives C++ inference the ops",
    )
    if parser.parse_args().ops_library:
        print(Path(__file__).with_name("libfused_rope_ops.so").resolve(strict=True))
    else:
        sys.exit(not report())
