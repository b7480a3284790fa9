"""Prints the folder, version and CUDA support of the Paddle to build for, as a CMake list.

It prints nothing if there is none. It does not import Paddle, which is slow and may need a driver.
With --installed it overlooks one that the build has fetched for itself.
"""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path


def visible() -> str:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        return ""
    root = Path(spec.origin).parent
    version = runpy.run_path(str(root / "version" / "__init__.py"))
    has_cuda = str(version["cuda_version"]) != "False"
    return f"{root};{version['full_version']};{'ON' if has_cuda else 'OFF'}"


def installed() -> str:
    """Looks past build isolation, to the environment that the user is in."""
    if "pip-build-env-" in os.environ.get("PYTHONPATH", ""):  # pip's is made of variables.
        return _visible_to(sys.executable)
    if not Path(sys.prefix).name.startswith(("build-env-", "pip-build-env-")):
        return visible()
    # `python -m build` makes an environment, and leaves the one that is active in these.
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return _visible_to(f"{active}/bin/python") if active else ""


def _visible_to(python: str) -> str:
    return subprocess.check_output([python, "-E", __file__, "--visible"], text=True)


if __name__ == "__main__":
    found = "" if "--visible" in sys.argv else installed()
    print(found if found or "--installed" in sys.argv else visible(), end="")
