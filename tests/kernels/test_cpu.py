"""The CPU kernel's threads, instruction sets and 16-bit conversions."""

import os
from pathlib import Path

import numpy as np
import pytest

from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import assert_close, numpy_dtype, run_python, sample, tensor, values
from tests.support.oracle import Rotation

DIGEST = """
import hashlib, numpy as np, paddle
from fused_rope_paddle import fused_rotary_position_embedding as rope, rms_norm_rope
from fused_rope_paddle import masked_softmax_dropout
from fused_rope_paddle._compat.registry import native
from tests.support.helpers import DTYPES, sample, tensor

paddle.set_device("cpu")
digest, rng = hashlib.sha256(), np.random.default_rng(0)
for dtype in DTYPES:
    for adjacent in (False, True):
        q = tensor(sample(rng, (3, 1301, 8, 76), dtype), dtype)
        digest.update(rope(q, use_neox_rotary_style=adjacent)[0].numpy().tobytes())
x, table, weight = (tensor(sample(rng, s), grad=True) for s in [(999, 30, 76), (999, 1, 76), 76])
out = rms_norm_rope(x, table, table, weight)
for result in (out, *paddle.grad([out], [x, weight], [x.detach()])):
    digest.update(result.numpy().tobytes())
x, bias = (tensor(sample(rng, s), grad=True) for s in [(3, 9, 333, 203), (3, 203)])
paddle.seed(0)
out = masked_softmax_dropout(x, bias, p=0.1, causal=True)
for result in (out, *paddle.grad([out], [x, bias], [x.detach()])):
    digest.update(result.numpy().tobytes())
print(native.cpu_threads(), native.cpu_uses_avx2(), digest.hexdigest())
"""


def test_bits_do_not_depend_on_threads_or_instruction_set():
    one = run_python("-c", DIGEST, FUSED_ROPE_NUM_THREADS="1").split()
    many = run_python("-c", DIGEST, FUSED_ROPE_NUM_THREADS="5", FUSED_ROPE_DISABLE_AVX2="1").split()
    assert (one[0], many[:2]) == ("1", ["5", "False"])
    assert one[2] == many[2]


SETTINGS = "from fused_rope_paddle._native import *; print(cpu_threads(), cpu_uses_avx2())"


@pytest.mark.parametrize("off", ["", "0"])
def test_an_empty_or_zero_variable_changes_nothing(off):
    given = run_python("-c", SETTINGS, FUSED_ROPE_NUM_THREADS="", FUSED_ROPE_DISABLE_AVX2=off)
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text()
    assert given.split() == [str(min(len(os.sched_getaffinity(0)), 16)), str(has_avx2)]


@pytest.mark.parametrize("name", ["FUSED_ROPE_NUM_THREADS", "FUSED_ROPE_DISABLE_AVX2"])
def test_a_variable_that_makes_no_sense_is_named(name):
    with pytest.raises(AssertionError, match=f"ValueError: {name} must be .*got 'many'"):
        run_python("-c", SETTINGS, **{name: "many"})


def test_enough_work_for_several_threads(rng):
    x = sample(rng, (3, 701, 8, 128))
    assert_close(rope(tensor(x))[0], Rotation.by_base(np.arange(701), 128, "adjacent").forward(x))


@pytest.mark.parametrize("factor", [1.0, 1.5, 1 + 2**-8, 1 + 2**-11, 2**-5, 0.3])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_converts_and_rounds_as_in_numpy(device, dtype, factor):
    every = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))
    x = np.stack([every, np.ones_like(every)], axis=-1).reshape(1, 1, -1, 64)
    cos, sin = tensor(np.full((1, 64), factor)), tensor(np.zeros((1, 64)))
    with np.errstate(all="ignore"):
        out = values(rope(tensor(x, dtype), sin=sin, cos=cos)[0])[..., ::2].ravel()
        expected = (every.astype(np.float32) * np.float32(factor)).astype(every.dtype)
        np.testing.assert_array_equal(out, expected.astype(np.float64))


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_nan_with_every_bit_set_does_not_round_to_a_number(device, rng, dtype, adjacent):
    nans = tensor(np.array([[2**31 - 1, 2**32 - 1] * 4], np.uint32).view(np.float32))
    x = tensor(sample(rng, (1, 1, 2, 8), dtype), dtype)
    assert np.isnan(values(rope(x, None, None, nans, nans, None, adjacent)[0])).all()
