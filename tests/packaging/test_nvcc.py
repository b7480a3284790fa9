"""Which nvcc and architectures the build chooses, with scripts in place of nvcc and the driver."""

import shutil

import pytest

from tests.packaging.support import cmake, needs_cmake
from tests.support.helpers import ROOT

pytestmark = needs_cmake
ARCHITECTURES = {
    "11.2": [70, 80, 86],
    "11.8": [70, 80, 86, 89, 90],
    "12.8": [70, 80, 86, 89, 90, 100, 120],
    "13.0": [100, 120, 75, 80, 86, 89, 90],
}


def program(path, on_option, otherwise):
    """A fake tool. It prints one text for a long option other than --version, else the other."""
    path.parent.mkdir(parents=True, exist_ok=True)
    script = f"case $1 in --list*|--query*) echo '{on_option}';; *) echo '{otherwise}';; esac"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def toolkit(folder, version):
    codes = "\n".join(f"sm_{x}" for x in ARCHITECTURES[version])
    program(folder / version / "bin/nvcc", codes, f"tools, release {version}, V{version}.88")
    return folder / version


@pytest.fixture
def choose(tmp_path):
    def run(version, *options, driver=None, cards="", **variables):
        """With this version of nvcc on PATH."""
        folder = toolkit(tmp_path, version) / "bin"
        if driver:
            program(folder / "nvidia-smi", cards, f"| Driver Version: 1.2 CUDA Version: {driver} |")
        else:  # To hide any real nvcc.
            (folder / "nvidia-smi").symlink_to(shutil.which("false"))
        script = tmp_path / "choose.cmake"
        script.write_text(f"cmake_minimum_required(VERSION 3.24)\ninclude({ROOT}/cmake/Nvcc.cmake)")
        options = "-DFUSED_ROPE_CHECK_DRIVER=ON", *options
        return cmake(*options, "-P", script, PATH=folder, **variables)

    return run


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_cuda_home_beats_path(choose, tmp_path, variable):
    assert "by nvcc 12.8" in choose("11.8", **{variable: toolkit(tmp_path, "12.8")})


def test_cudacxx_beats_cuda_home(choose, tmp_path):
    home, nvcc = toolkit(tmp_path, "12.8"), toolkit(tmp_path, "13.0") / "bin/nvcc"
    assert "by nvcc 13.0" in choose("11.8", CUDA_HOME=home, CUDACXX=nvcc)


def test_a_cuda_home_without_nvcc_is_passed_over(choose, tmp_path):
    assert "by nvcc 11.8" in choose("11.8", CUDA_HOME=tmp_path)


@pytest.mark.parametrize(
    ("version", "machine", "expected"),
    [
        ("11.8", {}, "80-real;90"),
        ("12.8", {}, "80-real;90;100-real;120-real"),
        ("12.8", {"driver": "12.2", "cards": "8.6\n12.0\n8.6"}, "86;120"),
        ("11.8", {"driver": "13.0", "cards": "12.0", "CUDAARCHS": "70;90a-real"}, "70;90a-real"),
        ("13.0", {"CUDAARCHS": "all-major"}, "all-major"),
    ],
)
def test_architectures(choose, version, machine, expected):
    assert f"CUDA architectures: {expected}, by" in choose(version, **machine)


@pytest.mark.parametrize(
    ("version", "machine", "message"),
    [
        ("11.2", {}, r"nvcc 11\.2 .* is too old\. Install the CUDA toolkit, 11\.8 or later"),
        ("12.8", {"CUDACXX": "/no/nvcc"}, "none was found that runs. Install"),
        ("13.0", {"driver": "12.4", "cards": "9.0"}, "too new for the driver.* a CUDA 12 toolkit"),
        ("11.8", {"driver": "13.0", "cards": "12.0"}, "sm_120, which a card .* Install a newer"),
        ("13.0", {"driver": "13.0", "cards": "7.0"}, "sm_70, which a card .* Install an older"),
        ("11.8", {"CUDAARCHS": "80;100-real"}, "sm_100, which CUDAARCHS .* some of: 70;80;86"),
    ],
)
def test_what_could_not_run_is_refused(choose, version, machine, message):
    with pytest.raises(RuntimeError, match=message):
        choose(version, **machine)


def test_a_build_for_another_machine_may_ignore_the_driver(choose):
    assert "by nvcc 13.0" in choose("13.0", "-DFUSED_ROPE_CHECK_DRIVER=OFF", driver="12.4")
