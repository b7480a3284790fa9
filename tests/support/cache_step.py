"""One call of append_kv, and what it must leave in the caches."""

import numpy as np

from tests.support.helpers import assert_close, sample, tensor, values
from tests.support.oracle import HeadNorm, Rotation

BLOCKS, PAGE = 5, 4


class Step:
    """q, k and v as views of one projection, and caches that lie in memory in `order`."""

    def __init__(
        self, rng, heads=(4, 2), dim=32, dtype="float32", tokens=(2, 3), order=(0, 1, 2, 3)
    ):
        self.dtype, self.order, self.heads = dtype, order, heads
        self.qkv = sample(rng, (*tokens, heads[0] + 2 * heads[1], dim), dtype)
        self.before = sample(rng, (2, BLOCKS, PAGE, heads[1], dim), dtype)
        self.memory = [tensor(x.transpose(order), dtype) for x in self.before]
        self.caches = [x.transpose(np.argsort(order).tolist()) for x in self.memory]
        self.slots = rng.permutation(BLOCKS * PAGE)[: np.prod(tokens)].reshape(tokens)
        self.ids = rng.integers(0, 100_000, tokens)

    def split(self, qkv):
        q, kv = self.heads
        return qkv[:, :, :q], qkv[:, :, q : q + kv], qkv[:, :, q + kv :]

    def inputs(self, index="int64"):
        operands = self.split(tensor(self.qkv, self.dtype))
        return [*operands, *self.caches, tensor(self.slots, index), tensor(self.ids, index)]

    def stored(self, before, x):
        after, held = before.copy(), (self.slots >= 0) & (self.slots < BLOCKS * PAGE)
        after[np.divmod(self.slots[held], PAGE)] = x[held]
        return after

    def check_caches(self, k, v):
        for memory, before, x in zip(self.memory, self.before, (k, v), strict=True):
            after = self.stored(before, x).transpose(self.order)
            assert_close(memory, after, noise=64)
            untouched = after == before.transpose(self.order)
            np.testing.assert_array_equal(values(memory)[untouched], after[untouched])

    def check(self, q_out, rotation=None, weights=(None, None), offset=0.0, scales=(1, 1)):
        rotation = rotation or Rotation.by_base(self.ids, self.qkv.shape[-1], "half")
        *qk, v = self.split(self.qkv)
        q, k = (
            rotation.forward(HeadNorm(w, offset=offset).forward(x))
            for w, x in zip(weights, qk, strict=True)
        )
        assert_close(q_out, q, noise=64)
        self.check_caches(k * scales[0], v * scales[1])
