"""FUSED_ROPE_PRINT_PLANS, and through it, that the GPU tests take the paths that they are for."""

import os
import subprocess
import sys

import paddle
import pytest

from tests.support.helpers import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.pooled]

THREE_CALLS = """
import numpy as np, paddle
from fused_rope_paddle import RotaryEmbedding
for seq in (5, 7, 5):
    RotaryEmbedding(64)(paddle.to_tensor(np.random.rand(1, seq, 4, 64).astype("float32")))
"""


def plans_of(*arguments, value="1"):
    environment = os.environ | {"FUSED_ROPE_PRINT_PLANS": value}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [line for line in done.stderr.splitlines() if line.startswith("fused_rope plan: ")]


def plans_of_tests(name, selection):
    return plans_of("-m", "pytest", "-qs", f"tests/kernels/{name}.py", "-k", selection)


def test_each_new_plan_is_printed_once():
    first, second = plans_of("-c", THREE_CALLS)
    assert "seq 5 heads 4x64" in first
    assert "seq 7 heads 4x64" in second
    assert "rotate<float32 x 4, half> grid" in second


def test_nothing_is_printed_unasked():
    assert plans_of("-c", THREE_CALLS, value="0") == []


def test_the_tiles_are_staged_unless_a_head_outgrows_them():
    if paddle.device.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs the copy engine of sm_90")
    plans = plans_of_tests("test_cuda_tilings", "tiles_in_shared_memory and False and bshd")
    assert ["rotate_staged<" in plan for plan in plans] == [True] * 5 + [False]


def test_the_longest_units_are_cut_into_pieces():
    plans = plans_of_tests("test_cuda_norm", "units_in_pieces and base and 32768")
    assert ["pieces" in plan for plan in plans] == [True, True]
