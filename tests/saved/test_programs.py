"""Programs that an earlier release saved must load and give the same results, for good.

A release that adds an op, an input or an attribute adds a file here, and changes none. See add.py.
"""

from pathlib import Path

import numpy as np
import paddle
import pytest

from tests.support.catalogue import CATALOGUE, IN_PROGRAMS
from tests.support.helpers import assert_close, needs_paddle_3, sample, tensor
from tests.support.oracle import RmsNorm, Rotation, Softmax

pytestmark = needs_paddle_3
SAVED = Path(__file__).parent


@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_each_op_as_its_first_release_saved_it(rng, name):
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    outputs = paddle.jit.load(str(SAVED / "ops" / name))(*entry.tensors(arrays))
    entry.check(paddle.utils.flatten(outputs), arrays)


def test_rotation_0_1(rng):
    """The drop-in on (q, k, v) with tables, then a thd layer with linear scaling on packed q."""
    x, (cos, sin) = sample(rng, (1, 5, 2, 8)), sample(rng, (2, 7, 8))
    program = paddle.jit.load(str(SAVED / "rotation-0.1"))
    *outputs, packed = program(tensor(x), tensor(cos), tensor(sin), tensor([0, 2, 5], "int32"))
    for out in outputs:
        assert_close(out, Rotation(cos[:5], sin[:5], "adjacent").forward(x))
    expected = Rotation.by_base(np.array([0, 1, 0, 1, 2]) / 2, 4, "half", 500.5, start=4)
    assert_close(packed, expected.forward(x)[0])


def test_norm_0_1(rng):
    """split_qkv of one head each with q's weight, then rms_norm_rope on v with the same weight."""
    x, (cos, sin, weight) = sample(rng, (1, 5, 3, 8)), sample(rng, (3, 8))
    program = paddle.jit.load(str(SAVED / "norm-0.1"))
    q, k, v = program(tensor(x.reshape(1, 5, 24)), tensor(cos), tensor(sin), tensor(weight))
    norm, rotation = RmsNorm(weight, 1e-6), Rotation.by_base(np.arange(5), 8, "half")
    assert_close(q, rotation.forward(norm.forward(x[:, :, :1])))
    assert_close(k, rotation.forward(x[:, :, 1:2]))
    assert_close(v, Rotation(cos, sin, "adjacent").forward(norm.forward(x[:, :, 2:])))


def test_softmax_0_1(rng):
    """A boolean mask with causal, and an additive one with a scale. Saving turned dropout off."""
    (scores, bias), keeps = sample(rng, (2, 2, 3, 4, 6)), rng.random((2, 6)) > 0.3
    program = paddle.jit.load(str(SAVED / "softmax-0.1"))
    padded, biased = program(tensor(scores), tensor(keeps, "bool"), tensor(bias))
    assert_close(padded, Softmax(scores, keeps, causal=True).forward())
    assert_close(biased, Softmax(scores, bias, scale=0.5).forward())


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_16_bits_with_frequencies(rng, release):
    """A float16 layer with linear scaling by 2. 0.2 saved no _16bit name and no constant op."""
    x = sample(rng, (1, 5, 2, 8), "float16")
    out = paddle.jit.load(str(SAVED / f"scaled-float16-{release}"))(tensor(x, "float16"))
    assert out.dtype == paddle.float16
    assert_close(out, Rotation.by_base(np.arange(5) / 2, 8, "half").forward(x))
