"""masked_softmax_dropout: the softmax, masks, gradients and errors."""

import itertools

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import masked_softmax_dropout
from tests.support.helpers import gradients_of, sample, tensor, transposed_view, values
from tests.support.softmax_cases import SEED, assert_close_by_rows, check, expect, sample_mask

DTYPES = ["float16", "bfloat16", "float32"]
# On both sides of each change in how the GPU shares out a row.
LENGTHS = [1, 2, 7, 8, 12, 25, 26, 33, 64, 197, 512, 520, 577, 1025, 1280, 2048, 3080, 16388]
LENGTHS += [24584, 32761, 32762, 32776, 131072]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", [*LENGTHS, 131073])
def test_any_key_length(device, rng, keys, dtype):
    shape = (2, 3, 5, keys) if keys < 4096 else (2, 1, 2, keys)
    check(rng, shape, dtype, (2, keys), dtype, p=0.25, scale=0.75, causal=True)


@pytest.mark.parametrize("keys", [24, 25])
@pytest.mark.parametrize("mask_dtype", ["bool", "float16", "float32"])
@pytest.mark.parametrize("shared", list(itertools.product([False, True], repeat=4)), ids=str)
def test_every_way_to_broadcast(device, rng, shared, mask_dtype, keys):
    shape = (2, 3, 5, keys)
    check(rng, shape, "float16", np.where(shared, 1, shape), mask_dtype, p=0.5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask_shape", [None, (3, 16), (1, 16), (3, 1)], ids=str)
def test_a_mask_of_two_dimensions_pads_though_queries_match_batch(device, rng, mask_shape, dtype):
    check(rng, (3, 2, 3, 16), dtype, mask_shape, scale=-2.0)


@pytest.mark.parametrize(
    "mask_shape", [(1, 72), (5, 72), (1, 7, 301, 72), (5, 7, 301, 72)], ids=str
)
def test_enough_rows_for_several_threads_and_blocks(device, rng, mask_shape):
    check(rng, (5, 7, 301, 72), "bfloat16", mask_shape, "float32", p=0.1)


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (40, 40), (9, 40), (40, 9), (1100, 1100)])
def test_causal_aligns_to_the_last_query(device, rng, queries, keys):
    check(rng, (1, 2, queries, keys), causal=True)
    out = values(masked_softmax_dropout(tensor(sample(rng, (1, 1, queries, keys))), causal=True))
    seen = (out[0, 0] > 0).sum(axis=-1)
    assert seen.tolist() == np.maximum(np.arange(1 - queries, 1) + keys, 0).tolist()


@pytest.mark.parametrize("keys", [9, 2048, 40000])
@pytest.mark.parametrize("mask_dtype", ["bool", "float32"])
def test_a_row_with_no_key_left_is_zeros(device, rng, mask_dtype, keys):
    scores, g = sample(rng, (2, 2, 1, 2, keys))
    mask = sample_mask(rng, (2, keys), mask_dtype)
    mask[1] = False if mask_dtype == "bool" else -np.inf
    g[1, ..., 0] = np.inf
    inputs = [tensor(scores, grad=True), tensor(mask, mask_dtype, grad=mask_dtype != "bool")]
    out = masked_softmax_dropout(*inputs, p=0.1)
    variables = [x for x in inputs if not x.stop_gradient]
    for result in map(values, (out, *gradients_of([out], variables, [tensor(g)]))):
        assert result[0].any()
        assert not result[1].any()


@pytest.mark.parametrize("low", [-1e4, -1e9, np.finfo(np.float32).min])
def test_large_scores_and_the_usual_finite_masks(device, rng, low):
    scores = sample(rng, (2, 2, 3, 40), "bfloat16") * 64 + 1024
    mask = np.where(rng.random((2, 40)) > 0.5, 0, low).astype(np.float64)
    out = masked_softmax_dropout(tensor(scores), tensor(mask))
    assert_close_by_rows(out, expect(scores.astype(np.float32), mask).forward())


@pytest.mark.parametrize("keys", [16, 17, 2048])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_stay_in_their_row_and_masks_hide_them(device, rng, bad, keys):
    scores, g = sample(rng, (2, 1, 1, 9, keys))
    mask = np.arange(keys)[None] != 3
    expected = expect(scores, mask, causal=True)
    of_scores, _ = expected.backward(g)
    scores[..., 4, 0] = scores[..., 5, 3] = scores[..., 6, -1] = g[..., 7, 3] = g[..., 7, -1] = bad
    leaf = tensor(scores, grad=True)
    out = masked_softmax_dropout(leaf, tensor(mask, "bool"), causal=True)
    results = out, *gradients_of([out], [leaf], [tensor(g)])
    for result, wanted in zip(results, (expected.forward(), of_scores), strict=True):
        assert np.isnan(values(result)[0, 0, 4, :3]).all()
        others = np.delete(values(result), 4, axis=2)
        assert_close_by_rows(tensor(others), np.delete(wanted, 4, axis=2), noise=128)


@pytest.mark.parametrize("shifted", ["scores", "mask"])
def test_an_address_that_is_not_aligned(device, rng, shifted):
    arrays = {"scores": sample(rng, (2, 2, 3, 16), "float16"), "mask": sample(rng, (2, 16))}
    arguments = {"scores": tensor(arrays["scores"], "float16"), "mask": tensor(arrays["mask"])}
    flat = tensor(np.r_[0, arrays[shifted].ravel()], "float32" if shifted == "mask" else "float16")
    arguments[shifted] = flat[1:].reshape(arrays[shifted].shape)
    assert arguments[shifted].data_ptr() % 16
    assert_close_by_rows(masked_softmax_dropout(**arguments), expect(**arrays).forward())


@pytest.mark.parametrize("grad", [False, True])
def test_views(rng, grad):
    scores, mask = sample(rng, (2, 3, 4, 8)), sample(rng, (2, 8))
    views = transposed_view(scores, (3, 1, 0, 2), grad=grad), transposed_view(mask, (1, 0))
    assert_close_by_rows(masked_softmax_dropout(*views), expect(scores, mask).forward())


def test_only_the_mask_wants_a_gradient(device, rng):
    (scores, g), mask = sample(rng, (2, 2, 3, 4, 8)), sample(rng, (1, 3, 4, 8))
    bias = tensor(mask, grad=True)
    out = masked_softmax_dropout(tensor(scores), bias, scale=0.0)
    (gradient,) = gradients_of([out], [bias], [tensor(g)])
    assert_close_by_rows(gradient, expect(scores, mask, scale=0.0).backward(g)[1], noise=128)


def test_the_masks_gradient_is_the_same_every_time(device, rng):
    scores, bias = tensor(sample(rng, (2, 8, 500, 64))), tensor(sample(rng, (2, 64)), grad=True)
    results = set()
    for _ in range(4):
        (gradient,) = gradients_of([masked_softmax_dropout(scores, bias)], [bias], [scores])
        results.add(gradient.numpy().tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("empty", range(4))
def test_no_elements(rng, empty):
    shape = [0 if dim == empty else 2 for dim in range(4)]
    scores, bias = tensor(np.ones(shape), grad=True), tensor(np.ones((1, 1, 1, 1)), grad=True)
    assert masked_softmax_dropout(scores.detach(), p=0.5).shape == shape
    out = masked_softmax_dropout(scores, bias, p=0.5)
    assert out.shape == shape
    out.backward(out.detach())
    assert values(bias.grad).tolist() == [[[[0]]]]


def test_a_second_derivative_raises(rng):
    x = tensor(sample(rng, (1, 2, 3, 8)), grad=True)
    (first,) = paddle.grad([masked_softmax_dropout(x)], [x], [x * x], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (first * x).sum().backward()


@pytest.mark.parametrize("mask_dtype", [None, "bool", "float32"])
def test_a_static_program(rng, mask_dtype):
    def model(scores, mask=None):
        return masked_softmax_dropout(scores, mask, p=0.25, causal=True)

    specs = [InputSpec([None] * 4), *([InputSpec([None] * 2, mask_dtype)] if mask_dtype else [])]
    static = paddle.jit.to_static(model, specs, full_graph=True)
    for shape in [(2, 3, 4, 9), (3, 1, 5, 16)]:
        mask_shape = mask_dtype and shape[::3]
        check(rng, shape, "float32", mask_shape, mask_dtype, static, p=0.25, causal=True)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"p": -0.1}, ValueError, "p must be from 0 to 1, got -0.1"),
        ({"p": 1.5, "training": False}, ValueError, "p must be from 0 to 1"),
        ({"p": np.nan}, ValueError, "p must be from 0 to 1"),
        ({"p": "0.1"}, TypeError, "p must be a number"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"training": None}, TypeError, "training must be True or False"),
        ({"scores": np.ones(3)}, TypeError, "scores must be a paddle.Tensor"),
        ({"scores": ((3, 4, 8),)}, ValueError, r"scores must be \[batch.*got shape \[3, 4, 8\]"),
        ({"scores": ((2, 3, 4, 8), "float64")}, TypeError, "scores must be float16.*got float64"),
        ({"mask": ((4, 8),)}, ValueError, r"mask must be \[batch, keys\].*got shape \[4, 8\]"),
        ({"mask": ((2, 4, 8),)}, ValueError, "mask must be"),
        ({"mask": ((2, 1, 4, 7),)}, ValueError, "mask must be"),
        ({"mask": ((2, 0),)}, ValueError, "mask must be"),
        ({"mask": ((2, 8), "int64")}, TypeError, "mask must be bool, float32.*got int64"),
        ({"mask": ((2, 8), "float16")}, TypeError, "mask must be bool, float32.*got float16"),
    ],
)
def test_bad_arguments_do_not_even_advance_the_generator(rng, changes, error, message, grad):
    arguments = {"scores": ((2, 3, 4, 8),), "p": 0.5} | changes
    for name, value in arguments.items():
        if isinstance(value, tuple):
            arguments[name] = tensor(np.ones(value[0]), *value[1:], grad=grad and name == "scores")
    paddle.seed(SEED)
    with pytest.raises(
        (error, ValueError) if paddle.version.major == "2" else error, match=message
    ):
        masked_softmax_dropout(**arguments)
    scores = sample(rng, (1, 1, 2, 32))
    out = masked_softmax_dropout(tensor(scores), p=0.5)
    assert_close_by_rows(out, expect(scores, p=0.5).forward())
