"""The oracle against facts that do not go through its formulas."""

import numpy as np
import pytest

from tests.support.helpers import PAIRINGS
from tests.support.oracle import RmsNorm, Rotation, Softmax, philox


@pytest.mark.parametrize(
    ("pairing", "real", "imaginary"),
    [("half", np.s_[..., :4], np.s_[..., 4:]), ("adjacent", np.s_[..., ::2], np.s_[..., 1::2])],
)
def test_forward_is_a_complex_product(rng, pairing, real, imaginary):
    x = rng.standard_normal((2, 5, 3, 8))
    out = Rotation.by_base(np.arange(5), 8, pairing).forward(x)
    turns = np.exp(1j * np.outer(np.arange(5), [1, 0.1, 0.01, 0.001]))[:, None]
    np.testing.assert_allclose(
        out[real] + 1j * out[imaginary], (x[real] + 1j * x[imaginary]) * turns
    )


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_backward_is_the_adjoint_for_arbitrary_tables(rng, pairing):
    x, g = rng.standard_normal((2, 2, 5, 3, 12))
    rotation = Rotation(*rng.standard_normal((2, 5, 8)), pairing, start=2)
    assert np.vdot(rotation.forward(x), g) == pytest.approx(np.vdot(x, rotation.backward(g)))


def test_the_norms_backward_matches_finite_differences(rng):
    (x, g, dx), (weight, dw) = rng.standard_normal((3, 4, 6)), rng.standard_normal((2, 6))

    def loss(step):
        return np.vdot(RmsNorm(weight + step * dw, 0.1).forward(x + step * dx), g)

    of_x, of_weight = RmsNorm(weight, 0.1).backward(x, g)
    slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
    assert slope == pytest.approx(np.vdot(of_x, dx) + np.vdot(of_weight, dw))


def test_the_softmaxs_backward_matches_finite_differences(rng):
    (x, g, dx, dropout), (mask, dm) = rng.standard_normal((4, 2, 3, 4, 6)), rng.random((2, 2, 6))

    def loss(step):
        return np.vdot(Softmax(x + step * dx, mask + step * dm, 0.5, True, dropout).forward(), g)

    of_x, of_mask = Softmax(x, mask, 0.5, True, dropout).backward(g)
    slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
    assert slope == pytest.approx(np.vdot(of_x, dx) + np.vdot(of_mask, dm))


@pytest.mark.parametrize(
    ("counter_and_key", "expected"),
    [
        ("00000000 " * 6, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter_and_key, expected):
    words = [int(word, 16) for word in counter_and_key.split()]
    assert [f"{word:08x}" for word in philox(words[:4], words[4:])] == expected.split()
