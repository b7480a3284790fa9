"""Prints the installed Paddle's folder, version and CUDA support as a CMake list, or nothing.

It reads them without importing Paddle, which is slow and may need a GPU driver.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

spec = importlib.util.find_spec("paddle")
if spec is None or spec.origin is None:
    sys.exit()
root = Path(spec.origin).parent
version = runpy.run_path(str(root / "version" / "__init__.py"))
has_cuda = str(version["cuda_version"]) != "False"
print(root, version["full_version"], "ON" if has_cuda else "OFF", sep=";", end="")
