"""RotaryEmbedding.rotate_."""

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.support.helpers import (
    DTYPES,
    PAIRINGS,
    assert_close,
    gradients_of,
    sample,
    tensor,
    values,
)
from tests.support.oracle import Rotation

ROTATION = Rotation.by_base(np.arange(5), 16, "half")


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_slices_of_a_packed_projection(device, rng, dtype, pairing):
    packed = sample(rng, (2, 5, 7, 48), dtype)
    whole = tensor(packed, dtype)
    q, k = whole[:, :, :3], whole[:, :, 3:5]
    rope = RotaryEmbedding(48, rotary_start=8, rotary_dim=32, pairing=pairing)
    returned = rope.rotate_(q, k, 11)
    assert returned[0] is q
    assert returned[1] is k
    rotation = Rotation.by_base(np.arange(11, 16), 32, pairing, start=8)
    packed[:, :, :5] = rotation.forward(packed[:, :, :5])
    assert_close(whole, packed, noise=64)


def test_views_that_interleave_within_each_head(device, rng):
    packed = sample(rng, (2, 5, 3, 48))
    whole = tensor(packed)
    RotaryEmbedding(16).rotate_(whole[..., 17:33], whole[..., :16])
    for part in (np.s_[..., 17:33], np.s_[..., :16]):
        packed[part] = ROTATION.forward(packed[part])
    assert_close(whole, packed)


def test_the_overwritten_tensors_carry_the_gradient(device, rng):
    data, incoming = sample(rng, (2, 2, 2, 5, 3, 16))
    leaves, rope = [tensor(x, grad=True) for x in data], RotaryEmbedding(16)
    q, k = rope(*leaves)
    rope.rotate_(q, k)
    gradients = gradients_of([q, k], leaves, [tensor(g) for g in incoming])
    for gradient, g in zip(gradients, incoming, strict=True):
        assert_close(gradient, ROTATION.backward(ROTATION.backward(g)))


def test_the_gradient_of_a_view_reaches_its_source(rng):
    packed, g = sample(rng, (2, 2, 5, 4, 16))
    leaf = tensor(packed, grad=True)
    projected = leaf * 2
    q, k = RotaryEmbedding(16).rotate_(projected[:, :, :3], projected[:, :, 3:])
    paddle.concat([q, k], axis=2).backward(tensor(g))
    assert_close(leaf.grad, 2 * ROTATION.backward(g))


@pytest.mark.parametrize("recording", [True, False])
def test_an_op_that_saved_the_old_values_notices(rng, recording):
    saved = paddle.tanh(tensor(sample(rng, (2, 5, 3, 16)), grad=True))
    with paddle.set_grad_enabled(recording):
        RotaryEmbedding(16).rotate_(saved[:, :, :2])
    with pytest.raises(RuntimeError, match="inplace"):
        saved.backward()


def leaf(x):
    other = x[:, :, 2:].detach()
    other.stop_gradient = False
    return x[:, :, :2], other


REFUSED = {
    "a leaf": (leaf, "k must not be a leaf"),
    "the same tensor": (lambda x: (x, x), "k must not overlap q"),
    "shared heads": (lambda x: (x[:, :, :3], x[:, :, 2:]), "k must not overlap q"),
    "a reversed twin": (lambda x: (x, x[:, ::-1]), "k must not overlap q"),
    "a broadcast": (
        lambda x: (paddle.as_strided(x, [2, 5, 4, 16], [320, 64, 0, 1]), None),
        "q must not overlap itself",
    ),
    "a wrong k": (lambda x: (x[:1], x[1:, :4]), "k must have q's shape"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_write_nothing(device, rng, case):
    data, (split, message) = sample(rng, (2, 5, 4, 16)), REFUSED[case]
    whole = tensor(data)
    with pytest.raises(ValueError, match=message):
        RotaryEmbedding(16).rotate_(*split(whole))
    np.testing.assert_array_equal(values(whole), data)


def test_a_static_program_is_refused(rng):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.rope = RotaryEmbedding(16)

        def forward(self, q):
            return self.rope.rotate_(q)[0]

    with pytest.raises(NotImplementedError, match="rotate_ needs eager mode"):
        paddle.jit.to_static(Model(), full_graph=True)(tensor(sample(rng, (2, 5, 3, 16))))


def test_hooks_and_a_retained_graph(rng):
    x, g = sample(rng, (2, 2, 5, 4, 16))
    source = tensor(x, grad=True)
    q = source.clone()[:, :, 1:]
    RotaryEmbedding(16).rotate_(q)
    q.register_hook(lambda gradient: 3 * gradient)
    for _ in range(2):
        q.backward(tensor(g[:, :, 1:]), retain_graph=True)
    assert_close(source.grad[:, :, 1:], 6 * ROTATION.backward(g[:, :, 1:]))
