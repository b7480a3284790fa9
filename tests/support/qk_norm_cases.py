"""Random q, k and norm weights, and the check of a call on them against the oracle."""

import numpy as np

from tests.support.helpers import assert_close, gradients_of, sample, tensor
from tests.support.oracle import HeadNorm


class Problem:
    """`spans` has a letter for q and one for k: "h" for each head, "a" across, "-" for no norm."""

    def __init__(self, rng, tokens, heads, dim, spans, dtype="float32", offset=0.0, wide=True):
        self.dtype, self.weight_dtype = dtype, "float32" if wide else dtype
        self.xs, self.gs = ([sample(rng, (*tokens, h, dim), dtype) for h in heads] for _ in "xg")
        self.weights = [
            None if span == "-" else sample(rng, dim * (h if span == "a" else 1), self.weight_dtype)
            for span, h in zip(spans, heads, strict=True)
        ]
        self.offset = offset

    def check(self, call, rotation, arrange=np.asarray, make=None):
        make = make or (lambda x: tensor(x, self.dtype, grad=True))
        xs = [make(arrange(x)) for x in self.xs]
        weights = [
            None if w is None else tensor(w, self.weight_dtype, grad=True) for w in self.weights
        ]
        outputs = call(
            *xs, q_weight=weights[0], k_weight=weights[1], eps=1e-3, weight_offset=self.offset
        )
        incoming = [tensor(arrange(g), self.dtype) for g in self.gs]
        gradients = gradients_of(outputs, xs + [w for w in weights if w is not None], incoming)
        of_weights = iter(gradients[2:])
        for i, (x, g, weight) in enumerate(zip(self.xs, self.gs, self.weights, strict=True)):
            norm = HeadNorm(weight, 1e-3, self.offset)
            assert_close(outputs[i], arrange(rotation.forward(norm.forward(x))), noise=64)
            of_x, of_weight = norm.backward(x, rotation.backward(g))
            assert_close(gradients[i], arrange(of_x), noise=64)
            if weight is not None:
                assert_close(next(of_weights), of_weight, noise=256)
        return gradients
