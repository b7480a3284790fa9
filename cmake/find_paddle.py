"""Prints what Paddle to build for, as a CMake list: folder, version, CUDA, commit, other devices.

It prints nothing if there is none. It does not import Paddle, which is slow and may need a driver.
With --user-has-none it only succeeds if it is certain that the user has no Paddle.
"""

import importlib.util
import os
import re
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
    facts = root, version["full_version"], "ON" if has_cuda else "OFF", version["commit"]
    return ";".join([*map(str, facts), " or ".join(other_devices(root.parent, version))])


def other_devices(site: Path, version: dict[str, object]) -> list[str]:
    """Those that this Paddle can use, and that we have no kernels for."""

    def was_built_with(*keys: str) -> bool:
        return any(str(version.get(key)) not in ("None", "False", "") for key in keys)

    # Before Paddle 3.3, only the distribution's name tells of ROCm.
    names = {path.name.partition("-")[0] for path in site.glob("paddlepaddle*.dist-info")}
    plugins = Path(os.environ.get("CUSTOM_DEVICE_ROOT", site / "paddle_custom_device"))
    found = {
        "ROCm": was_built_with("hip_version") or names & {"paddlepaddle_dcu", "paddlepaddle_rocm"},
        "XPU": was_built_with("xpu_version", "xpu_xre_version"),
        "custom devices": plugins.name and any(plugins.glob("*.so")),
    }
    return [name for name, is_there in found.items() if is_there]


def users_python() -> str | None:
    """The interpreter behind any build isolation, if that can be told."""
    if "UV" in os.environ and "builds-" in sys.prefix:
        return None
    if not Path(sys.prefix).name.startswith(("build-env-", "pip-build-env-")):
        return sys.executable
    # A throwaway environment. From Python 3.11 it records its maker.
    maker = re.search(r"^command = (.+) -m venv", Path(sys.prefix, "pyvenv.cfg").read_text(), re.M)
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return maker[1] if maker else active and f"{active}/bin/python"


def installed() -> str:
    """The user's own Paddle."""
    python = users_python()
    # pip's usual isolation is made of environment variables.
    if python == sys.executable and "pip-build-env-" not in os.environ.get("PYTHONPATH", ""):
        return visible()
    return _visible_to(python) if python else ""


def _visible_to(python: str) -> str:
    return subprocess.check_output([python, "-E", __file__, "--visible"], text=True)


if __name__ == "__main__":
    if "--user-has-none" in sys.argv:
        sys.exit(not users_python() or bool(installed()))
    print(visible() if "--visible" in sys.argv else installed() or visible(), end="")
