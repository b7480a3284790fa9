"""What only a GPU wheel of Paddle 3 does, imitated on the CPU."""

import ctypes
import os
from pathlib import Path

import numpy as np
import paddle
import pytest

from tests.support.catalogue import CATALOGUE, IN_PROGRAMS
from tests.support.helpers import (
    compile_library,
    gradients_of,
    needs_paddle_3,
    run_python,
    sample,
    static_mode,
    tensor,
)

HERE, PADDLE = Path(__file__).parent, Path(paddle.__file__).parent
VERSION = (int(paddle.version.major), int(paddle.version.minor))


@pytest.mark.skipif((1,) < VERSION < (3, 2), reason="Paddle returns that table from 3.2")
def test_importing_never_touches_paddles_table_of_ops(tmp_path):
    preloaded = (
        f"{os.environ.get('LD_PRELOAD', '')} {compile_library(HERE / 'wider_table.cc', tmp_path)}"
    )
    script = "import ctypes, fused_rope_paddle; print(ctypes.CDLL(None).getenv(b'TABLE_WAS_WIDER'))"
    library = str(PADDLE / "base/libpaddle.so")
    assert run_python("-c", script, LD_PRELOAD=preloaded, LIBPADDLE=library).strip() != "0"


@pytest.fixture(scope="module")
def compactor(tmp_path_factory):
    if "set_ptr" not in (PADDLE / "include/paddle/phi/core/allocator.h").read_text():
        pytest.skip("Paddle compacts memory from 3.3")
    libraries = [PADDLE / "base/libpaddle.so", *PADDLE.glob("libs/libphi*.so")]
    folder = tmp_path_factory.mktemp("compact")
    return ctypes.PyDLL(compile_library(HERE / "compact.cc", folder, *libraries))


@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_saved_views_follow_memory_that_moves(rng, compactor, name):
    entry = CATALOGUE[name]
    arrays, count = entry.draw(rng), len(entry.variables)
    wholes = [tensor(np.stack([x + 1, x], axis=1)) for x in arrays]
    inputs = [x[:, 1] for x in wholes]
    for x in inputs[:count]:
        x.stop_gradient = False
    outputs, places = entry.call(*inputs), [x.data_ptr() for x in wholes]
    incoming = [sample(rng, out.shape) for out in outputs]
    for x in wholes:
        compactor.Move(ctypes.py_object(x))
    try:
        gradients = gradients_of(outputs, inputs[:count], map(tensor, incoming))
    finally:
        for x, place in zip(wholes, places, strict=True):
            compactor.MoveBack(ctypes.py_object(x), ctypes.c_void_p(place))
    entry.check_gradients(rng, gradients, arrays, incoming)


def widen_the_inputs_of_custom_ops(program):
    """As the predictor's mixed-precision pass does, which runs only for a GPU."""
    for op in program.global_block().ops:
        for operand in op.operands() if op.name().startswith("custom_op.") else []:
            value = operand.source()
            if value.initialized() and "16" in str(value.dtype):
                paddle.pir.set_insertion_point(op)
                operand.set_source(value.astype("float32"))
    paddle.pir.reset_insertion_point_to_end()


def run_widened(entry, arrays, dtype, backward=False):
    feed = {f"x{i}": tensor(x, dtype).numpy() for i, x in enumerate(arrays)}
    with static_mode(), paddle.static.program_guard(program := paddle.static.Program()):
        inputs = [paddle.static.data(name, x.shape, dtype) for name, x in feed.items()]
        for x in inputs[: len(entry.variables)]:
            x.stop_gradient = False
        outputs = list(entry.call(*inputs))
        if backward:
            outputs = paddle.static.gradients(outputs[:1], inputs[:1], outputs[:1])
        widen_the_inputs_of_custom_ops(program)
        results = paddle.static.Executor().run(program, feed, outputs)
    return [paddle.to_tensor(x) for x in results]


@needs_paddle_3
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_results_keep_their_16_bits_under_the_predictors_mixed_precision(rng, name, dtype):
    if dtype == "float16" and VERSION < (3, 2):
        pytest.skip("this Paddle's cast to float16 truncates on the CPU")
    entry = CATALOGUE[name]
    arrays = entry.draw(rng, dtype)
    outputs = run_widened(entry, arrays, dtype)
    assert all(out.dtype == getattr(paddle, dtype) for out in outputs)
    entry.check(outputs, arrays)


@needs_paddle_3
def test_a_gradient_op_there_is_right_or_says_what_to_do(rng):
    linear, other = CATALOGUE["fused_rope_layer_q"], CATALOGUE["fused_rms_norm_rope_1"]
    (x,) = linear.draw(rng, "float16")
    (gradient,) = run_widened(linear, [x], "float16", backward=True)
    assert gradient.dtype == paddle.float16
    np.testing.assert_allclose(gradient.numpy(), x, atol=4e-3)  # The transpose undoes it.
    with pytest.raises(ValueError, match=r"PrecisionType\.Float32"):
        run_widened(other, other.draw(rng, "float16"), "float16", backward=True)
