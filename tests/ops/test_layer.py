"""RotaryEmbedding: layouts, views, positions, windows and modes."""

import itertools

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding
from tests.support.helpers import (
    DTYPES,
    PAIRINGS,
    assert_close,
    gradients_of,
    in_layout,
    needs_paddle_3,
    sample,
    tensor,
    transposed_view,
)
from tests.support.oracle import Rotation, frequencies

LAYOUTS = ["bshd", "sbhd", "bhsd", "thd"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.1, "max_position_embeddings": 6}


def check(rng, rope, rotation, shape, positions=None, dtype="float32", make=tensor):
    data, incoming = ([sample(rng, (*shape[:2], h, shape[2]), dtype) for h in (5, 2)] for _ in "xg")
    inputs = [make(in_layout(x, rope.layout), dtype=dtype, grad=True) for x in data]
    outputs = rope(*inputs, positions)
    arriving = [make(in_layout(g, rope.layout), dtype=dtype) for g in incoming]
    gradients = gradients_of(outputs, inputs, arriving)
    for out, x, gradient, g in zip(outputs, data, gradients, incoming, strict=True):
        assert out.is_contiguous()
        assert_close(out, in_layout(rotation.forward(x), rope.layout), noise=256)
        assert_close(gradient, in_layout(rotation.backward(g), rope.layout), noise=256)


@pytest.mark.parametrize("kind", ["none", "offset", "negative offset", "[s]", "[b, s]"])
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_positions(device, rng, layout, pairing, kind):
    batch = 1 if layout == "thd" else 3
    positions = {"none": None, "offset": 123_456, "negative offset": -3}.get(kind)
    ids = np.arange(7) + (positions or 0)
    if "[" in kind:
        ids = rng.integers(0, 5000, (batch, 7) if "b" in kind else 7)
        positions = tensor(ids, "int32")
    rope = RotaryEmbedding(64, base=5e5, pairing=pairing, layout=layout)
    rotation = Rotation.by_base(ids, 64, pairing, 5e5)
    check(rng, rope, rotation, (batch, 7, 64), positions, "bfloat16")


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("head_dim", "start", "width"),
    [(128, 0, 64), (192, 128, 64), (96, 24, 32), (80, 8, 48), (24, 4, 8), (11, 3, 6)],
)
def test_a_window_anywhere_in_the_head(device, rng, head_dim, start, width, dtype, pairing):
    rope = RotaryEmbedding(head_dim, rotary_start=start, rotary_dim=width, pairing=pairing)
    rotation = Rotation.by_base(np.arange(5), width, pairing, start=start)
    check(rng, rope, rotation, (2, 5, head_dim), dtype=dtype)


@pytest.mark.parametrize("heads", [17, 64, 65])
def test_many_heads_that_lie_outermost(device, rng, heads):
    x = sample(rng, (2, 5, heads, 32))
    outputs = RotaryEmbedding(32, layout="bhsd")(*[tensor(in_layout(x, "bhsd"))] * 2)
    for out in outputs:
        assert_close(out, in_layout(Rotation.by_base(np.arange(5), 32, "half").forward(x), "bhsd"))


def test_latent_attentions_k_is_the_window_alone(device, rng):
    k = sample(rng, (2, 5, 1, 64))
    out, absent = RotaryEmbedding(192, rotary_start=128)(tensor(k))
    assert absent is None
    assert_close(out, Rotation.by_base(np.arange(5), 64, "half").forward(k))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_transposed_inputs_and_gradients(device, rng, order):
    def make(x, **options):
        return transposed_view(x, list(order), **options)

    rotation = Rotation.by_base(np.arange(6), 32, "half")
    check(rng, RotaryEmbedding(32), rotation, (3, 6, 32), dtype="float16", make=make)


@pytest.mark.parametrize(
    "where",
    [np.s_[:, :, 1:4, :32], np.s_[..., 8:40], np.s_[..., 4:36], np.s_[..., 1:33], np.s_[..., ::2]],
    ids=["heads", "16-byte offset", "8-byte offset", "unaligned", "every other"],
)
def test_slices_are_read_where_they_lie(device, rng, where):
    packed = sample(rng, (2, 5, 6, 64), "bfloat16")
    out, _ = RotaryEmbedding(32)(tensor(packed, "bfloat16")[where])
    assert_close(out, Rotation.by_base(np.arange(5), 32, "half").forward(packed[where]))


def test_reversed_and_broadcast_views(device, rng):
    x, rotation = sample(rng, (2, 5, 3, 8)), Rotation.by_base(np.arange(5), 8, "half")
    rope = RotaryEmbedding(8)
    assert_close(rope(tensor(x)[:, ::-1])[0], rotation.forward(x[:, ::-1]))
    broadcast = paddle.as_strided(tensor(x), [2, 5, 3, 8], [0, 0, 0, 1])
    assert_close(rope(broadcast)[0], rotation.forward(np.broadcast_to(x[0, 0, 0], x.shape)))


def test_gradients_reach_a_packed_projection(rng):
    packed, g = sample(rng, (2, 2, 5, 6, 8))
    leaf = tensor(packed, grad=True)
    q, k = RotaryEmbedding(8)(leaf[:, :, :3], leaf[:, :, 3:5])
    paddle.concat([q, k, leaf[:, :, 5:]], axis=2).backward(tensor(g))
    rotated = Rotation.by_base(np.arange(5), 8, "half").backward(g[:, :, :5])
    assert_close(leaf.grad, np.concatenate([rotated, g[:, :, 5:]], axis=2))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("count", "pairing"), [(2, "half"), (3, "adjacent"), (5, "half")])
def test_several_axes(device, rng, count, pairing, layout):
    batch, axes = 1 if layout == "thd" else 2, rng.permutation(32) % count
    ids = rng.integers(0, 1000, (count, batch, 5))
    rope = RotaryEmbedding(64, axes=axes, pairing=pairing, layout=layout)
    rotation = Rotation.by_angles(np.moveaxis(ids[axes], 0, -1) * frequencies(1e4, 64), pairing)
    check(rng, rope, rotation, (batch, 5, 64), tensor(ids[:, 0] if batch == 1 else ids, "int64"))
    # Text has the same position on every axis.
    check(rng, rope, Rotation.by_base(np.arange(9, 14), 64, pairing), (batch, 5, 64), 9)
    check(rng, rope, Rotation.by_base(ids[0], 64, pairing), (batch, 5, 64), tensor(ids[0], "int64"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_amplitude_scales_the_window_only(device, rng, dtype):
    rope = RotaryEmbedding(48, rotary_dim=32, scaling=YARN)
    angles = np.arange(5)[:, None] * rope.frequencies
    rotation = Rotation.by_angles(angles, "half", amplitude=0.1 * np.log(4) + 1)
    check(rng, rope, rotation, (2, 5, 48), dtype=dtype)


def test_an_offset_may_be_a_tensor(rng):
    rotation = Rotation.by_base(np.arange(40, 45), 8, "half")
    check(rng, RotaryEmbedding(8), rotation, (2, 5, 8), tensor(40, "int64"))


class Decoder(paddle.nn.Layer):
    def __init__(self, scaling):
        super().__init__()
        self.rope = RotaryEmbedding(16, scaling=scaling, layout="bhsd")

    def forward(self, q, positions=None):
        return self.rope(q.transpose([0, 2, 1, 3]), positions=positions)[0]


@pytest.mark.parametrize("scaling", [None, YARN, DYNAMIC], ids=["plain", "yarn", "dynamic"])
@pytest.mark.parametrize("mode", ["saved", "ids", pytest.param("bytecode", marks=needs_paddle_3)])
def test_static_modes_match_eager(rng, tmp_path, scaling, mode):
    eager, specs = Decoder(scaling), [InputSpec([None, None, 2, 16], "float64")]
    if mode == "bytecode":
        static = paddle.jit.to_static(Decoder(scaling), full_graph=False)
    else:
        specs += [InputSpec([None], "int64")] * (mode == "ids")
        static = paddle.jit.to_static(Decoder(scaling), specs, full_graph=True)
    if mode == "saved":
        paddle.jit.save(static, f"{tmp_path}/model")
        static = paddle.jit.load(f"{tmp_path}/model")
    for step, seq in enumerate([3, 9, 5, 12, 12, 12]):
        arguments = [tensor(sample(rng, (2, seq, 2, 16)), "float64")]
        if mode != "saved":
            arguments.append(step if mode == "bytecode" else tensor(np.arange(seq)[::-1], "int64"))
        np.testing.assert_allclose(
            static(*arguments).numpy(), eager(*arguments).numpy(), atol=1e-12
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"head_dim": 7}, ValueError, "rotary_dim must be even.*got 7"),
        ({"head_dim": 8.0}, TypeError, "head_dim must be an integer, got float"),
        ({"base": 0}, ValueError, "base must be positive"),
        ({"pairing": "neox"}, ValueError, "pairing must be one of half, adjacent, got 'neox'"),
        ({"layout": "hbsd"}, ValueError, "layout must be one of"),
        ({"rotary_dim": 6, "rotary_start": 4}, ValueError, "rotary_dim must be.*is 4, got 6"),
        ({"rotary_start": -2}, ValueError, "rotary_start must be at least 0"),
        ({"axes": [0, 1]}, ValueError, "axes must list an axis for each of the 4 pairs"),
        ({"axes": [0, 1, -1, 0]}, ValueError, "each of axes must be at least 0"),
        ({"scaling": {"type": "default", "partial_rotary_factor": 0.5}}, ValueError, "must agree"),
        ({"scaling": "yarn"}, TypeError, "scaling must be a dict"),
        ({"scaling": YARN | {"rope_theta": 1e6}}, ValueError, "base must equal"),
        ({"scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, ValueError, "axes must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        RotaryEmbedding(**{"head_dim": 8} | options)


def test_bad_calls_name_the_layers_arguments(device):
    rope, q = RotaryEmbedding(8, axes=[0, 1, 2, 0]), tensor(np.ones((2, 5, 3, 8)))
    with pytest.raises(ValueError, match=r"q must be laid out as bshd with a fixed head_dim of 8"):
        rope(tensor(np.ones((2, 5, 3, 16))))
    with pytest.raises(ValueError, match=r"^positions must have shape.*3 axes, got \[2, 2, 5\]"):
        rope(q, positions=tensor(np.ones((2, 2, 5)), "int64"))
    with pytest.raises(TypeError, match=r"^positions must be int32 or int64"):
        rope(q, positions=tensor(np.ones(5), "float16"))
    for positions in (1.5, True, [0, 1, 2, 3, 4]):
        with pytest.raises(TypeError, match="positions must be None, an int or"):
            rope(q, positions=positions)
    with pytest.raises(ValueError, match="positions must be within"):
        rope(q, positions=2**70)
