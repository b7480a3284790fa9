"""A call of masked_softmax_dropout, and what must come of it."""

import ml_dtypes
import numpy as np
import paddle

from fused_rope_paddle import masked_softmax_dropout
from tests.support import oracle
from tests.support.helpers import dtype_of, gradients_of, numpy_dtype, sample, tensor, values

SEED = 2**40 + 7  # Both words of the key matter.


def sample_mask(rng, shape, dtype):
    """It masks about a quarter of the keys."""
    keeps = rng.random(shape) > 0.25
    return keeps if dtype == "bool" else np.where(keeps, sample(rng, shape, dtype), -np.inf)


def assert_close_by_rows(actual, expected, noise=16):
    """Like assert_close, but relative to each row, since the values of a long one are all small."""
    assert list(actual.shape) == list(expected.shape)
    limits = ml_dtypes.finfo(numpy_dtype(dtype_of(actual)))
    largest = np.abs(expected).max(axis=-1, keepdims=True, initial=0)
    allowed = float(limits.eps) / 2 * np.maximum(np.abs(expected), float(limits.tiny))
    allowed = allowed + noise * 2**-23 * np.maximum(largest, 1 / max(expected.shape[-1], 1))
    np.testing.assert_array_less(np.abs(values(actual) - expected), allowed)


def expect(scores, mask=None, *, p=0.0, scale=1.0, causal=False, training=True, call=0):
    dropout = oracle.dropout(scores.shape, p if training else 0, SEED, call)
    return oracle.Softmax(scores, mask, scale, causal, dropout)


def check(rng, shape, dtype="float32", mask_shape=None, mask_dtype="bool", call=None, **options):
    """Values and gradients, by each route: with no gradient, the scores', and the mask's too."""
    scores, g = sample(rng, (2, *shape), dtype)
    mask = None if mask_shape is None else sample_mask(rng, mask_shape, mask_dtype)
    expected = expect(scores, mask, **options)
    for wanted in range(2 if mask is None or mask_dtype == "bool" else 3, -1, -1)[1:]:
        inputs = [tensor(scores, dtype, grad=wanted > 0)]
        inputs += [] if mask is None else [tensor(mask, mask_dtype, grad=wanted > 1)]
        paddle.seed(SEED)
        out = call(*inputs) if call else masked_softmax_dropout(*inputs, **options)
        assert out.dtype == inputs[0].dtype
        assert_close_by_rows(out, expected.forward())
        gradients = gradients_of([out], inputs[:wanted], [tensor(g, dtype)]) if wanted else []
        for gradient, given, value in zip(gradients, inputs, expected.backward(g), strict=False):
            assert gradient.dtype == given.dtype
            assert_close_by_rows(gradient, value, noise=128)
