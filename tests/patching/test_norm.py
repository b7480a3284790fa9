"""The q/k norm moves into the rotation where nothing else can read its result."""

import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import fused_rope_paddle
from tests.patching.support import assert_same, results, tensors
from tests.support.helpers import needs_paddle_3, tensor, values

SOURCE = """
import paddle
from tests.patching.rotations import quarter_turn

seen = []

def apply_rope(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + quarter_turn(q) * sin, k * cos + quarter_turn(k) * sin

class Norm(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = self.create_parameter([16]), 1e-2

    def forward(self, x):
        unit = x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self.eps)
        return {norm}

class Attention(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = Norm(), Norm()

    def forward(self, q, k, cos, sin):
        q = self.q_norm(q).transpose([0, 2, 1, 3])
        k = self.k_norm(k)
        k = k.transpose([0, 2, 1, 3])
        {between}
        {rotation}
        return {result}
"""
USUAL = {
    "norm": "unit * self.weight",
    "between": "",
    "rotation": "q, k = apply_rope(q, k, cos, sin)",
    "result": "q, k",
}


@pytest.fixture
def build(import_module, rng):
    def model_with(**changes):
        model = import_module(SOURCE.format(**USUAL | changes)).Attention()
        for weight in model.parameters():
            weight.set_value(tensor(rng.uniform(0.5, 2, 16)))
        return model

    return model_with


@pytest.fixture
def args(rng):
    tables = [x.detach() for x in tensors(rng, (2, 7, 16), (2, 7, 16))]
    return *tensors(rng, (2, 7, 6, 16), (2, 7, 2, 16)), *tables


def with_weights(model, args):
    return results(lambda *x: model(*x[:4]), *args, *model.parameters())


def norm_in(patch):
    (name,) = (x for x in patch.calls if x.startswith("the q/k norm of"))
    return patch.calls[name].fused, patch.calls[name].unfused, patch.skipped.get(name, "")


def run_both(model, args):
    """Asserts that the patch changes no result, and returns the norm's counts and reason."""
    expected = with_weights(model, args)
    with fused_rope_paddle.patch(model) as patch:
        actual = with_weights(model, args)
    assert_same(actual, expected)
    return norm_in(patch)


@pytest.mark.parametrize("offset", [0, 1])
def test_it_follows_the_formula(build, args, offset):
    model = build(norm=f"unit * ({offset} + self.weight)")
    assert run_both(model, args) == (1, 0, "")
    with fused_rope_paddle.patch(model):
        q = model(*args)[0]
    x, cos, sin = values(args[0]), *(values(y)[:, :, None] for y in args[2:])
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-2) * (offset + values(model.q_norm.weight))
    expected = x * cos + np.concatenate([-x[..., 8:], x[..., :8]], -1) * sin
    np.testing.assert_allclose(values(q), expected.transpose(0, 2, 1, 3), atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"between": "seen.append(k)"},
        {"between": "cos = cos + k.mean()"},
        {"between": "k = k * 2"},
        {"between": "k = k.transpose([0, 1, 3, 2]).transpose([0, 1, 3, 2])[..., ::-1]"},
        {"between": "if not self.training: return q, k"},
        {"between": "later = lambda: k"},
        {"between": "with paddle.no_grad(): k = self.k_norm(k)"},
        {"rotation": "a, b = apply_rope(q, k, cos, sin)", "result": "a, b + k"},
        {"rotation": "q, k = apply_rope(k, k, cos, sin)"},
        {"rotation": "if self.training: q, k = apply_rope(q, k, cos, sin)"},
    ],
    ids=str,
)
def test_another_reader_on_any_branch_keeps_the_norm_apart(build, args, changes):
    fused, _, reason = run_both(build(**changes), args)
    assert fused == 0
    assert "does not go only to a rotation" in reason


@pytest.mark.parametrize(
    "norm",
    [
        "(unit - unit.mean(-1, keepdim=True)) * self.weight",
        "unit * self.weight * 1.001",
        "unit * self.weight.abs()",
        "unit * self.weight.detach() + 0 * self.weight",
        "(unit * self.weight).clip(-50, 50)",
        "unit * self.weight if x.shape[1] != 7 else x * self.weight",
        "seen.append(unit) or unit * self.weight",
    ],
)
def test_a_look_alike_stays_as_it_is(build, args, norm):
    fused, unfused, reason = run_both(build(norm=norm), args)
    assert (fused, unfused) == (0, 1)
    assert reason


def test_a_later_eps_is_followed(build, args):
    model = build()
    with fused_rope_paddle.patch(model) as patch:
        model(*args)
        model.q_norm.eps = model.k_norm.eps = 0.5
        first = with_weights(model, args)
        model.k_norm.eps = 0.1
        second = with_weights(model, args)
    assert norm_in(patch)[:2] == (2, 1)
    assert_same(second, with_weights(model, args))
    model.k_norm.eps = 0.5
    assert_same(first, with_weights(model, args))


def test_pre_hooks_run_before_the_weight_is_read(build, args, rng):
    """As fleet's sharding needs, which gathers a weight in one."""
    model, weight = build(), tensor(rng.uniform(2, 3, 16))
    model.q_norm.register_forward_pre_hook(lambda layer, _: layer.weight.set_value(weight))
    with fused_rope_paddle.patch(model) as patch:
        actual = with_weights(model, args)
    assert norm_in(patch) == (1, 0, "")
    assert_same(actual, with_weights(model, args))


def test_a_post_hook_sees_the_normalised_tensor(build, args):
    model, seen = build(), []
    with fused_rope_paddle.patch(model):
        model(*args)
        model.k_norm.register_forward_post_hook(lambda _, __, y: seen.append(y))
        actual = with_weights(model, args)
    assert_same(actual, with_weights(model, args))
    assert_same(seen[:1], seen[1:])


def test_the_norm_called_from_elsewhere_still_normalises(build, args):
    model = build()
    expected = model.q_norm(args[0])
    with fused_rope_paddle.patch(model):
        model(*args)
        assert_same([model.q_norm(args[0])], [expected])


def test_learned_tables_get_their_gradients(build, args, rng):
    assert run_both(build(), (*args[:2], *tensors(rng, (2, 7, 16), (2, 7, 16))))[:2] == (0, 1)


def test_an_exception_before_the_rotation_leaves_nothing_owed(build, args):
    model = build(between="cos = cos.reshape([2, 7, 16])")
    expected = with_weights(model, args)
    with fused_rope_paddle.patch(model):
        with pytest.raises(ValueError, match="InvalidArgument"):
            model(*args[:2], args[2][:1], args[3])
        assert_same(with_weights(model, args), expected)


def test_nothing_is_kept_alive(build, args):
    model = build()
    with fused_rope_paddle.patch(model):
        alive = weakref.ref(q := args[0] * 2)
        model(q, *args[1:])
        del q
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute(build, args, use_reentrant):
    def gradients():
        q, k = recompute(model, *args, use_reentrant=use_reentrant, preserve_rng_state=False)
        ((q * q).sum() + (k * k * k).sum()).backward()
        found = [x.grad.clone() for x in (*args[:2], *model.parameters())]
        for x in (*args[:2], *model.parameters()):
            x.clear_gradient()
        return found

    model = build()
    expected = gradients()
    with fused_rope_paddle.patch(model) as patch:
        assert_same(gradients(), expected)
    assert norm_in(patch) == (2, 0, "")


@needs_paddle_3
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_still_normalises(build, args, full_graph):
    model = build()
    expected = model(*args)
    with fused_rope_paddle.patch(model):
        for _ in range(2):
            assert_same(paddle.jit.to_static(model, full_graph=full_graph)(*args), expected)


def test_undo_restores_the_class_and_the_state_dict_never_changes(build, args):
    model = build()
    forward, names = type(model.q_norm).forward, list(model.state_dict())
    with fused_rope_paddle.patch(model):
        model(*args)
        assert list(model.state_dict()) == names
    assert type(model.q_norm).forward is forward


def test_inside_unfused_the_models_own_code_runs(build, args):
    model = build()
    expected = with_weights(model, args)
    with fused_rope_paddle.patch(model) as patch:
        model(*args)
        with fused_rope_paddle.unfused():
            assert_same(with_weights(model, args), expected, tolerance=0)
        model(*args)
    assert [(x.fused, x.unfused) for x in patch.calls.values()] == [(2, 1), (2, 0)]
