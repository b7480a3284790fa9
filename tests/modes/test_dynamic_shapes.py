"""What a program leaves open is checked when it runs."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding
from tests.support.helpers import assert_close, needs_paddle_3, sample, tensor
from tests.support.oracle import Rotation, frequencies

ROPE = RotaryEmbedding(16)


class Model(paddle.nn.Layer):
    def __init__(self, **options):
        super().__init__()
        self.rope = RotaryEmbedding(16, **options)


class Reshaping(Model):
    def forward(self, x):
        return self.rope(x.reshape([x.shape[0], x.shape[1], 4, -1]))[0]


class InPlace(Model):
    def forward(self, x):
        q = (x * 2).reshape([x.shape[0], x.shape[1], 4, -1])
        self.rope.rotate_(q)
        return q / 2


class Splitting(Model):
    def forward(self, qkv):
        return self.rope.split_qkv(qkv, 4, 2, packing="grouped")


class Offset(Model):
    def forward(self, q, start):
        return self.rope(q, positions=start)[0]


class Far(Model):
    def forward(self, q):
        return self.rope(q, positions=2**31 + 1)[0]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", [Reshaping, InPlace])
def test_the_default_to_static_at_changing_lengths(rng, kind, grad):
    model = paddle.jit.to_static(kind(), full_graph=False)
    for seq in (3, 5, 7, 9, 4):
        x, rotation = sample(rng, (2, seq, 4, 16)), Rotation.by_base(np.arange(seq), 16, "half")
        leaf = tensor(x.reshape(2, seq, 64), grad=grad)
        out = model(leaf)
        assert_close(out, rotation.forward(x))
        if grad:
            out.backward(tensor(x))
            assert_close(leaf.grad, rotation.backward(x).reshape(2, seq, 64))


@pytest.mark.parametrize("whole", [RotaryEmbedding(16), lambda q: (print(end=""), ROPE(q))[1]])
def test_the_layer_by_itself_or_after_a_break_in_the_graph(rng, whole):
    static = paddle.jit.to_static(whole, full_graph=False)
    for seq in (3, 5, 7):
        x = sample(rng, (2, seq, 4, 16))
        assert_close(static(tensor(x))[0], Rotation.by_base(np.arange(seq), 16, "half").forward(x))


@needs_paddle_3
def test_the_size_of_a_head_is_checked_when_the_op_runs(rng):
    model = Reshaping(rotary_start=8)
    static = paddle.jit.to_static(model, [InputSpec([None] * 3)], full_graph=True)
    for head_dim in (16, 8):  # The second is the window alone.
        x = sample(rng, (2, 5, 4, head_dim))
        rotation = Rotation.by_base(np.arange(5), 8, "half", start=head_dim - 8)
        assert_close(static(tensor(x.reshape(2, 5, -1))), rotation.forward(x))
    with pytest.raises(ValueError, match=r"head_dim of 16, got shape \[2, 5, 4, 32\]"):
        static(tensor(sample(rng, (2, 5, 128))))


def test_half_of_the_groups_is_not_taken_for_a_shard(rng):
    static = paddle.jit.to_static(Splitting(), [InputSpec([None] * 3)], full_graph=True)
    assert [x.shape[2] for x in static(tensor(sample(rng, (2, 5, 128))))] == [4, 2, 2]
    with pytest.raises(ValueError, match=r"qkv must have .* = 128, got shape \[2, 5, 64\]"):
        static(tensor(sample(rng, (2, 5, 64))))


@pytest.mark.parametrize("static", [False, True])
def test_an_int32_offset_does_not_wrap(rng, static):
    model, x, start = Offset(), sample(rng, (1, 5, 2, 16)), 2**31 - 2
    if static:
        specs = [InputSpec([None, None, 2, 16]), InputSpec([], "int32")]
        model = paddle.jit.to_static(model, specs, full_graph=True)
    expected = Rotation.by_base(start + np.arange(5), 16, "half").forward(x)
    assert_close(model(tensor(x), tensor(start, "int32")), expected, noise=64)


def test_nor_does_the_length_that_an_offset_gives(rng):
    scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 2**31}
    model = paddle.jit.to_static(
        Far(scaling=scaling), [InputSpec([1, None, 2, 16])], full_graph=True
    )
    x, ids = sample(rng, (1, 5, 2, 16)), 2**31 + 1 + np.arange(5)
    per_pair = frequencies(1e4 * (2 * (ids[-1] + 1) / 2**31 - 1) ** (16 / 14), 16)
    assert_close(
        model(tensor(x)), Rotation.by_angles(np.outer(ids, per_pair), "half").forward(x), 64
    )


@needs_paddle_3
@pytest.mark.parametrize("batch", [(), (2,)])
def test_dynamic_ntk_with_ids_that_turn_out_empty(rng, batch):
    scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4}
    layer = RotaryEmbedding(8, scaling=scaling)

    def rotate(q, ids):
        return layer(q, positions=ids)[0]

    specs = [InputSpec([2, None, 3, 8]), InputSpec([*batch, None], "int64")]
    program = paddle.jit.to_static(rotate, specs, full_graph=True)
    for seq in (9, 0):
        x, ids = sample(rng, (2, seq, 3, 8)), np.broadcast_to(np.arange(seq), (*batch, seq))
        expected = Rotation.by_base(ids, 8, "half", 1e4 * (2 * 9 / 4 - 1) ** (8 / 6)).forward(x)
        assert_close(program(tensor(x), tensor(ids, "int64")), expected)
