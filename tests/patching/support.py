"""Runs models with and without patch(model), and tells whether the fused op really ran."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import paddle

import fused_rope_paddle
from fused_rope_paddle._arguments import is_tensor
from fused_rope_paddle._patching.recipes import Recipe
from tests.support.helpers import dtype_of, sample, tensor, values


@contextlib.contextmanager
def never_unfused():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".* runs unfused")
        yield


def fused_calls(run):
    """The result of run(), and how many calls of replaced functions were fused in it."""
    with (
        never_unfused(),
        mock.patch.object(Recipe, "packed", autospec=True, side_effect=Recipe.packed) as spy,
    ):
        return run(), spy.call_count


def totals(patch):
    counts = patch.calls.values()
    return sum(x.fused for x in counts), sum(x.unfused for x in counts)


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
    inputs = [x for x in paddle.utils.flatten(args) if not getattr(x, "stop_gradient", True)]
    rng = np.random.default_rng(0)
    incoming = [tensor(sample(rng, x.shape), dtype_of(x)) for x in outputs]
    return [*outputs, *filter(is_tensor, paddle.grad(outputs, inputs, incoming, allow_unused=True))]


def assert_same(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (values(x.as_real() if x.is_complex() else x) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


def assert_fused(model, *args, **kwargs):
    """Under the patch, the model gives the same results and strides from one fused call."""
    expected = results(model, *args, **kwargs)
    with fused_rope_paddle.patch(model) as patch:
        actual, calls = fused_calls(lambda: results(model, *args, **kwargs))
    assert calls == 1
    assert_same(actual, expected)
    assert actual[0].strides == expected[0].strides
    return patch
