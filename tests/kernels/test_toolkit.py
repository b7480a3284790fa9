"""What depends on the card, the toolkit and the driver, as far as it shows without a GPU."""

import re
import shutil
import subprocess

import pytest

from scripts.check_sass import architectures, calls_in
from tests.support.helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

EVERY_BULK_COPY = """
#include "custom_ops/kernels/cuda/bulk.cuh"
using namespace fused_rope::cuda;
__global__ void Copy(char* to, const char* from) {
  __shared__ BulkLoads loads;
  __shared__ uint4 tile[4];
  AwaitEarlierKernels();
  PrefetchRun(from + 64, 64);
  loads.Open(), loads.Start(tile, from, 64), loads.Await();
  PublishToCopyEngine(), BulkStore(to, tile, 64), AwaitBulkStores();
}
"""


@pytest.mark.parametrize("architecture", ["90", "100", "120"])
def test_bulk_copies_are_instructions(tmp_path, architecture):
    if architecture not in architectures():
        pytest.skip(f"this nvcc has no sm_{architecture}")
    (tmp_path / "probe.cu").write_text(EVERY_BULK_COPY)
    assert calls_in(tmp_path / "probe.cu", architecture) == []


def test_a_call_into_the_driver_is_seen(tmp_path):
    (tmp_path / "probe.cu").write_text("__global__ void Take(void** x) { *x = malloc(1); }")
    assert calls_in(tmp_path / "probe.cu", "90") == ["malloc"]


WITH_A_DRIVER = """
#include <cuda_runtime.h>
#include <cstdlib>
int given;
#define cudaDriverGetVersion(version) (*(version) = given, cudaSuccess)
#undef CUDART_VERSION
#define CUDART_VERSION 12080
#include "custom_ops/kernels/cuda/launch.cuh"
int main(int, char** arguments) {
  given = std::atoi(arguments[1]);
  return fused_rope::cuda::GraphsCanOverlap();
}
"""


def test_launches_overlap_only_if_the_driver_can_capture_that(tmp_path):
    (tmp_path / "probe.cu").write_text(WITH_A_DRIVER)
    subprocess.run(["nvcc", "-std=c++17", f"-I{ROOT}", "probe.cu"], cwd=tmp_path, check=True)
    drivers = {"12000": 0, "12020": 0, "12030": 1, "13000": 1}
    assert {x: subprocess.run([tmp_path / "a.out", x]).returncode for x in drivers} == drivers


@pytest.mark.slow
def test_the_norms_backward_spills_only_with_1024_threads(tmp_path):
    """One spilled word costs it up to 16%, and an edit that changes no arithmetic can cause one."""
    if "release 13.0" not in subprocess.check_output(["nvcc", "--version"], text=True):
        pytest.skip("the registers were fitted with nvcc 13.0")
    source = ROOT / "custom_ops/kernels/cuda/norm_rotate_backward.cu"
    command = ["nvcc", "-std=c++17", f"-I{ROOT}", "-arch=sm_90", "--cubin", "-Xptxas=-v", source]
    log = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    kernels = re.findall(r"(\d+) bytes spill stores.*\n.*Used (\d+) registers", log)
    assert len(kernels) == log.count("Compiling entry function") > 0
    # 1,024 threads leave each 64 registers.
    assert [used for spilled, used in kernels if int(spilled) and int(used) > 64] == []
