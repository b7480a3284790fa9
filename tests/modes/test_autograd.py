"""The corners of backward, for contiguous operands and for views."""

import contextlib

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding, masked_softmax_dropout
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import (
    PAIRINGS,
    assert_close,
    gradients_of,
    sample,
    tensor,
    transposed_view,
)
from tests.support.oracle import Rotation

pytestmark = pytest.mark.usefixtures("device")
HEADS = (4, 2, 3)


@pytest.fixture(params=["contiguous", "view"])
def leaf(request):
    def make(x):
        if request.param == "contiguous":
            return tensor(x, "float64", grad=True)
        return transposed_view(x, [0, 2, 1, 3], "float64", grad=True)

    return make


def draw(rng):
    return [sample(rng, (2, 5, heads, 12), "float64") for heads in HEADS]


def arbitrary_rotation(rng, pairing="half"):
    cos, sin = sample(rng, (2, 5, 8), "float64")
    options = {"cos": tensor(cos, "float64"), "sin": tensor(sin, "float64")}
    return Rotation(cos, sin, pairing), options | {"use_neox_rotary_style": pairing == "adjacent"}


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2)], ids=str)
def test_an_unused_output_gives_zeros(rng, leaf, used):
    rotation, options = arbitrary_rotation(rng)
    inputs, incoming = [leaf(x) for x in draw(rng)], draw(rng)
    outputs = rope(*inputs, **options)
    gradients = gradients_of(
        [outputs[i] for i in used], inputs, [tensor(incoming[i], "float64") for i in used]
    )
    for i, gradient in enumerate(gradients):
        assert_close(gradient, rotation.backward(incoming[i]) * (i in used))


@pytest.mark.parametrize("others_stop_gradient", [False, True])
@pytest.mark.parametrize("wanted", range(3))
def test_the_gradient_of_one_operand(rng, leaf, wanted, others_stop_gradient):
    rotation, options = arbitrary_rotation(rng)
    inputs, incoming = [leaf(x) for x in draw(rng)], draw(rng)
    for i, x in enumerate(inputs):
        x.stop_gradient = others_stop_gradient and i != wanted
    outputs = rope(*inputs, **options)
    live = [i for i, out in enumerate(outputs) if not out.stop_gradient]
    root = gradients_of if others_stop_gradient else paddle.grad
    (gradient,) = root(
        [outputs[i] for i in live], [inputs[wanted]], [tensor(incoming[i], "float64") for i in live]
    )
    assert_close(gradient, rotation.backward(incoming[wanted]))


@pytest.mark.parametrize("used", [(0, 1, 2), (1,)], ids=str)
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_the_gradient_of_the_gradient_is_the_rotation(rng, leaf, pairing, used):
    rotation, options = arbitrary_rotation(rng, pairing)
    inputs, incoming, probes = [leaf(x) for x in draw(rng)], [leaf(g) for g in draw(rng)], draw(rng)
    first = gradients_of(rope(*inputs, **options), inputs, incoming, create_graph=True)
    second = gradients_of(
        [first[i] for i in used], incoming, [tensor(probes[i], "float64") for i in used]
    )
    for i, actual in enumerate(second):
        assert_close(actual, rotation.forward(probes[i]) * (i in used))


@pytest.mark.filterwarnings("ignore:.*no gradient")
def test_tables_get_no_gradient(rng, leaf):
    rotation, options = arbitrary_rotation(rng)
    options["cos"].stop_gradient = options["sin"].stop_gradient = False
    q, g = leaf(draw(rng)[0]), draw(rng)[0]
    rope(q, **options)[0].backward(tensor(g, "float64"))
    assert_close(q.grad, rotation.backward(g))
    assert options["cos"].grad is None
    assert options["sin"].grad is None


def test_ids_changed_before_backward_are_an_error(rng, leaf):
    ids = tensor(np.arange(5), "int64")
    out = rope(leaf(draw(rng)[0]), position_ids=ids)[0]
    ids._bump_inplace_version()
    with pytest.raises(RuntimeError, match="inplace"):
        out.backward(tensor(draw(rng)[0], "float64"))


def test_a_retained_graph_runs_again(rng, leaf):
    rotation, options = arbitrary_rotation(rng)
    inputs = [leaf(x) for x in draw(rng)]
    outputs = rope(*inputs, **options)
    for i, g in enumerate(draw(rng)):
        incoming = tensor(g, "float64")
        (gradient,) = paddle.grad([outputs[i]], [inputs[i]], [incoming], retain_graph=True)
        assert_close(gradient, rotation.backward(g))


def test_a_hook_sees_the_gradient_and_may_replace_it(rng, leaf):
    rotation, options = arbitrary_rotation(rng)
    x, g, replacement = (draw(rng)[0] for _ in range(3))
    q, seen = leaf(x), []
    out = rope(q, **options)[0]
    out.register_hook(lambda gradient: seen.append(gradient) or leaf(replacement).detach())
    (gradient,) = gradients_of([out], [q], [leaf(g).detach()])
    assert_close(seen[0], g)
    assert_close(gradient, rotation.backward(replacement))


@pytest.mark.parametrize("op", ["rotation", "in place", "split_qkv", "softmax"])
def test_absent_inputs_under_hooks_on_saved_tensors(rng, op):
    layer = RotaryEmbedding(12)
    call = {
        "rotation": lambda x: layer(x)[0],
        "in place": lambda x: layer.rotate_(layer(x)[0])[0],
        "split_qkv": lambda x: layer.split_qkv(x.reshape([2, 5, 48]), 2, 1)[0],
        "softmax": masked_softmax_dropout,
    }[op]
    x, gradients = tensor(draw(rng)[0], grad=True), []
    hooks = paddle.autograd.saved_tensors_hooks(lambda x: [x], lambda packed: packed[0])
    for context in (contextlib.nullcontext(), hooks):  # Paddle 2.6 empties what it unpacks.
        with context:
            out = call(x)
        gradients += gradients_of([out], [x], [out.detach()])
    np.testing.assert_array_equal(*gradients)
