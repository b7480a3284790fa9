"""Runs CMake, away from the settings and the terminal of whoever runs the tests."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
needs_cmake = pytest.mark.skipif(CMAKE is None, reason="needs cmake")


def cmake(*arguments, **variables):
    """Returns the output on one line, since CMake wraps its messages, or raises it."""
    result = subprocess.run(
        [CMAKE, *arguments],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        timeout=120,
    )
    output = " ".join(result.stdout.split())
    if result.returncode != 0:
        raise RuntimeError(output)
    return output
