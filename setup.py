"""Drives CMake, which is the only description of the build."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

CPU_PADDLE = "paddlepaddle>=3.3,<3.4"
SETTINGS = ("CMAKE_ARGS", "CUDAARCHS", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "CXX", "CXXFLAGS")


def paddle_requirement() -> list[str]:
    """Empty unless the user has no Paddle, because the CPU and GPU builds overwrite each other."""
    find_paddle = [sys.executable, str(Path(__file__).parent / "cmake" / "find_paddle.py")]
    if subprocess.run([*find_paddle, "--user-has-none"]).returncode != 0:
        return []
    fetched = subprocess.check_output(find_paddle, text=True)
    return [f"paddlepaddle=={fetched.split(';')[1]}" if fetched else CPU_PADDLE]


class CMakeBuild(build_ext):
    def run(self) -> None:
        # An editable install's own folder is deleted, and `make build` would compile it all again.
        self.build_temp = f"build/{sys.implementation.cache_tag}"
        package = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
        if self.settings_have_changed():
            options.append("--fresh")
        for arguments in (
            ["-S", ".", "-B", self.build_temp, f"-DPython_EXECUTABLE={sys.executable}", *options],
            ["--build", self.build_temp, "--parallel", jobs],
            ["--install", self.build_temp, "--prefix", str(package)],
        ):
            self.spawn(["cmake", *arguments])  # It fails with no traceback to bury the reason.

    def settings_have_changed(self) -> bool:
        """Since the last build in this folder, whose compilers and options CMake would keep."""
        record = Path(self.build_temp, "settings.txt")
        settings = repr([shutil.which("nvcc"), *map(os.environ.get, SETTINGS)])
        changed = record.exists() and record.read_text() != settings
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(settings)
        return changed


class WheelWithoutPaddle(bdist_wheel):
    """A wheel may be taken to a machine with a GPU Paddle, which the CPU one would overwrite.

    `pip install .` still brings Paddle, because pip asks for the requirements before it builds.
    """

    def write_wheelfile(self, wheelfile_base: str, *args: str, **kwargs: str) -> None:
        super().write_wheelfile(wheelfile_base, *args, **kwargs)
        metadata = Path(wheelfile_base, "METADATA")
        metadata.write_bytes(
            re.sub(rb"Requires-Dist: paddlepaddle.*\n", b"", metadata.read_bytes())
        )


setup(
    setup_requires=paddle_requirement(),
    install_requires=["numpy", *paddle_requirement()],
    ext_modules=[Extension("fused_rope_paddle._native", sources=[])],
    cmdclass={"bdist_wheel": WheelWithoutPaddle, "build_ext": CMakeBuild},
)
