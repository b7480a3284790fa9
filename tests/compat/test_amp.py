"""The drop-in under auto_cast."""

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import assert_close, needs_paddle_3, sample, tensor
from tests.support.oracle import Rotation

pytestmark = needs_paddle_3
NAME = "fused_rotary_position_embedding"


@pytest.fixture
def auto_cast():
    """Sets what paddle.amp.auto_cast would, for that does nothing without a GPU."""
    tracer = paddle.base.framework._dygraph_tracer()
    before = (tracer._amp_level, tracer._amp_dtype, tracer._get_amp_op_list())

    def enable(allowed, blocked):
        tracer._amp_level, tracer._amp_dtype = paddle.base.core.AmpLevel.O1, "bfloat16"
        tracer._set_amp_op_list(allowed, blocked)

    yield enable
    tracer._amp_level, tracer._amp_dtype = before[:2]
    tracer._set_amp_op_list(*before[2])


@pytest.mark.parametrize("blocked", [False, True])
def test_mixed_dtypes_are_cast_as_for_the_built_in(rng, auto_cast, blocked):
    assert NAME in paddle.amp.white_list()["bfloat16"]["O1"]
    x, cos, sin = sample(rng, (2, 5, 3, 8), "bfloat16"), *sample(rng, (2, 5, 8), "float16")
    operands, tables = (
        (tensor(x), tensor(x, "bfloat16")),
        [tensor(t, "float16") for t in (sin, cos)],
    )
    auto_cast(*((set(), {NAME}) if blocked else ({NAME}, set())))
    for out in rope(*operands, None, *tables)[:2]:
        assert out.dtype == (paddle.float32 if blocked else paddle.bfloat16)
        assert_close(out, Rotation(cos, sin, "adjacent").forward(x))


def test_the_layer_is_not_cast(rng, auto_cast):
    x = sample(rng, (2, 5, 3, 8))
    auto_cast({NAME}, set())
    out, _ = RotaryEmbedding(8)(tensor(x))
    assert out.dtype == paddle.float32
    assert_close(out, Rotation.by_base(np.arange(5), 8, "half").forward(x))
