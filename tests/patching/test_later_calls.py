"""Whatever form a call takes after patching, it gives what the model's own function gives."""

import collections
import enum
import gc
import itertools
import math
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest

import fused_rope_paddle
from fused_rope_paddle._patching import judging
from fused_rope_paddle._patching.recipes import Recipe
from tests.patching import rotations
from tests.patching.rotations import quarter_turn, turn, turn_neighbours
from tests.patching.support import (
    assert_fused,
    assert_same,
    caller_of,
    fused_calls,
    never_unfused,
    results,
    tensors,
    totals,
    usual_arguments,
)
from tests.support.helpers import DTYPES, dtype_of, sample, tensor, values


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
def test_an_argument_that_matters_is_followed(rng, options):
    model, args = caller_of(with_options), tensors(rng, (2, 7, 3, 16), *[(1, 30, 1, 16)] * 2)
    expected = [results(model, *args, **x) for x in ({}, options())]
    with fused_rope_paddle.patch(model) as patch, never_unfused():
        for i in (0, 1, 1, 0):
            assert_same(results(model, *args, **(options() if i else {})), expected[i])
    assert totals(patch) == (4, 0)


def log_n(x, cos, sin, trained=16):
    return turn(x, cos, sin) * max(1.0, math.log(x.shape[1], trained))


def in_steps(x, cos, sin):
    return turn(x, cos, sin) * (1 + int(x.shape[1] / 20.0))


def another_pairing_when_long(x, cos, sin):
    if x.shape[1] * 2 > 40:
        return turn_neighbours(x, cos[..., :8], sin[..., :8])
    return turn(x, cos, sin)


def first_tokens(x, cos, sin):
    return paddle.concat([turn(x, cos, sin)[:, :20], x[:, 20:]], 1)


def first_heads(x, cos, sin):
    return paddle.concat([turn(x, cos, sin)[:, :, :6], x[:, :, 6:]], 2)


def clipped_when_long(x, cos, sin):
    return turn(x, cos, sin).clip(-1, 1) if x.shape[1] == 23 else turn(x, cos, sin)


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize(
    "function",
    [log_n, in_steps, another_pairing_when_long, first_tokens, first_heads, clipped_when_long],
)
def test_behaviour_that_starts_at_some_size(rng, function):
    sizes = [(7, 5), (8, 5), (22, 5), (23, 5), (41, 5), (7, 9), (7, 5)]
    model = caller_of(function)
    calls = [tensors(rng, (2, seq, heads, 16), *[(seq, 1, 16)] * 2) for seq, heads in sizes]
    expected = [results(model, *args) for args in calls]
    with fused_rope_paddle.patch(model) as patch:
        for args, each in zip(calls, expected, strict=True):
            assert_same(results(model, *args), each)
    assert totals(patch)[0] >= 5


SETTINGS, SCALE = {"pairing": ["half"]}, 1.0


class Options:
    sign = 1

    def __init__(self):
        self.config = SimpleNamespace(window=16, gains=np.ones(1))

    @property
    def window(self):
        return getattr(self.config, "".join(["window"]))


def rope_of_settings(x, freqs, options):
    inside, rest = x[..., : options.window], x[..., options.window :]
    cos, sin = freqs.cos() * SCALE * float(options.config.gains[0]), freqs.sin() * options.sign
    if SETTINGS["pairing"][0] == "half":
        inside = turn(inside, cos[..., : options.window], sin[..., : options.window])
    else:
        inside = turn_neighbours(inside, cos[..., :8], sin[..., :8])
    return paddle.concat([inside, rest], -1)


CHANGES = {
    "a global": lambda patcher, *_: patcher.setitem(globals(), "SCALE", 0.5),
    "a list in a dict": lambda patcher, *_: patcher.setitem(SETTINGS, "pairing", ["adjacent"]),
    "a class": lambda patcher, *_: patcher.setattr(Options, "sign", -1),
    "a helper": lambda patcher, *_: patcher.setattr(
        rotations, "halves", lambda x: x.chunk(2, -1)[::-1]
    ),
    "behind a property": lambda _, options, freqs: setattr(options.config, "window", 8),
    "an array": lambda _, options, freqs: options.config.gains.fill(2),
    "a tensor": lambda _, options, freqs: freqs.scale_(2.0),
    "a tensor's data": lambda _, options, freqs: setattr(freqs, "data", freqs * 2),
}


class Twice(paddle.nn.Layer):
    def forward(self, x, freqs, options, between):
        first = rope_of_settings(x, freqs, options)
        between()
        return first.detach(), rope_of_settings(x, freqs, options)


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_anything_that_it_reads_even_within_a_step(rng, change):
    def run():
        options, freqs = Options(), angles.detach().clone()
        with pytest.MonkeyPatch.context() as patcher:
            return Twice()(x, freqs, options, lambda: CHANGES[change](patcher, options, freqs))

    x, angles = tensors(rng, (2, 7, 3, 16), (7, 1, 16))
    expected = run()
    assert not paddle.allclose(*expected)
    with fused_rope_paddle.patch(Twice()) as patch:
        assert_same(run(), expected)
    assert totals(patch)[0] >= 1


class Layers(paddle.nn.Layer):
    def forward(self, x, cos, sin, ids):
        for _ in range(3):
            x = rotations.from_long_table(x, x, cos, sin, ids)[0]
        return x


def advance(ids):
    ids.copy_(ids + 1, True)  # This leaves its version as it was.


class Writes(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = Layers()

    def forward(self, x, cos, sin, ids):
        x = self.layers(x, cos, sin, ids)
        advance(ids)
        return self.layers(x, cos, sin, ids)


def long_table_arguments(rng):
    x, cos, sin = tensors(rng, (2, 7, 3, 16), *[(1, 12, 1, 16)] * 2)
    return x, cos.detach(), sin.detach(), paddle.to_tensor(rng.integers(0, 9, (2, 7)))


@pytest.mark.parametrize("gradients", [True, False])
def test_layers_share_tables_for_one_step_and_nothing_outlives_it(rng, gradients):
    model, (*args, ids) = Layers(), long_table_arguments(rng)
    expected = [model(*args, ids + i) for i in range(2)]
    made, tables_in = [], Recipe.tables_in

    def spy(*arguments):
        tables = tables_in(*arguments)
        made.append(weakref.ref(tables[0][0]))
        return tables

    with fused_rope_paddle.patch(model) as patch, paddle.set_grad_enabled(gradients):
        model(*args, ids)
        with mock.patch.object(Recipe, "tables_in", spy):
            for each in expected:
                assert_same([model(*args, ids)], [each])
                ids.set_value(ids + 1)
        given, ids = weakref.ref(ids), None
        gc.collect()
        assert [x() for x in (*made, given)] == [None] * 3
    assert totals(patch) == (9, 0)


def test_nor_across_a_write_that_is_not_counted(rng):
    *args, ids = long_table_arguments(rng)
    expected = Writes()(*args, ids.clone())
    with fused_rope_paddle.patch(Writes()), never_unfused():
        assert_same([Writes()(*args, ids)], [expected])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_undoing_unwraps_the_writes_in_whichever_order_they_were_wrapped(rng, order):
    def rope(x, cos, sin, ids):
        return turn(x, cos[ids][:, :, None], sin[ids][:, :, None])

    def other_rope(x, cos, sin, ids):
        return turn(x, cos[ids + 1][:, :, None], sin[ids + 1][:, :, None])

    model = paddle.nn.LayerList([caller_of(rope), caller_of(other_rope)])
    args = *tensors(rng, (2, 7, 3, 16), (30, 16), (30, 16)), paddle.arange(14).reshape([2, 7])
    before = paddle.Tensor.copy_
    with fused_rope_paddle.patch(model), never_unfused():
        for i in order:
            model[i](*args)
        assert paddle.Tensor.copy_ is not before
    assert paddle.Tensor.copy_ is before


def test_nor_into_a_cuda_graph(rng):
    args = long_table_arguments(rng)
    with fused_rope_paddle.patch(model := Layers()):
        model(*args)
        with (
            mock.patch("fused_rope_paddle._patching.sharing.is_capturing", return_value=True),
            mock.patch.object(
                Recipe, "tables_in", autospec=True, side_effect=Recipe.tables_in
            ) as spy,
        ):
            model(*args)
    assert spy.call_count == 3


def test_small_calls_that_share_nothing_go_back_to_the_original(rng):
    model, args = caller_of(rotations.from_long_table), long_table_arguments(rng)
    with fused_rope_paddle.patch(model) as patch, never_unfused():
        with paddle.no_grad():
            for _ in range(40):
                model(args[0], *args)
        before = patch.calls[patch.replaced[0]].fused
        model(args[0], *args)
    assert 0 < before < 12
    assert patch.calls[patch.replaced[0]].fused == before + 1


class Table(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        angles = paddle.outer(paddle.arange(64.0), paddle.linspace(1, 0.01, 8))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x, offset):
        return self.rotate(x, offset=offset)

    def rotate(self, x, offset=0):
        cos, sin = (t[offset : offset + x.shape[2]] for t in (self.cos, self.sin))
        return turn_neighbours(x, cos, sin)


def at_an_offset(x, cos, sin, offset):
    seq = x.shape[2]
    return turn_neighbours(x, cos[offset : offset + seq], sin[offset : offset + seq])


def test_an_offset_that_changes_needs_no_new_check(rng):
    model, table, (x,) = caller_of(at_an_offset), Table(), tensors(rng, (2, 3, 1, 16))
    expected = [results(model, x, table.cos, table.sin, i) for i in range(64)]
    with fused_rope_paddle.patch(model), never_unfused():
        model(x, table.cos, table.sin, 0)
        with mock.patch.object(judging.Judge, "recipe", side_effect=AssertionError):
            for i, each in enumerate(expected):
                assert_same(results(model, x, table.cos, table.sin, i), each)


@pytest.mark.filterwarnings("ignore:.*not turned anything yet")
def test_a_first_call_at_position_0_settles_nothing(rng):
    model, (x,) = Table(), tensors(rng, (2, 3, 1, 16))
    expected = [results(model, x, i) for i in range(3)]
    with fused_rope_paddle.patch(model) as patch:
        for i, each in enumerate(expected):
            assert_same(results(model, x, i), each)
    assert patch.calls[f"{__name__}.Table.rotate"].fused == 2


@pytest.mark.filterwarnings("ignore:.* runs unfused")
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    ("use", "idle"),
    [("y + w", np.zeros(16)), ("y * w[: y.shape[1]]", np.ones((6, 1, 1))), ("y @ w", np.eye(16))],
)
def test_a_weight_that_does_nothing_yet(import_module, rng, use, idle, is_trained):
    code = import_module(f"""
        from tests.patching.rotations import quarter_turn

        def rope(x, cos, sin):
            y = x * cos + quarter_turn(x) * sin
            return {use}
    """)
    code.w = tensor(idle, grad=is_trained)
    model, args = caller_of(code.rope), tensors(rng, (2, 6, 7, 16), (7, 16), (7, 16))
    with fused_rope_paddle.patch(model) as patch:
        model(*args)
        code.w.set_value(tensor(sample(rng, idle.shape)))
        actual = results(model, *args)
    assert_same(actual, results(model, *args))
    assert "it reads a weight" in str(patch)


class Style(str, enum.Enum):
    PLAIN, NEGATED = "plain", "negated"


class Settings(dict):
    pass


@pytest.mark.parametrize(
    "make", [Settings, threading.local, collections.UserDict, lambda: lambda: None]
)
def test_a_setting_is_followed_wherever_it_is_kept(rng, make):
    holder = make()
    holder.style = Style.PLAIN

    def rope(x, cos, sin):
        return x * cos + quarter_turn(x) * (sin if holder.style == "plain" else -sin)

    model, args = caller_of(rope), tensors(rng, (2, 6, 7, 16), (7, 16), (7, 16))
    with fused_rope_paddle.patch(model) as patch:
        model(*args)
        holder.style = Style.NEGATED
        actual = results(model, *args)
    assert_same(actual, results(model, *args))
    assert totals(patch) == (2, 0)


def test_so_is_a_setting_of_our_own_layer(rng):
    def rotate(x, cos, sin, rope):
        if rope.pairing == "half":
            return turn(x, cos, sin)
        return turn_neighbours(x, cos[..., :8], sin[..., :8])

    model, rope = caller_of(rotate), fused_rope_paddle.RotaryEmbedding(16)
    args = tensors(rng, (2, 7, 3, 16), *[(7, 1, 16)] * 2)
    with fused_rope_paddle.patch(model):
        model(*args, rope=rope)
        rope.pairing = "adjacent"
        actual, calls = fused_calls(lambda: results(model, *args, rope=rope))
    assert calls == 1
    assert_same(actual, results(model, *args, rope=rope))


def test_a_generator_or_a_log_of_the_models_is_left_as_one_call_leaves_it(rng):
    draws, log, counts = np.random.default_rng(1), collections.deque(), np.zeros(1)

    def rope_with_draws(x, cos, sin):
        return x * cos + quarter_turn(x) * sin * int(draws.integers(1, 3))

    def rope_with_logs(x, cos, sin):
        log.append(x.ndim)
        counts[0] += 1
        return x * cos + quarter_turn(x) * sin

    for model in map(caller_of, (rope_with_draws, rope_with_logs)):
        with fused_rope_paddle.patch(model), pytest.warns(match="runs unfused"):
            model(*tensors(rng, (2, 6, 7, 16), (7, 16), (7, 16)))
    (twin := np.random.default_rng(1)).integers(1, 3)
    assert (draws.random(), [*log], counts[0]) == (twin.random(), [4], 1)


def test_a_branch_on_a_length_that_is_computed(rng):
    def rope(x, cos, sin, side=3):
        with_a_class_token = side * side + 1
        y = x * cos + quarter_turn(x) * sin
        return y.flip(0) if x.shape[2] == with_a_class_token else y

    model = caller_of(rope)
    calls = [tensors(rng, (2, 6, n, 16), (n, 16), (n, 16)) for n in (9, 10)]
    expected = [model(*args) for args in calls]
    with fused_rope_paddle.patch(model), pytest.warns(match="runs unfused"):
        assert_same([model(*args) for args in calls], expected)


def test_a_captured_parameter_gets_its_gradient_and_no_other(rng):
    gain = paddle.create_parameter([1], "float32")

    def with_gain(x, cos, sin):
        return turn(x, cos, sin) * gain

    args = tensors(rng, (2, 7, 3, 16), *[(7, 1, 16)] * 2)
    with fused_rope_paddle.patch(model := caller_of(with_gain)) as patch:
        model(*args).sum().backward()
    assert_same([gain.grad], [turn(*args).sum().reshape([1])], 1e-4)
    assert "it reads a weight" in str(patch)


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
        model(q, k, cos, sin)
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
        monkeypatch.delattr(judging.Judge, "recipe")
        for seq in range(8, 40):
            assert model(*usual_arguments(rng, seq=seq))[0].shape[2] == seq


def promotes(q, k, cos, sin):
    """Rotates in the wider dtype, as `*` does where Paddle can promote the two."""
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
        ("bfloat16", "bfloat16", "bfloat16"),  # The CPU cannot add these.
        ("bfloat16", "float32", "float32"),
        ("float16", "float32", "float32"),
        ("float64", "float32", "float64"),
        ("float16", "float16", "float16"),
    ],
)
def test_a_function_that_promotes_still_does(rng, data, tables, output):
    assert_fused_in(rng, promotes, data, tables, output)


def test_bfloat16_by_plain_operators(rng):
    assert_fused_in(rng, rotations.plain, "bfloat16", "bfloat16", "bfloat16")
    assert_fused_in(rng, rotations.plain, "bfloat16", "float32", "float32")


def test_a_function_that_differs_in_another_dtype_is_followed(rng):
    def rotate(x, cos, sin):
        return x * cos + quarter_turn(x) * (-sin if x.dtype == paddle.float64 else sin)

    model, args = caller_of(rotate), tensors(rng, (2, 3, 7, 8), (7, 8), (7, 8), dtype="float64")
    assert_fused(model, *args)
    assert_fused(model, *(x.astype("float32") for x in args))


def test_q_and_k_keep_dtypes_of_their_own(rng):
    model, (q, k, cos, sin) = caller_of(rotations.keeps_dtype), usual_arguments(rng)
    args = q, k.astype("bfloat16"), cos, sin
    expected = model(*args)
    with fused_rope_paddle.patch(model), never_unfused():
        assert_same(model(*args), expected, 2**-7)
