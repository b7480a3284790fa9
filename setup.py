"""Drives CMake, which is the only description of the build."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CPU_PADDLE = "paddlepaddle>=3.3,<3.4"


def paddle_requirement() -> list[str]:
    """Empty unless the user has no Paddle, because the CPU and GPU builds overwrite each other."""
    find_paddle = [sys.executable, str(Path(__file__).parent / "cmake" / "find_paddle.py")]
    if subprocess.run([*find_paddle, "--user-has-none"]).returncode != 0:
        return []
    fetched = subprocess.check_output(find_paddle, text=True)
    return [f"paddlepaddle=={fetched.split(';')[1]}" if fetched else CPU_PADDLE]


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
