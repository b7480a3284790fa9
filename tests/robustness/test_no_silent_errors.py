"""NaN and infinity do not spread, and a second derivative is right or raises."""

import numpy as np
import paddle
import pytest

from fused_rope_paddle import SelfMultiheadAttention
from fused_rope_paddle._compat.to_static import untranslated
from tests.support.every_op import OPS, WIDTH, Case
from tests.support.helpers import assert_close, needs_paddle_3, sample, static_mode, tensor, values


@pytest.mark.parametrize("where", ["x", "g"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("op", OPS)
def test_a_bad_value_stays_in_its_pair_or_row(device, rng, op, dtype, bad, where):
    case = Case(rng, op, 5, dtype)
    clean = [values(x) for x in case.run()]
    getattr(case, where)[1, 2, 1, 3] = bad
    reach = np.s_[1, 2, 1, :] if case.uses_vector else np.s_[1, 2, 1, 3 :: WIDTH // 2]
    results = [values(x) for x in case.run()]
    assert not np.array_equal(results[where == "g"][reach], clean[where == "g"][reach])
    for result, expected in zip(results, clean, strict=True):
        result[reach] = expected[reach]
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("op", ["drop-in", "layer"])
def test_the_rotations_second_derivative_is_right(rng, op):
    case = Case(rng, op, 5)
    x, vector = case.inputs()
    out, probe = case.call(x, vector), sample(rng, case.x.shape)
    (first,) = paddle.grad([out * out], [x], create_graph=True)
    (second,) = paddle.grad([first], [x], [tensor(probe)])
    case.x = probe
    case.g = 2 * case.expected()[0]
    assert_close(second, case.expected()[1], noise=64)


@pytest.mark.parametrize("first_by", ["x", "vector"])
@pytest.mark.parametrize("second_by", ["x", "vector", "g"])
@pytest.mark.parametrize("op", OPS[2:])
def test_the_others_raise_along_every_path(rng, op, first_by, second_by):
    case = Case(rng, op, 5)
    leaves = dict(zip(["x", "vector"], case.inputs(), strict=True))
    out = case.call(*leaves.values())
    leaves["g"] = tensor(sample(rng, out.shape), grad=True)
    for name, leaf in leaves.items():
        leaf.stop_gradient = name not in (first_by, second_by)
    out = case.call(leaves["x"], leaves["vector"])
    (first,) = paddle.grad([out * leaves["g"]], [leaves[first_by]], create_graph=True)
    # With a second term the gradient exists anyway, so a lost term of ours raises nothing.
    loss = (first * first).sum() + (leaves[second_by] ** 2).sum()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        paddle.grad([loss], [leaves[second_by]])


def test_so_does_the_attention_layer(rng):
    x = tensor(sample(rng, (2, 3, 8)), grad=True)
    (first,) = paddle.grad([SelfMultiheadAttention(8, 2)(x)], [x], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (first * x).sum().backward()


@pytest.mark.parametrize("op", OPS)
def test_in_a_static_program_it_is_right_or_raises(rng, op):
    case = Case(rng, op, 5)
    with static_mode(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", case.x.shape)
        x.stop_gradient = False
        out = case.call(x, tensor(case.vector))
        (first,) = paddle.static.gradients([out * out], [x])

        def second_derivative():
            fetched = paddle.static.gradients([first * x], [x])
            return paddle.static.Executor().run(None, {"x": case.x.astype(np.float32)}, fetched)[0]

        if case.uses_vector:
            with pytest.raises(NotImplementedError, match="no second derivative"):
                second_derivative()
            return
        actual = second_derivative()
    case.g = 4 * case.expected()[0]
    assert_close(tensor(actual), case.expected()[1], noise=64)


@needs_paddle_3
@pytest.mark.parametrize("op", ["layer", "split_qkv", "softmax"])
def test_a_to_static_function_may_return_a_gradient(rng, op):
    case = Case(rng, op, 5)
    call = untranslated(lambda x, vector: case.call(x, vector))

    @paddle.jit.to_static(full_graph=True)
    def gradient(x, vector, g):
        return paddle.grad([call(x, vector) * g], [x], create_graph=True)[0]

    g = tensor(case.g[:, :, : 2 if op == "split_qkv" else 4], grad=True)
    first = gradient(*case.inputs(), g)
    assert_close(first, case.expected()[1], noise=64)
    if case.uses_vector:
        with pytest.raises(NotImplementedError, match="no second derivative"):
            first.backward(tensor(case.x))
    else:
        first.backward(tensor(case.x))
        assert_close(g.grad, case.expected()[0], noise=64)


@pytest.mark.parametrize("op", OPS)
def test_a_second_backward_asks_for_retain_graph(rng, op):
    case = Case(rng, op, 5)
    out = case.call(*case.inputs())
    out.backward(out.detach())
    with pytest.raises(Exception, match="retain_graph"):
        out.backward(out.detach())
