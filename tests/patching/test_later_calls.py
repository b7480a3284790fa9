"""Whatever form a call takes after patching, it gives what the model's own function gives."""

import itertools

import numpy as np
import paddle
import pytest

import fused_rope_paddle
from fused_rope_paddle.patching import checking
from tests.patching import rotations
from tests.patching.rotations import quarter_turn
from tests.patching.support import (
    assert_fused,
    assert_same,
    caller_of,
    fused_calls,
    never_unfused,
    results,
    tensors,
    usual_arguments,
)
from tests.support.helpers import DTYPES, dtype_of, values


def with_options(x, cos, sin, scale=1.0, offset=0, mask=None, flip=False):
    rows = slice(offset, offset + x.shape[1])
    result = x * cos[:, rows] + quarter_turn(x) * sin[:, rows] * (-1 if flip else 1)
    return (result if mask is None else result * mask.astype(x.dtype)) * scale


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"scale": 0.5},
        lambda: {"scale": paddle.to_tensor(0.5)},
        lambda: {"scale": np.float32(0.5)},
        lambda: {"offset": 1},
        lambda: {"offset": 20},
        lambda: {"offset": paddle.to_tensor(20)},
        lambda: {"mask": paddle.arange(16) > 0},
        lambda: {"flip": True},
    ],
    ids=["scale", "tensor", "numpy", "offset", "far offset", "tensor offset", "mask", "flag"],
)
def test_an_argument_that_matters_gets_the_original_and_one_warning(rng, options):
    model, args = caller_of(with_options), tensors(rng, (2, 7, 3, 16), *[(1, 30, 1, 16)] * 2)
    expected = results(model, *args, **options())
    with fused_rope_paddle.patch(model):
        assert fused_calls(lambda: model(*args))[1] == 1
        with pytest.warns(UserWarning, match="with_options runs unfused in this call: .") as caught:
            both = [results(model, *args, **options()) for _ in range(2)]
        assert fused_calls(lambda: model(*args))[1] == 1
    assert sum("unfused" in str(x.message) for x in caught) == 1
    assert_same([*both[0], *both[1]], expected * 2)


@pytest.mark.parametrize(
    "shapes",
    [
        [(7, 16), (7, 16), (16,), (16,)],  # The op takes no matrix.
        [(1, 6, 7, 16), (1, 2, 7, 16), (4, 7, 16), (4, 7, 16)],  # The tables enlarge q.
    ],
)
def test_shapes_that_the_op_refuses_get_the_original(rng, shapes):
    model, args = caller_of(rotations.plain), tensors(rng, *shapes)
    options = {"unsqueeze_dim": 0 if len(shapes[0]) == 2 else 1}
    expected = results(model, *args, **options)
    with fused_rope_paddle.patch(model), pytest.warns(UserWarning, match="runs unfused"):
        assert_same(results(model, *args, **options), expected)


def test_a_call_that_the_original_refuses_still_raises(rng):
    model = caller_of(rotations.plain)
    q, k, cos, sin = usual_arguments(rng)
    with fused_rope_paddle.patch(model), never_unfused():
        with pytest.raises(ValueError, match="Broadcast"):  # The op would turn half of the head.
            model(q, k, cos[..., :8], sin[..., :8])
        with pytest.raises(TypeError, match="sin"):
            model(q, k, cos)
        with pytest.raises(TypeError, match="layout"):
            model(q, k, cos, sin, layout="bshd")


def test_keywords_in_any_order_and_no_k(rng):
    model = caller_of(rotations.plain)
    q, k, cos, sin = usual_arguments(rng)
    expected = model(q, k, cos, sin), model(q, k, sin, cos)
    with fused_rope_paddle.patch(model), never_unfused():
        assert_same(model(q, k, cos=cos, sin=sin), expected[0])
        assert_same(model(q, k, sin=cos, cos=sin), expected[1])
    assert_fused(model, q, None, cos, sin)


def test_forms_that_look_the_same_are_told_apart(rng):
    """With as many heads as tokens, only unsqueeze_dim says which is which."""
    model, args = caller_of(rotations.plain), tensors(rng, *[(2, 5, 5, 8)] * 2, *[(2, 5, 8)] * 2)
    expected = [model(*args, unsqueeze_dim=dim) for dim in (1, 2)]
    with fused_rope_paddle.patch(model), never_unfused():
        for dim in (1, 2, 1, 2):
            assert_same(model(*args, unsqueeze_dim=dim), expected[dim - 1])


def test_sections_that_change_in_place_are_followed(rng):
    model, sections = caller_of(rotations.multimodal), [2, 3, 3]
    args = tensors(rng, (2, 6, 7, 16), (2, 2, 7, 16), *[(3, 2, 7, 16)] * 2)
    expected = model(*args, [4, 1, 3])
    with fused_rope_paddle.patch(model), never_unfused():
        model(*args, sections)
        sections[:2] = 4, 1
        assert_same(model(*args, sections), expected)


def test_new_lengths_need_no_new_check(rng, monkeypatch):
    model = caller_of(rotations.plain)
    with fused_rope_paddle.patch(model), never_unfused():
        model(*usual_arguments(rng, seq=7))
        monkeypatch.delattr(checking.Checker, "recipe_for")
        for seq in range(8, 40):
            assert model(*usual_arguments(rng, seq=seq))[0].shape[2] == seq


def promotes(q, k, cos, sin):
    """To the wider dtype, as `*` does where Paddle has a rule for the two."""
    dtype = q.dtype if q.dtype == paddle.float64 else cos.dtype
    q, k, cos, sin = (x.astype(dtype) for x in (q, k, cos, sin))
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + quarter_turn(q) * sin, k * cos + quarter_turn(k) * sin


def assert_fused_in(rng, function, data_dtype, table_dtype, output_dtype):
    model, wide = caller_of(function), usual_arguments(rng)
    args = [x.astype(data_dtype) for x in wide[:2]] + [x.astype(table_dtype) for x in wide[2:]]
    expected = [values(x) for x in model(*(x.astype("float32") for x in args))]
    with fused_rope_paddle.patch(model):
        actual, calls = fused_calls(lambda: model(*args))
    assert calls == 1
    assert [dtype_of(x) for x in actual] == [output_dtype] * 2
    rounding = 2**-8 if "16" in output_dtype else 0
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(values(ours), theirs, rtol=rounding, atol=1e-5)


@pytest.mark.parametrize(("data", "tables"), list(itertools.product(DTYPES, DTYPES)))
def test_a_function_that_keeps_the_dtype_still_does(rng, data, tables):
    assert_fused_in(rng, rotations.keeps_dtype, data, tables, data)


@pytest.mark.parametrize(
    ("data", "tables", "output"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),  # The CPU cannot add these, so it is traced.
        ("bfloat16", "float32", "float32"),
        ("float16", "float32", "float32"),
        ("float64", "float32", "float64"),
        pytest.param(
            *["float16"] * 3,
            marks=pytest.mark.skipif(
                not paddle.is_compiled_with_cuda(), reason="a CPU build cannot even trace float16"
            ),
        ),
    ],
)
def test_a_function_that_promotes_still_does(rng, data, tables, output):
    assert_fused_in(rng, promotes, data, tables, output)


def test_bfloat16_by_plain_operators(rng):
    assert_fused_in(rng, rotations.plain, "bfloat16", "bfloat16", "bfloat16")
    assert_fused_in(rng, rotations.plain, "bfloat16", "float32", "float32")


def test_a_function_that_differs_in_another_dtype_gets_the_original(rng):
    def rotate(x, cos, sin):
        return x * cos + quarter_turn(x) * (-sin if x.dtype == paddle.float64 else sin)

    model, args = caller_of(rotate), tensors(rng, (2, 3, 7, 8), (7, 8), (7, 8), dtype="float64")
    expected = results(model, *args)
    with fused_rope_paddle.patch(model), pytest.warns(UserWarning, match="not in these dtypes"):
        assert_same(results(model, *args), expected)


def test_q_and_k_keep_dtypes_of_their_own(rng):
    model, (q, k, cos, sin) = caller_of(rotations.keeps_dtype), usual_arguments(rng)
    args = q, k.astype("bfloat16"), cos, sin
    expected = model(*args)
    with fused_rope_paddle.patch(model), pytest.warns(UserWarning, match="bfloat16 and float32"):
        assert_same(model(*args), expected)
