"""Mixed precision casts the drop-in as it casts the built-in, and leaves everything else alone."""

import contextlib
import copy

import numpy as np
import paddle
import pytest
from paddle.base import core

from fused_rope_paddle import RotaryEmbedding, apex, fused_partial_rope, unfused
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS, each_op
from tests.support.helpers import assert_close, needs_paddle_3, sample, tensor
from tests.support.oracle import Applied, Rotation

pytestmark = needs_paddle_3
NAME = "fused_rotary_position_embedding"


@contextlib.contextmanager
def auto_cast(level="O1", allowed=(), blocked=(), promote=False):
    """Like paddle.amp.auto_cast, which does nothing without a GPU."""
    tracer = paddle.base.framework._dygraph_tracer()
    before = (tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list())
    tracer._amp_level, tracer._amp_dtype = getattr(core.AmpLevel, level), "bfloat16"
    tracer._use_promote = promote
    tracer._set_amp_op_list(set(allowed), set(blocked))
    try:
        yield
        assert tracer._amp_level == getattr(core.AmpLevel, level)
    finally:
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote = before[:3]
        tracer._set_amp_op_list(*before[3])


each_level = pytest.mark.parametrize("level", ["OD", "O2"])


@each_level
def test_control_paddles_own_transpose_is_cast(rng, level):
    x = tensor(sample(rng, (2, 3)), "bfloat16")
    with auto_cast(level):
        assert x.transpose([0, 1]).dtype != x.dtype


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("blocked", [False, True])
def test_mixed_dtypes_are_cast_as_for_the_built_in(rng, blocked, grad):
    assert NAME in paddle.amp.white_list()["bfloat16"]["O1"]
    (x, g), (cos, sin) = sample(rng, (2, 2, 5, 3, 8), "bfloat16"), sample(rng, (2, 5, 8), "float16")
    operands = [tensor(x, dtype, grad=grad) for dtype in ("float32", "bfloat16")]
    with auto_cast(**{"blocked" if blocked else "allowed": [NAME]}):
        outputs = rope(*operands, None, *(tensor(t, "float16") for t in (sin, cos)))[:2]
    rotation, dtype = Rotation(cos, sin, "adjacent"), "float32" if blocked else "bfloat16"
    for out in outputs:
        assert out.dtype == getattr(paddle, dtype)
        assert_close(out, rotation.forward(x))
    if grad:
        paddle.autograd.backward(list(outputs), [tensor(g, dtype)] * 2)
        for given in operands:
            assert given.grad.dtype == given.dtype
            assert_close(given.grad.astype("bfloat16"), rotation.backward(g))


@pytest.mark.parametrize(("level", "promote"), [("O1", False), ("O2", False), ("O2", True)])
@pytest.mark.parametrize("table_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_op_on_neither_list_promotes_unless_o2_says_not_to(
    rng, level, promote, dtype, table_dtype
):
    x, (cos, sin) = sample(rng, (2, 5, 3, 8), "bfloat16"), sample(rng, (2, 2, 5, 1, 8), "bfloat16")
    inputs = [tensor(x, dtype), tensor(cos, table_dtype), tensor(sin, table_dtype)]
    with auto_cast(level, promote=promote):
        out = fused_partial_rope(*inputs)
    narrow = (level, promote) == ("O2", False) or dtype == table_dtype == "bfloat16"
    assert out.dtype == (paddle.bfloat16 if narrow else paddle.float32)
    assert_close(out, Applied(cos, sin, "adjacent_to_half").forward(x))


@each_level
@pytest.mark.parametrize("grad", [False, True])
@each_op
def test_no_other_cast_happens(rng, name, grad, level):
    entry = CATALOGUE[name]
    inputs = entry.tensors(entry.draw(rng, "bfloat16"), "bfloat16", grad)
    expected = entry.call(*inputs)
    with auto_cast(level, allowed=[NAME]):
        outputs = entry.call(*inputs)
    for out, plain in zip(outputs, expected, strict=True):
        assert out.dtype == inputs[0].dtype
        np.testing.assert_array_equal(out.numpy(), plain.numpy())


@each_level
@pytest.mark.parametrize("transpose_output_memory", [False, True])
def test_nor_in_apexs_functions(rng, level, transpose_output_memory):
    x, angles = sample(rng, (2, 5, 3, 8), "bfloat16"), sample(rng, (2, 5, 8))
    t, freqs = (
        tensor(x.swapaxes(0, 1), "bfloat16", grad=True),
        tensor(angles.swapaxes(0, 1)[:, :, None]),
    )
    with auto_cast(level):
        out = apex.fused_apply_rotary_pos_emb(t, freqs, transpose_output_memory)
    assert out.dtype == t.dtype
    assert_close(out, Rotation(np.cos(angles), np.sin(angles), "half").forward(x).swapaxes(0, 1))


def test_the_layers_frequencies_are_never_rounded(rng):
    layer = RotaryEmbedding(32, scaling={"rope_type": "linear", "factor": 3})
    model = paddle.amp.decorate(paddle.nn.Sequential(layer), level="O2", dtype="bfloat16")
    model.to(dtype="bfloat16")
    x, ids = sample(rng, (2, 5, 3, 32)), np.arange(5) + 100_000
    with auto_cast("O2"):
        out, _ = copy.deepcopy(model)[0](tensor(x, grad=True), positions=tensor(ids, "int64"))
    assert not model.state_dict()
    assert out.dtype == paddle.float32
    assert_close(out, Rotation.by_base(ids / 3, 32, "half").forward(x))


@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_nothing_is_cast_inside_unfused(rng, name):
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    with auto_cast("OD", allowed=["multiply", "elementwise_mul"], blocked=[NAME]), unfused():
        outputs = entry.call(*entry.tensors(arrays))
    assert all(out.dtype == paddle.float32 for out in outputs)
    entry.check(outputs, arrays)
