"""Setting an attribute of the layer takes effect, or raises and changes nothing."""

import copy
import warnings

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.support.helpers import assert_close, in_layout, needs_paddle_3, sample, tensor
from tests.support.oracle import Rotation

LINEAR = {"rope_type": "linear", "factor": 2}


def check(rng, rope, ids=None, positions=None):
    """Compares the call and split_qkv with the formula for the attributes that the layer shows."""
    ids = np.arange(5) / (rope.scaling or {"factor": 1})["factor"] if ids is None else ids
    rotation = Rotation.by_base(ids, rope.rotary_dim, rope.pairing, rope.base, rope.rotary_start)
    x = sample(rng, (2, 5, 3, rope.head_dim))
    expected = in_layout(rotation.forward(x), rope.layout)
    assert_close(rope(tensor(in_layout(x, rope.layout)), positions=positions)[0], expected)
    q = rope.split_qkv(tensor(x.reshape(2, 5, -1)), 1, 1, positions)[0]
    assert_close(q, in_layout(rotation.forward(x[:, :, :1]), rope.layout))


@pytest.mark.parametrize("scaling", [None, LINEAR])
@pytest.mark.parametrize(
    "changes",
    [
        {"base": 5e5},
        {"pairing": "adjacent"},
        {"layout": "bhsd"},
        {"head_dim": 24},
        {"rotary_dim": 8},
        {"scaling": LINEAR | {"factor": 5}},
        {"scaling": None},
        {"rotary_start": 4, "rotary_dim": 8},  # The window does not fit in between.
        {"head_dim": 8, "rotary_dim": 8},
    ],
    ids=str,
)
def test_it_takes_effect(rng, scaling, changes):
    rope = RotaryEmbedding(16, scaling=scaling)
    check(rng, rope)
    for name, value in changes.items():
        setattr(rope, name, value)
        assert getattr(rope, name) == value
    check(rng, rope)


def test_so_do_axes(rng):
    rope, ids = RotaryEmbedding(4), rng.integers(0, 99, (2, 2, 5))
    rope.axes = [1, 1]
    check(rng, rope, ids[1], tensor(ids, "int64"))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("base", -1, ValueError),
        ("base", "big", TypeError),
        ("pairing", "neox", ValueError),
        ("rotary_dim", 7, ValueError),
        ("axes", [0], ValueError),
        ("scaling", {"rope_type": "linear"}, ValueError),
        ("scaling", 0.25, TypeError),
        ("frequencies", np.ones(8), AttributeError),
        ("amplitude", 2.0, AttributeError),
    ],
)
def test_a_refusal_changes_nothing(rng, name, value, error):
    rope = RotaryEmbedding(16, scaling=LINEAR)
    before = repr(rope)
    with pytest.raises(error, match=f"{name}|can't set"):
        setattr(rope, name, value)
    assert repr(rope) == before
    check(rng, rope, np.arange(5) / 2)


def test_a_window_that_was_left_outside_the_head_is_refused_by_the_call(rng):
    rope = RotaryEmbedding(16)
    rope.rotary_start = 4
    with pytest.raises(ValueError, match="rotary_start and rotary_dim must give a window"):
        rope(tensor(sample(rng, (2, 5, 3, 16))))


def test_the_scaling_cannot_be_edited_behind_the_layers_back(rng):
    given = dict(LINEAR)
    rope = RotaryEmbedding(16, scaling=given)
    given["factor"] = 7
    with pytest.raises(TypeError):
        rope.scaling["factor"] = 9
    rope.base = 100.0
    check(rng, rope, np.arange(5) / 2)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_the_scaling_can_be_edited_and_assigned(rng, duplicate):
    rope = RotaryEmbedding(16, scaling=LINEAR)
    scaling = duplicate(rope.scaling)
    scaling["factor"] = 5
    rope.scaling = scaling
    check(rng, rope, np.arange(5) / 5)


def test_a_subclass_may_set_one_before_it_calls_the_constructor(rng):
    class Early(RotaryEmbedding):
        def __init__(self):
            self.head_dim, self.rotary_dim = 16, None
            super().__init__(self.head_dim)

    assert Early().rotary_dim == 16
    check(rng, Early())


@pytest.mark.parametrize(("name", "value"), [("base", 1e4), ("scaling", None), ("scaling", LINEAR)])
def test_given_frequencies_show_no_false_base_and_take_no_other(rng, name, value):
    axial = RotaryEmbedding.axial([8], base=100.0)
    given = RotaryEmbedding(8, frequencies=axial.frequencies)
    for rope, base in ((axial, 100.0), (given, None), (copy.deepcopy(given), None)):
        with pytest.raises(ValueError, match=f"{name} cannot change"):
            setattr(rope, name, value)
        rope.pairing = "adjacent"
        assert rope.base == base
        x = sample(rng, (2, 5, 3, 8))
        expected = Rotation.by_base(np.arange(5), 8, "adjacent", 100.0).forward(x)
        assert_close(rope(tensor(x))[0], expected)


@needs_paddle_3
@pytest.mark.parametrize("full_graph", [False, True])
def test_setting_one_after_tracing_warns(rng, full_graph):
    from paddle.jit.sot.utils import min_graph_size_guard

    rope = RotaryEmbedding(16)

    def rotate(q):
        return rope(q)[0] * 2

    with min_graph_size_guard(0):
        paddle.jit.to_static(rotate, full_graph=full_graph)(tensor(sample(rng, (2, 5, 3, 16))))
    for name, value in (("base", 50.0), ("pairing", "adjacent")):
        with pytest.warns(UserWarning, match=f"{name} was set .* traced"):
            setattr(rope, name, value)
    check(rng, rope)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        copy.deepcopy(rope).base = 7.0  # No program holds the copy.


@needs_paddle_3
def test_so_does_setting_one_that_to_static_holds_back(rng):
    from paddle.jit.sot.utils import min_graph_size_guard

    rope = RotaryEmbedding(16)

    def rotate(q):
        rope.base = 50.0
        return rope(q)[0] * 2

    with min_graph_size_guard(0), pytest.warns(UserWarning, match="base was set .* traced"):
        paddle.jit.to_static(rotate, full_graph=False)(tensor(sample(rng, (2, 5, 3, 16))))


@needs_paddle_3
def test_the_default_to_static_sees_one_change():
    from paddle.jit.sot.utils import min_graph_size_guard

    rope = RotaryEmbedding(16)
    scaled = paddle.jit.to_static(lambda x: x * rope.rotary_dim, full_graph=False)
    with min_graph_size_guard(0):
        for rope.rotary_dim in (16, 8):
            assert float(scaled(tensor(1.0))) == rope.rotary_dim
