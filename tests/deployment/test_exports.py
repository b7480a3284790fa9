"""jit.load, the predictor and onnxruntime run what unfused() saves, without the package."""

import numpy as np
import paddle
import pytest

from examples.llama import Config, Llama, fused_split
from fused_rope_paddle import (
    RotaryEmbedding,
    SelfMultiheadAttention,
    grid_positions,
    packed_positions,
    zigzag_positions,
)
from tests.deployment.exports import Exports, needs_onnx, specs_for
from tests.modes.test_inference import SCALINGS
from tests.peers.patched import with_random_weights
from tests.saved.add import Model
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS
from tests.support.helpers import needs_paddle_3, sample, values
from tests.support.oracle import Rotation, frequencies

pytestmark = [needs_paddle_3, needs_onnx, pytest.mark.slow]


class VisionTransformer(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        rope = RotaryEmbedding.axial([8, 8], base=100.0, pairing="adjacent")
        self.patches = paddle.nn.Conv2D(3, 32, 2, stride=2)
        self.norms = paddle.nn.LayerList(paddle.nn.LayerNorm(32) for _ in range(2))
        self.blocks = paddle.nn.LayerList(SelfMultiheadAttention(32, 2, rope=rope) for _ in "ab")

    def forward(self, image):
        x = self.patches(image)
        positions = grid_positions(x.shape[2], x.shape[3])
        x = x.flatten(2).transpose([0, 2, 1])
        for i in range(2):
            x = x + self.blocks[i](self.norms[i](x), positions=positions)
        return x


class Rotations(paddle.nn.Layer):
    """By each source of positions."""

    def __init__(self, scheme):
        super().__init__()
        self.rope = RotaryEmbedding(8, scaling={"rope_type": scheme} | SCALINGS[scheme])

    def forward(self, x, start, bounds):
        seq = x.shape[1]
        return (
            self.rope(x)[0],
            self.rope(x, positions=start)[0],
            self.rope(x, positions=packed_positions(bounds, seq))[0],
            self.rope(x, positions=zigzag_positions(seq, 2))[0],
        )


def test_whole_models_at_two_lengths(rng, tmp_path):
    tokens = [[rng.integers(0, 256, shape)] for shape in ((2, 7), (3, 33))]
    images = [[sample(rng, x).astype("float32")] for x in ((2, 3, 6, 8), (1, 3, 14, 10))]
    exports = Exports(tmp_path)
    for model, calls in (
        (Llama(Config(), fused_split(Config())), tokens),
        (VisionTransformer(), images),
    ):
        with_random_weights(model, rng).eval()
        fused = [values(model(paddle.to_tensor(*call))) for call in calls]
        exports.add(type(model).__name__, model, calls, fused)
    exports.check()


def test_every_op(rng, tmp_path):
    exports = Exports(tmp_path)
    for name in IN_PROGRAMS:
        entry = CATALOGUE[name]
        arrays = entry.draw(rng)
        calls = [[x.astype("float32") for x in arrays]]
        exports.add(name, Model(entry), calls, entry.formula(*arrays), [specs_for(calls)])
    exports.check()


def frequencies_at(rope, scheme, length):
    if length > 4096 and scheme == "dynamic":
        return frequencies(1e4 * (2 * length / 4096 - 1) ** (8 / 6), 8)
    is_long = length > 4096 and scheme == "longrope"
    return frequencies(1e4, 8) / [5, 6, 7, 8] if is_long else rope.frequencies


def test_every_scaling_and_source_of_positions_up_to_a_billion(rng, tmp_path):
    exports = Exports(tmp_path)
    for scheme in SCALINGS:
        model, calls, expected = Rotations(scheme), [], []
        for seq, start in (8, 3), (5000, 10**7), (12, 10**9):
            x, tokens = sample(rng, (1, seq, 2, 8)), np.arange(seq)
            calls.append([x.astype("float32"), np.array(start), np.array([0, 3, 3, seq - 1])])
            packed, zigzag = np.r_[0:3, 0 : seq - 4, 0], tokens.reshape(4, -1)[[0, 3, 1, 2]]
            for ids in (tokens, start + tokens, packed, zigzag.flatten()):
                angles = np.outer(ids, frequencies_at(model.rope, scheme, ids.max() + 1))
                rotation = Rotation.by_angles(angles, "half", amplitude=model.rope.amplitude)
                expected.append(rotation.forward(x))
        exports.add(scheme, model, calls, expected)
    exports.check()
