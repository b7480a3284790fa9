"""What CMake makes of the user's options and Paddle. It compiles none of our code here."""

import json
import os
import sys
from pathlib import Path

import paddle
import pytest

from fused_rope_paddle._build_info import BUILD_INFO
from tests.packaging.support import cmake, needs_cmake
from tests.support.helpers import IS_3, ROOT

pytestmark = needs_cmake


@pytest.fixture
def configure(tmp_path):
    def run(*options, claims="", **variables):
        """For this Paddle's headers, as a CPU build whose version module ends with `claims`.

        Returns CMake's output, the command that would compile an op, and the build's record.
        """
        real, copy, build = Path(paddle.__file__).parent, tmp_path / "paddle", tmp_path / "build"
        (copy / "version").mkdir(parents=True)
        (copy / "__init__.py").touch()
        (copy / "include").symlink_to(real / "include")
        version = (real / "version/__init__.py").read_text()
        (copy / "version/__init__.py").write_text(f"{version}\ncuda_version = 'False'\n{claims}")
        options += f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
        variables |= {"PATH": os.environ["PATH"], "PYTHONPATH": tmp_path}
        output = cmake("-S", ROOT, "-B", build, *options, **variables)
        commands = json.loads((build / "compile_commands.json").read_text())
        (command,) = (x["command"] for x in commands if x["file"].endswith("/named_op.cc"))
        return output, command, json.loads((build / "build_info.json").read_text())

    return run


def test_a_build_from_source_is_known_by_its_headers_and_commit(configure):
    output, command, record = configure(claims="full_version, commit = '0.0.0', 'c0ffee'")
    for feature in ("FLOAT8", "PIR", "TYPE_ERROR"):
        assert f"-DFUSED_ROPE_PADDLE_HAS_{feature}={int(IS_3)}" in command
    assert "0.0.0-c0ffee" in command  # So that another commit rebuilds everything.
    assert (record["paddle_version"], record["paddle_commit"]) == ("0.0.0", "c0ffee")
    assert record["sharding_rules"] == BUILD_INFO["sharding_rules"]
    assert "++20" not in command
    assert "has no kernels" not in output


@pytest.mark.parametrize(
    ("options", "flags"), [(["-DCMAKE_CXX_STANDARD=20"], ""), ([], "-O2 -std=c++20")]
)
def test_the_standard_is_the_users(configure, options, flags):
    command = configure(*options, CXXFLAGS=flags)[1]
    assert command.rpartition("-std=")[2].startswith(("c++20", "gnu++20"))


def test_a_standard_that_is_too_old_is_refused(configure):
    with pytest.raises(RuntimeError, match="CMAKE_CXX_STANDARD must be 17 or later, got 14"):
        configure("-DCMAKE_CXX_STANDARD=14")


def test_it_names_a_device_that_it_has_no_kernels_for(configure):
    output, _, record = configure(claims="hip_version = '6.2'")
    assert "has no kernels for ROCm" in output
    assert record["paddle_cuda"] == "OFF"
