"""Drives CMake, which is the only description of the build."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CPU_PADDLE = "paddlepaddle>=3.3,<3.4"


def find_paddle(*options: str) -> list[str]:
    script = Path(__file__).parent / "cmake" / "find_paddle.py"
    found = subprocess.check_output([sys.executable, script, *options], text=True)
    return found.split(";") if found else []


def paddle_requirement() -> list[str]:
    """Empty unless the user has no Paddle, because the CPU and GPU builds overwrite each other."""
    if find_paddle("--installed") or "UV" in os.environ:  # uv hides what the user has.
        return []
    fetched = find_paddle()
    return [f"paddlepaddle=={fetched[1]}" if fetched else CPU_PADDLE]


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
        for arguments in (
            ["-S", ".", "-B", self.build_temp, f"-DPython_EXECUTABLE={sys.executable}", *options],
            ["--build", self.build_temp, "--parallel", jobs],
            ["--install", self.build_temp, "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True)


setup(
    setup_requires=paddle_requirement(),
    install_requires=["numpy", *paddle_requirement()],
    ext_modules=[Extension("fused_rope_paddle._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
