"""The rotation is linear, so each of its derivatives is exact."""

import gc
import weakref

import numpy as np
import paddle
import pytest

from fused_rope_paddle import apex
from fused_rope_paddle._compat.registry import SCHEMAS
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS
from tests.support.helpers import (
    IS_3,
    assert_close,
    sample,
    static_mode,
    tensor,
    transposed_view,
    values,
)
from tests.support.oracle import Rotation

LINEAR = [name for name in CATALOGUE if SCHEMAS[name].is_linear]


def along_themselves(outputs, inputs, order, differentiate):
    """Of the loss sum(out ** 4), each derivative but the last taken along the inputs.

    The loss has degree 4, so by Euler's theorem each order is 4 times the one before. Every step
    depends on the inputs both through the rotation and beside it.
    """
    terms = [out * out * out * out for out in outputs]
    for _ in range(order):
        gradients = differentiate(terms, inputs)
        terms = [gradient * x for gradient, x in zip(gradients, inputs, strict=True)]
    return gradients


def eagerly(outputs, inputs):
    return paddle.grad(outputs, inputs, create_graph=True)


def check(rng, entry, arrays, gradients, order):
    incoming = [4**order * out**3 for out in entry.formula(*arrays)]
    entry.check_gradients(rng, gradients, arrays, incoming)


@pytest.mark.parametrize("order", [3, 4])
@pytest.mark.parametrize("name", LINEAR)
def test_in_eager_mode(rng, name, order):
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    inputs = entry.tensors(arrays, grad=True)
    variables = inputs[: len(entry.variables)]
    gradients = along_themselves(entry.call(*inputs), variables, order, eagerly)
    check(rng, entry, arrays, gradients, order)


@pytest.mark.parametrize("name", [name for name in LINEAR if name in IN_PROGRAMS])
def test_in_a_program(rng, name):
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    feed = {f"x{i}": x.astype(np.float32) for i, x in enumerate(arrays)}
    with static_mode(), paddle.static.program_guard(paddle.static.Program()):
        inputs = [paddle.static.data(name, x.shape) for name, x in feed.items()]
        variables = inputs[: len(entry.variables)]
        for x in variables:
            x.stop_gradient = False
        outputs = entry.call(*inputs)
        if not IS_3:
            with pytest.raises(NotImplementedError, match="no third derivative"):
                along_themselves(outputs, variables, 3, paddle.static.gradients)
            return
        fetched = along_themselves(outputs, variables, 3, paddle.static.gradients)
        gradients = paddle.static.Executor().run(None, feed, fetched)
    check(rng, entry, arrays, [tensor(x) for x in gradients], 3)


@pytest.mark.parametrize("transpose_output_memory", [False, True])
def test_through_views(rng, transpose_output_memory):
    x, angles = sample(rng, (5, 2, 3, 8), "float64"), sample(rng, (5, 8))
    t, freqs = transposed_view(x, [2, 0, 1, 3], "float64", grad=True), tensor(angles[:, None, None])
    out = apex.fused_apply_rotary_pos_emb(t, freqs, transpose_output_memory)
    (third,) = along_themselves([out], [t], 3, eagerly)
    rotation = Rotation(np.cos(angles), np.sin(angles), "half")
    expected = rotation.backward(64 * rotation.forward(x.swapaxes(0, 1)) ** 3)
    assert_close(third, expected.swapaxes(0, 1), noise=256)


@pytest.mark.parametrize("name", ["fused_rope_q", "fused_rope_apply_qk"])
def test_by_what_the_second_derivative_was_given(rng, name):
    """That input is reached only through the second derivative's own graph. k goes unused."""
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    inputs = entry.tensors(arrays, grad=True)
    g, probe = (tensor(x, grad=True) for x in sample(rng, (2, *arrays[0].shape)))
    (first,) = paddle.grad([entry.call(*inputs)[0]], inputs[:1], [g], create_graph=True)
    for _ in range(2):
        (second,) = paddle.grad([first], [g], [probe], create_graph=True)
        incoming = sample(rng, g.shape)
        (third,) = paddle.grad([second], [probe], [tensor(incoming)])
        unused = [np.zeros(x) for x in entry.variables[1:]]
        gradients = [third, *map(tensor, unused)]
        entry.check_gradients(rng, gradients, arrays, [incoming, *unused])


def test_a_second_derivative_under_no_grad(rng):
    entry = CATALOGUE["fused_rope_q"]
    arrays = entry.draw(rng)
    inputs = entry.tensors(arrays, grad=True)
    g = tensor(sample(rng, arrays[0].shape), grad=True)
    (first,) = paddle.grad(entry.call(*inputs), inputs[:1], [g], create_graph=True)
    with paddle.no_grad():
        second = paddle.grad([first], [g], [inputs[0]])
    entry.check(second, arrays)


def test_the_graphs_are_freed(rng):
    """A Python hook lives as long as the node that it is on."""

    def hook(gradient):
        return gradient

    entry, alive = CATALOGUE["fused_rope_layer_q"], weakref.ref(hook)
    x = entry.tensors(entry.draw(rng), grad=True)[0] * 2
    x.register_hook(hook)
    (third,) = along_themselves(entry.call(x), [x], 3, eagerly)
    assert alive() is not None
    assert values(third).any()
    del x, third, hook
    gc.collect()
    assert alive() is None
