"""The layer's own frequencies, axes with ladders of their own, real positions and `seq_len`."""

import pickle

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding, grid_positions, zigzag_positions
from tests.support.helpers import (
    PAIRINGS,
    assert_close,
    gradients_of,
    needs_paddle_3,
    sample,
    tensor,
)
from tests.support.oracle import Rotation, frequencies

DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [3] * 4, "factor": 1}
LONGROPE["original_max_position_embeddings"] = 32
AT_64 = {"dynamic": frequencies(1e4 * 3 ** (8 / 6), 8), "longrope": frequencies(1e4, 8) / 3}


def check(rng, rope, angles, positions=None, dtype="float32", **options):
    """The call with its gradient, in place, and split_qkv. `angles` are [batch, seq, pairs]."""
    rotation = Rotation.by_angles(angles, rope.pairing, rope.rotary_start, rope.amplitude)
    x, g = sample(rng, (2, 2, angles.shape[-2], 3, rope.head_dim), dtype)
    leaf, expected = tensor(x, dtype, grad=True), rotation.forward(x)
    out, _ = rope(leaf, None, positions, **options)
    assert_close(out, expected, noise=64)
    assert_close(gradients_of([out], [leaf], [tensor(g, dtype)])[0], rotation.backward(g), noise=64)
    assert_close(rope.rotate_(tensor(x, dtype), None, positions, **options)[0], expected, noise=64)
    if "inverse" not in options:
        q = rope.split_qkv(tensor(x.reshape(2, x.shape[1], -1), dtype), 1, 1, positions, **options)[
            0
        ]
        assert_close(q, expected[:, :, :1], noise=64)


@pytest.mark.parametrize("make", [list, np.array, lambda x: tensor(x, "float64")])
def test_frequencies_of_ones_own(rng, make):
    given = rng.standard_normal(4)
    rope = RotaryEmbedding(12, frequencies=make(given), rotary_start=2)
    assert rope.rotary_dim == 8
    assert "base" not in repr(rope)
    for each in (rope, pickle.loads(pickle.dumps(rope))):
        check(rng, each, np.outer(np.arange(7, 12), given), 7)


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_each_axis_restarts_its_ladder(device, rng, pairing):
    rope = RotaryEmbedding.axial([16, 24, 24], head_dim=72, base=256.0, pairing=pairing)
    angles = [
        np.concatenate(
            [at * frequencies(256.0, n) for at, n in zip(place, (16, 24, 24), strict=True)]
        )
        for place in np.ndindex(2, 3, 4)
    ]
    check(rng, rope, np.array(angles), grid_positions(2, 3, 4), "bfloat16")


def test_a_token_at_position_0_stays_as_it_is(device, rng):
    x, ids = sample(rng, (2, 3, 2, 8)), np.array([[[0, 1, 2]], [[0, 5, 1]]])
    out, _ = RotaryEmbedding.axial([4, 4])(tensor(x), positions=tensor(ids, "float32"))
    np.testing.assert_array_equal(out.numpy()[:, 0], x[:, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axes", [0, 1, 2, 3, 5])
def test_positions_between_the_integers(device, rng, dtype, axes):
    ids = 64 * sample(rng, (max(axes, 1), 2, 5), dtype)
    rope = RotaryEmbedding.axial([16] * axes) if axes else RotaryEmbedding(16)
    angles = np.concatenate([at[..., None] * frequencies(1e4, 16) for at in ids], axis=-1)
    check(rng, rope, angles, tensor(ids if axes > 1 else ids[0], dtype))


def test_so_may_an_offset_be(rng):
    angles = np.outer(2.5 + np.arange(5), frequencies(1e4, 8))
    check(rng, RotaryEmbedding(8), angles, tensor(2.5))


def test_the_inverse_turns_back_and_still_has_the_amplitude(device, rng):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    rope = RotaryEmbedding(16, scaling=scaling)
    assert rope.amplitude > 1.1
    check(rng, rope, -np.outer(np.arange(3, 8), rope.frequencies), 3, inverse=True)


@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
@pytest.mark.parametrize("rank", [0, 1])
def test_seq_len_gives_every_rank_the_same_frequencies(device, rng, scaling, rank):
    rope, per_pair = RotaryEmbedding(8, scaling=scaling), AT_64[scaling["rope_type"]]
    check(rng, rope, np.outer(32 * rank + np.arange(32), per_pair), 32 * rank, seq_len=64)
    ids = zigzag_positions(64, 2, rank)
    check(rng, rope, np.outer(ids.numpy(), per_pair), ids, seq_len=64)


@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
def test_it_may_be_a_tensor(rng, scaling):
    angles = np.outer(np.arange(5), AT_64[scaling["rope_type"]])
    check(rng, RotaryEmbedding(8, scaling=scaling), angles, seq_len=tensor(64, "int32"))


def test_grid_positions(device):
    assert grid_positions(2, 3).tolist() == [[[0, 0, 0, 1, 1, 1]], [[0, 1, 2, 0, 1, 2]]]
    assert grid_positions(2, 3).dtype == paddle.int64
    assert list(grid_positions(4, 0, 2).shape) == [3, 1, 0]


def test_zigzag_positions_of_every_rank(device):
    assert zigzag_positions(12, 3).tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]


@needs_paddle_3
def test_a_program_may_leave_their_extents_open():
    def positions(image):
        return grid_positions(2, *image.shape), zigzag_positions(image.shape[1], 2)

    static = paddle.jit.to_static(positions, [InputSpec([None, None])], full_graph=True)
    for actual, expected in zip(
        static(paddle.ones([3, 8])), positions(np.ones((3, 8))), strict=True
    ):
        assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RotaryEmbedding(8, frequencies=[1.0] * 5), "rotary_dim must be .* is 8, got 10"),
        (lambda: RotaryEmbedding(8, frequencies=[1.0], rotary_dim=4), "frequencies must list"),
        (lambda: RotaryEmbedding(8, frequencies=[[1.0]]), "frequencies must list"),
        (lambda: RotaryEmbedding(8, frequencies=[np.nan]), "each of frequencies must be finite"),
        (lambda: RotaryEmbedding(8, frequencies=[1.0], base=5.0), "base must be left out"),
        (lambda: RotaryEmbedding(8, frequencies=[1.0], scaling=DYNAMIC), "scaling must be None"),
        (
            lambda: RotaryEmbedding(2, frequencies=tensor([1.0], grad=True)),
            "must not want a gradient",
        ),
        (lambda: RotaryEmbedding(10**8), "head_dim must be at most"),
        (lambda: RotaryEmbedding(2, axes=[10**9]), "each of axes must be at most"),
        (lambda: RotaryEmbedding.axial([]), "widths must list"),
        (lambda: RotaryEmbedding.axial([4, 3]), "widths must be even"),
        (lambda: RotaryEmbedding.axial([4, 6], head_dim=8), "head_dim - rotary_start, which is 8"),
        (lambda: grid_positions(), "extents must give"),
        (lambda: grid_positions(2, -1), "each of extents must be at least 0"),
        (lambda: grid_positions(10**5, 10**5), "the product of extents must be at most"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
