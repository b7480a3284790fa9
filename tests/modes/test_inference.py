"""paddle.inference's default predictor, which runs what it can through oneDNN."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding, packed_positions
from tests.saved.add import Model, save
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS
from tests.support.helpers import assert_close, needs_paddle_3, predictor_of, sample, tensor, values
from tests.support.oracle import Rotation, frequencies

pytestmark = [needs_paddle_3, pytest.mark.filterwarnings("error:.*will get no gradient")]


def convolution(shape, channels_last):
    if len(shape) not in (3, 4):
        return paddle.nn.Identity()
    channels, rank = shape[-1 if channels_last else 1], len(shape) - 3
    layout = [["NCL", "NLC"], ["NCHW", "NHWC"]][rank][channels_last]
    return [paddle.nn.Conv1D, paddle.nn.Conv2D][rank](channels, channels, 1, data_format=layout)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_every_op_after_a_convolution(rng, tmp_path, name, channels_last):
    entry = CATALOGUE[name]
    shapes, inputs = entry.variables + entry.tables, entry.tensors(entry.draw(rng))
    before = [convolution(shape, channels_last) for shape in shapes]
    arrays = [values(layer(x)) for layer, x in zip(before, inputs, strict=True)]
    save(Model(entry, before), shapes, tmp_path / "model")
    entry.check(predictor_of(tmp_path / "model")(*inputs), arrays)


LIMIT = {"original_max_position_embeddings": 4096}
SCALINGS = {
    "default": {},
    "linear": {"factor": 2},
    "dynamic": {"factor": 2, "max_position_embeddings": 4096},
    "yarn": {"factor": 4} | LIMIT,
    "longrope": {"factor": 4, "short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]} | LIMIT,
    "llama3": {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4} | LIMIT,
    "proportional": {"partial_rotary_factor": 0.5},
}


class Scaled(paddle.nn.Layer):
    def __init__(self, scheme):
        super().__init__()
        self.rope = RotaryEmbedding(8, scaling={"rope_type": scheme} | SCALINGS[scheme])
        # Paddle 3.0's predictor needs a weight.
        self.one = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))

    def forward(self, x, bounds, start):
        x, ids = x * self.one, packed_positions(bounds, x.shape[1])
        return (
            self.rope(x)[0],
            self.rope(x, positions=ids)[0],
            self.rope(x, positions=start)[0],
            self.rope.split_qkv(x.reshape([0, 0, 24]), 1, 1)[0],
        )


@pytest.mark.parametrize("scheme", SCALINGS)
def test_every_scaling(rng, tmp_path, scheme):
    model = Scaled(scheme)
    specs = [InputSpec([1, None, 3, 8]), InputSpec([2], "int32"), InputSpec([], "int32")]
    paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), f"{tmp_path}/model")
    predict = predictor_of(tmp_path / "model")
    for seq in (16, 3000, 5000):
        per_pair = model.rope.frequencies
        if seq > 4096 and scheme == "dynamic":
            per_pair = frequencies(1e4 * (2 * seq / 4096 - 1) ** (8 / 6), 8)
        if seq > 4096 and scheme == "longrope":
            per_pair = frequencies(1e4, 8) / [5, 6, 7, 8]
        angles, x = np.outer(np.arange(seq), per_pair), sample(rng, (1, seq, 3, 8))
        expected = Rotation.by_angles(angles, "half", amplitude=model.rope.amplitude).forward(x)
        for out in predict(tensor(x), tensor([0, seq], "int32"), tensor(0, "int32")):
            assert_close(out, expected[:, :, : out.shape[2]], noise=64)
