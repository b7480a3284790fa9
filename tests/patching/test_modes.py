"""A patched model works in each mode that the unpatched one works in."""

import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import fused_rope_paddle
from tests.patching import rotations
from tests.patching.support import (
    assert_same,
    fused_calls,
    never_unfused,
    results,
    spy_on_op,
    tensors,
    usual_arguments,
)
from tests.support.helpers import assert_close, needs_paddle_3, sample, tensor, values
from tests.support.oracle import Applied


class Scores(paddle.nn.Layer):
    def forward(self, q, k, cos, sin):
        q, k = rotations.plain(q * 2, k, cos, sin, unsqueeze_dim=1)
        return paddle.matmul(q[:, :2], k, transpose_y=True)


class ScoresByMethod(paddle.nn.Layer):
    def forward(self, q, k, cos, sin):
        q, k = self.rotate(q * 2, k, cos, sin)
        return paddle.matmul(q[:, :2], k, transpose_y=True)

    def rotate(self, q, k, cos, sin):
        return rotations.plain(q, k, cos, sin)


def scaled(x, cos, sin, scale=1.0):
    seq = x.shape[1]
    return (x * cos[:, :seq] + rotations.quarter_turn(x) * sin[:, :seq]) * scale


class Scaled(paddle.nn.Layer):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x, cos, sin):
        return scaled(x, cos, sin, self.scale)


def test_the_first_call_may_come_under_no_grad(rng):
    model, args = Scores(), usual_arguments(rng)
    expected = results(model, *args)
    with paddle.no_grad():
        patch = fused_rope_paddle.patch(model)
    with patch:
        with paddle.no_grad():
            output, calls = fused_calls(lambda: model(*args))
            assert not paddle.is_grad_enabled()
        assert (output.stop_gradient, calls) == (True, 1)
        assert_same(results(model, *args), expected)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute(rng, use_reentrant):
    model, args = Scores(), usual_arguments(rng)

    def gradients(function):
        leaves = [tensor(values(x), grad=True) for x in args]
        function(*leaves).square().sum().backward()
        return [x.grad for x in leaves]

    def recomputed(*xs):
        return recompute(model, *xs, use_reentrant=use_reentrant, preserve_rng_state=False)

    expected = gradients(model)
    with fused_rope_paddle.patch(model):
        first = gradients(recomputed)  # This one has the check inside it.
        actual, calls = fused_calls(lambda: gradients(recomputed))
    assert calls == 2
    assert_same([*first, *actual], expected * 2)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("model_class", [Scores, ScoresByMethod])
def test_to_static(rng, model_class, full_graph):
    expected = results(model_class(), *(args := usual_arguments(rng)))
    model = paddle.jit.to_static(model_class(), full_graph=full_graph)
    with fused_rope_paddle.patch(model), never_unfused(), spy_on_op() as spy:
        assert_same(results(model, *args), expected)
    assert list(spy.call_args.args[0].shape) == args[0].shape  # A check's q is smaller.


@needs_paddle_3
def test_a_saved_program_takes_any_length(rng, tmp_path):
    model = Scores()
    shapes = [[None, 6, None, 16], [None, 2, None, 16], *[[None, None, 16]] * 2]
    calls = [usual_arguments(rng, batch, seq) for batch, seq in [(1, 1), (3, 9)]]
    expected = [model(*args) for args in calls]
    with fused_rope_paddle.patch(model), never_unfused():
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec(shape) for shape in shapes])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert "concat" not in str(loaded.program())  # The unfused code has one.
    assert_same([loaded(*args) for args in calls], expected)


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_a_slice_to_a_length_that_the_program_does_not_know(rng, recwarn, scale):
    """With 0.5 the original runs, and has to be translated as it would be without the patch."""
    args = tensors(rng, (2, 7, 3, 16), *[(1, 30, 1, 16)] * 2)
    expected = Scaled(scale)(*args)
    specs = [InputSpec([2, None, 3, 16]), InputSpec([1, 30, 1, 16]), InputSpec([1, 30, 1, 16])]
    model = paddle.jit.to_static(Scaled(scale), specs, full_graph=True)
    with fused_rope_paddle.patch(model):
        assert_same([model(*args)], [expected])
    assert any("runs unfused" in str(x.message) for x in recwarn) == (scale != 1)


@pytest.mark.gpu
def test_on_a_gpu(rng):
    """With Paddle's GPU kernels unused, it also holds under a Paddle not built for the card."""
    arrays = [sample(rng, x, "bfloat16") for x in [(2, 6, 7, 16), (2, 2, 7, 16), *[(2, 7, 16)] * 2]]
    expected = map(Applied(*(x[:, None] for x in arrays[2:])).forward, arrays[:2])
    with fused_rope_paddle.patch(Scores()), never_unfused():
        actual = rotations.plain(*(tensor(x, "bfloat16") for x in arrays))
    assert paddle.get_device().startswith("gpu")
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.place.is_gpu_place()
        assert_close(ours, theirs)


def test_bfloat16_under_to_static(rng):
    """The check then traces a program of its own, in the middle of the model's."""

    def rotate(q, k, cos, sin):
        return rotations.plain(q, k, cos, sin)

    args = [x.astype("bfloat16") for x in usual_arguments(rng)]
    expected = rotations.plain(*(x.astype("float32") for x in args))
    with fused_rope_paddle.patch(Scores()), never_unfused():
        actual = paddle.jit.to_static(rotate, full_graph=True)(*args)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == paddle.bfloat16
        assert_close(ours, values(theirs))
