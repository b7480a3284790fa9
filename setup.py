"""Drives CMake, which is the only description of the build."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        for arguments in (
            ["-S", ".", "-B", self.build_temp, f"-DPython_EXECUTABLE={sys.executable}"],
            ["--build", self.build_temp, "--parallel", jobs],
            ["--install", self.build_temp, "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True)


setup(
    ext_modules=[Extension("fused_rope_paddle._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
