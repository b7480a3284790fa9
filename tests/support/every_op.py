"""One call of each kernel with its gradient, for tests that run them all in some setting."""

import numpy as np

from fused_rope_paddle import RotaryEmbedding, masked_softmax_dropout, rms_norm_rope
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import RmsNorm, Rotation, Softmax

WIDTH = 64
LAYER = RotaryEmbedding(WIDTH, scaling={"rope_type": "linear", "factor": 2})
OPS = ["drop-in", "layer", "rms_norm_rope", "split_qkv", "softmax"]


class Case:
    """x is [2, seq, 4, WIDTH]. `call` takes it and a vector of WIDTH, which some ops ignore."""

    def __init__(self, rng, op, seq, dtype="float32"):
        self.op, self.dtype = op, dtype
        self.x, self.g = sample(rng, (2, 2, seq, 4, WIDTH), dtype)
        self.vector, self._tables = sample(rng, WIDTH), sample(rng, (2, seq, WIDTH))
        self.uses_vector = op not in ("drop-in", "layer")

    def inputs(self):
        return [tensor(self.x, self.dtype, grad=True), tensor(self.vector, grad=True)]

    def call(self, x, vector):
        if self.op == "layer":
            return LAYER(x)[0]
        if self.op == "softmax":
            return masked_softmax_dropout(x, vector.reshape([1, WIDTH]))
        if self.op == "split_qkv":
            return LAYER.split_qkv(x.reshape([2, -1, 4 * WIDTH]), 2, 1, q_weight=vector)[0]
        if self.op == "drop-in":
            return rope(x, None, None, *map(tensor, self._tables[::-1]), None, False)[0]
        cos, sin = (tensor(table[:, None]) for table in self._tables)
        return rms_norm_rope(x, cos, sin, vector, pairing="half")

    def run(self, inputs=None):
        """The output and the gradient of x."""
        inputs = inputs or self.inputs()
        out = self.call(*inputs)
        out.backward(
            tensor(self.g[:, :, : out.shape[2]], self.dtype)
        )  # paddle.grad is not thread-safe.
        return out, inputs[0].grad

    def expected(self):
        x, g = self.x, self.g
        if self.op == "softmax":
            softmax = Softmax(x, self.vector[None])
            return softmax.forward(), softmax.backward(g)[0]
        rotation = Rotation(*self._tables, "half")
        if self.op in ("layer", "split_qkv"):
            rotation = Rotation.by_base(np.arange(x.shape[1]) / 2, WIDTH, "half")
        norm, heads = RmsNorm(self.vector if self.uses_vector else None, 1e-6), 4
        if self.op == "split_qkv":  # Only q is used.
            heads, g = 2, g * (np.arange(4) < 2)[:, None]
        out = rotation.forward(norm.forward(x))
        return out[:, :, :heads], norm.backward(x, rotation.backward(g))[0]

    def check(self, results):
        for result, value in zip(results, self.expected(), strict=True):
            assert_close(result, value, noise=64)
