"""The build finds the user's Paddle behind each kind of isolation, and so never replaces it."""

import os
import subprocess
import sys
import venv

import pytest

from tests.support.helpers import ROOT


def environment(folder, cuda_version=None, claims=""):
    """Makes one, and returns its Python. With a `cuda_version` it has a fake Paddle 9.9."""
    venv.create(folder, symlinks=True)
    if cuda_version is not None:
        (site,) = folder.glob("lib/*/site-packages")
        (site / "paddle/version").mkdir(parents=True)
        (site / "paddle/__init__.py").touch()
        facts = f"full_version, cuda_version, commit = '9.9', '{cuda_version}', 'c0ffee'\n{claims}"
        (site / "paddle/version/__init__.py").write_text(facts)
    return folder / "bin/python"


def ask(python, **variables):
    """The version and CUDA support to build for, and whether the install may bring a Paddle."""
    command = [python, ROOT / "cmake/find_paddle.py"]
    options = {"env": {"PATH": os.environ["PATH"]} | variables, "text": True}
    facts = subprocess.check_output(command, **options).split(";")[1:3]
    return facts, subprocess.run([*command, "--user-has-none"], **options).returncode == 0


@pytest.mark.parametrize(
    ("cuda_version", "expected"),
    [("12.6", (["9.9", "ON"], False)), ("False", (["9.9", "OFF"], False)), (None, ([], True))],
)
@pytest.mark.parametrize("isolation", ["none", "pip", "build"])
def test_it_sees_the_users_environment(tmp_path, isolation, cuda_version, expected):
    python, variables = environment(tmp_path / "user", cuda_version), {}
    if isolation == "pip":
        overlay = tmp_path / "pip-build-env-x"
        overlay.mkdir()
        hide = "import sys; sys.path[:] = [x for x in sys.path if 'site-packages' not in x]"
        (overlay / "sitecustomize.py").write_text(hide)
        variables["PYTHONPATH"] = str(overlay)
    elif isolation == "build":
        subprocess.run(
            [python, "-m", "venv", "--without-pip", tmp_path / "build-env-x"], check=True
        )
        python = tmp_path / "build-env-x/bin/python"
        if sys.version_info < (3, 11):
            variables["VIRTUAL_ENV"] = str(tmp_path / "user")
    assert ask(python, **variables) == expected


def test_it_brings_no_paddle_where_it_cannot_see_the_users(tmp_path):
    assert ask(environment(tmp_path / "builds-v0/x"), UV="uv") == ([], False)


@pytest.mark.parametrize(
    ("claims", "beside", "expected"),
    [
        ("hip_version, xpu_xre_version = None, 'False'", "paddlepaddle-9.9.dist-info", ""),
        ("hip_version = '6.2'", "", "ROCm"),
        ("", "paddlepaddle_dcu-9.9.dist-info", "ROCm"),
        ("xpu_xre_version = '5.0'", "", "XPU"),
        ("xpu_version = '4.3'", "paddle_custom_device/npu.so", "XPU or custom devices"),
    ],
)
def test_it_names_the_devices_that_we_lack(tmp_path, claims, beside, expected):
    python = environment(tmp_path, "False", claims)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / beside).mkdir(parents=True, exist_ok=True)
    facts = subprocess.check_output([python, ROOT / "cmake/find_paddle.py"], env={}, text=True)
    assert facts.split(";")[2:] == ["OFF", "c0ffee", expected]
