"""A call of split_qkv and what must come of it, for plain and for sharded tests."""

import numpy as np

from tests.support.helpers import in_layout, sample
from tests.support.oracle import RmsNorm, pack


class Split:
    """`rotation` is the oracle's for `rope`, and `normalised` names the parts that have weights."""

    def __init__(
        self,
        rng,
        rope,
        rotation,
        shape,
        dtype="float32",
        normalised="qk",
        packing="concat",
        scale=1.0,
    ):
        batch, seq, heads, kv_heads = shape
        self.options = {"num_heads": heads, "num_kv_heads": kv_heads, "packing": packing}
        self.options |= {"scale": scale, "eps": 0.01}
        self.weights = {f"{x}_weight": sample(rng, rope.head_dim, dtype) for x in normalised}
        self._norms = [RmsNorm(self.weights.get(f"{x}_weight"), 0.01) for x in "qk"]
        self._layout, self._rotation = rope.layout, rotation
        self._parts, self._incoming = (
            [
                sample(rng, (batch, seq, n, rope.head_dim), dtype)
                for n in (heads, kv_heads, kv_heads)
            ]
            for _ in range(2)
        )
        self.qkv = self._packed(self._parts)
        self.incoming = [in_layout(g, rope.layout) for g in self._incoming]
        rotated = [
            rotation.forward(norm.forward(x))
            for norm, x in zip(self._norms, self._parts, strict=False)
        ]
        self.outputs = [in_layout(scale * x, rope.layout) for x in (*rotated, self._parts[2])]

    def gradients(self, used=(0, 1, 2)):
        """Of qkv and of the weights."""
        scaled = [self.options["scale"] * g * (i in used) for i, g in enumerate(self._incoming)]
        (q, q_weight), (k, k_weight) = (
            norm.backward(x, self._rotation.backward(g))
            for norm, x, g in zip(self._norms, self._parts, scaled, strict=False)
        )
        return [
            self._packed([q, k, scaled[2]]),
            *(w for w in (q_weight, k_weight) if w is not None),
        ]

    def _packed(self, parts):
        packed = pack(*parts, self.options["packing"])
        return {"sbhd": np.swapaxes(packed, 0, 1), "thd": packed[0]}.get(self._layout, packed)
