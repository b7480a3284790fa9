"""The oracle against facts that do not go through its formulas."""

import numpy as np
import pytest

from tests.helpers import PAIRINGS
from tests.oracle import RmsNorm, Rotation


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
