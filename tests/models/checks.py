"""Checks a layer from a config against the formula."""

import numpy as np

from fused_rope_paddle import RotaryEmbedding
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import Rotation

FULL, SLIDING = "full_attention", "sliding_attention"


def assert_rotates(rng, rope, per_pair, pairing="half", *, head_dim=None, start=0, **more):
    """`more` may hold each pair's `axes`, and the `amplitude`."""
    axes = more.pop("axes", [0] * len(per_pair))
    positions = rng.integers(0, 5000, (max(axes) + 1, 1, 5))
    angles = positions[axes, 0].T * per_pair
    x = sample(rng, (1, 5, 2, head_dim or start + 2 * len(per_pair)), "float64")
    ids = tensor(positions if max(axes) else positions[0], "int64")
    expected = Rotation.by_angles(angles, pairing, start, **more).forward(x)
    assert_close(rope(tensor(x, "float64"), positions=ids)[0], expected, noise=1e5)


def yarn(base, width, factor, original):
    """The frequencies, and the amplitude."""
    fast, slow = (width * np.log(original / (2 * np.pi * n)) / (2 * np.log(base)) for n in (32, 1))
    ramp = np.interp(np.arange(width // 2), [np.floor(fast), np.ceil(slow)], [0, 1])
    plain = base ** (-np.arange(0, width, 2) / width)
    return plain * (1 - ramp + ramp / factor), 1 + 0.1 * np.log(factor)


from_config = RotaryEmbedding.from_config
