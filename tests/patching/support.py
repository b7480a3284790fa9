"""Runs models with and without patch(model), and tells whether the fused op really ran."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import paddle

import fused_rope_paddle
from fused_rope_paddle import functional
from tests.support.helpers import dtype_of, sample, tensor, values


@contextlib.contextmanager
def never_unfused():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".* runs unfused")
        yield


def spy_on_op():
    op = functional.apply_rotary_pos_emb
    return mock.patch.object(functional, "apply_rotary_pos_emb", wraps=op)


def fused_calls(run):
    """The result of run(), and how many times it called the op.

    It runs twice, because the first call of each form also calls the op to check it.
    """
    with never_unfused():
        run()
        with spy_on_op() as spy:
            return run(), spy.call_count


def caller_of(function):
    """A model that only calls the function."""

    class Caller(paddle.nn.Layer):
        def forward(self, *args, **kwargs):
            return function(*args, **kwargs)

    return Caller()


def tensors(rng, *shapes, dtype="float32"):
    return [tensor(sample(rng, shape, dtype), dtype, grad=True) for shape in shapes]


def usual_arguments(rng, batch=2, seq=7):
    """q and k as [batch, heads, seq, head_dim], and their tables."""
    return tensors(rng, (batch, 6, seq, 16), (batch, 2, seq, 16), *[(batch, seq, 16)] * 2)


def results(function, *args, **kwargs):
    """The outputs, and the gradients of the arguments."""
    outputs = [x for x in paddle.utils.flatten(function(*args, **kwargs)) if x is not None]
    inputs = [x for x in args if isinstance(x, paddle.Tensor) and not x.stop_gradient]
    rng = np.random.default_rng(0)
    incoming = [tensor(sample(rng, x.shape), dtype_of(x)) for x in outputs]
    return [*outputs, *paddle.grad(outputs, inputs, incoming)]


def assert_same(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        theirs = values(theirs)
        np.testing.assert_allclose(values(ours), theirs, atol=tolerance * np.abs(theirs).max())


def assert_fused(model, *args, **kwargs):
    """Under the patch, the model gives the same results from one call of the op."""
    expected = results(model, *args, **kwargs)
    with fused_rope_paddle.patch(model) as patch:
        actual, calls = fused_calls(lambda: results(model, *args, **kwargs))
    assert calls == 1
    assert_same(actual, expected)
    return patch
