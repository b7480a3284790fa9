"""Programs that an earlier release saved must load and give the same results, for good.

A release that adds an op, an input or an attribute adds a file to saved/, and changes none.
"""

from pathlib import Path

import numpy as np
import paddle

from tests.helpers import assert_close, needs_paddle_3, sample, tensor
from tests.oracle import Rotation

pytestmark = needs_paddle_3
SAVED = Path(__file__).with_name("saved")


def test_rotation_0_1(rng):
    """The drop-in on (q, k, v) with tables, then a thd layer with linear scaling on packed q."""
    x, (cos, sin) = sample(rng, (1, 5, 2, 8)), sample(rng, (2, 7, 8))
    program = paddle.jit.load(str(SAVED / "rotation-0.1"))
    *outputs, packed = program(tensor(x), tensor(cos), tensor(sin), tensor([0, 2, 5], "int32"))
    for out in outputs:
        assert_close(out, Rotation(cos[:5], sin[:5], "adjacent").forward(x))
    expected = Rotation.by_base(np.array([0, 1, 0, 1, 2]) / 2, 4, "half", 500.5, start=4)
    assert_close(packed, expected.forward(x)[0])
