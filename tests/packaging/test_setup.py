"""setup.py, with a script in place of CMake."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.helpers import ROOT

pytest.importorskip("setuptools", "77", reason="needs the setuptools that builds the package")


@pytest.fixture
def backend(tmp_path):
    """Runs code in a copy of the project, whose user has no Paddle. Returns CMake's arguments."""
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    files = {
        "python/fused_rope_paddle/__init__.py": "__version__ = '1'",
        "cmake/find_paddle.py": "",
        "bin/cmake": '#!/bin/sh\necho "cmake $*"',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/cmake").chmod(0o755)

    def run(code, **variables):
        command = [sys.executable, "-c", f"from setuptools.build_meta import *; {code}"]
        variables["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True)

    return run


@pytest.mark.parametrize("arguments", ["'.'", "'.', None, 'fused_rope_paddle-1.dist-info'"])
def test_an_install_from_source_brings_paddle_and_a_wheel_does_not(backend, tmp_path, arguments):
    backend("prepare_metadata_for_build_wheel('.')")
    asked = (tmp_path / "fused_rope_paddle-1.dist-info/METADATA").read_text()
    assert "Requires-Dist: paddlepaddle" in asked
    backend(f"build_wheel({arguments})")
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        shipped = wheel.read("fused_rope_paddle-1.dist-info/METADATA").decode()
    assert "Requires-Dist: numpy" in shipped
    assert "Requires-Dist: paddlepaddle" not in shipped


def test_cmake_forgets_its_choices_when_a_setting_changes(backend):
    outputs = [backend("build_wheel('.')", CUDA_HOME=home) for home in ("a", "a", "b")]
    assert ["--fresh" in output for output in outputs] == [False, False, True]


def test_an_editable_install_leaves_its_objects_for_the_next_build(backend, tmp_path):
    outputs = [backend(f"{build}('.')") for build in ("build_editable", "build_wheel")]
    (folder,) = {re.search(r"cmake --build (\S+)", output)[1] for output in outputs}
    assert (tmp_path / folder).is_dir()
