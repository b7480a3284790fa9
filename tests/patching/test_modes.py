"""A patched model works in each mode that the unpatched one works in."""

import threading
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import fused_rope_paddle
from tests.patching import rotations
from tests.patching.support import (
    assert_same,
    caller_of,
    fused_calls,
    never_unfused,
    results,
    tensors,
    totals,
    usual_arguments,
)
from tests.support.helpers import assert_close, needs_paddle_3, needs_rules, sample, tensor, values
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
        first = gradients(recomputed)  # The function is judged during this call.
        actual, calls = fused_calls(lambda: gradients(recomputed))
    assert calls == 2
    assert_same([*first, *actual], expected * 2)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("model_class", [Scores, ScoresByMethod])
def test_to_static(rng, model_class, full_graph):
    expected = results(model_class(), *(args := usual_arguments(rng)))
    model = paddle.jit.to_static(model_class(), full_graph=full_graph)
    with fused_rope_paddle.patch(model), never_unfused():
        actual, calls = fused_calls(lambda: results(model, *args))
    assert_same(actual, expected)
    assert calls >= 1  # The default mode traces twice.


@needs_paddle_3
def test_a_function_that_is_given_its_tables_breaks_no_graph(rng):
    from paddle.jit.sot.psdb import check_no_breakgraph

    @check_no_breakgraph
    def call(q, k, cos, sin):
        return rotations.plain(q, k, cos, sin, None, unsqueeze_dim=1)

    expected = call(*(args := usual_arguments(rng)))
    with fused_rope_paddle.patch(rotations) as patch:
        assert_same(paddle.jit.to_static(call, full_graph=False)(*args), expected)
    assert totals(patch)[0] > totals(patch)[1] == 0


GAIN = 1.0


class WithState(paddle.nn.Layer):
    def __init__(self, cos, sin):
        super().__init__()
        self.register_buffer("cos", cos)
        self.register_buffer("sin", sin)

    def apply_rope(self, x):
        return (x * self.cos + rotations.quarter_turn(x) * self.sin) * GAIN

    def forward(self, x):
        for _ in range(12):  # Enough ops for a graph.
            x = x + 1
        return self.apply_rope(x)


def test_the_default_to_static_follows_what_the_function_reads(rng, monkeypatch):
    x, cos, sin = (y.detach() for y in tensors(rng, (2, 6, 7, 16), (7, 16), (7, 16)))
    expected = (model := WithState(cos, sin))(x)
    with fused_rope_paddle.patch(model):
        traced = paddle.jit.to_static(model, full_graph=False)
        first = traced(x)
        monkeypatch.setitem(globals(), "GAIN", 2.0)
        assert_same([first, traced(x)], [expected, expected * 2])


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
@pytest.mark.parametrize("rows", [30, None])
def test_a_slice_to_a_length_that_the_program_does_not_know(rng, scale, rows):
    args = tensors(rng, (2, 7, 3, 16), *[(1, 30, 1, 16)] * 2)
    expected = results(Scaled(scale), *args)
    specs = [InputSpec([2, None, 3, 16]), *[InputSpec([1, rows, 1, 16]) for _ in "cs"]]
    model = paddle.jit.to_static(Scaled(scale), specs, full_graph=True)
    with fused_rope_paddle.patch(model) as patch, never_unfused():
        assert_same(results(model, *args), expected)
    assert totals(patch) == (1, 0)


@needs_paddle_3
@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("name", ["from_long_table", "multimodal", "rope_by_angles", "partial"])
def test_tracing_straight_after_patch(rng, name, full_graph):
    ids = paddle.to_tensor(rng.integers(0, 12, (2, 7)))
    args = {
        "from_long_table": [
            *tensors(rng, (2, 7, 6, 16), (2, 7, 2, 16), *[(1, 12, 1, 16)] * 2),
            ids,
        ],
        "multimodal": [*usual_arguments(rng)[:2], *tensors(rng, *[(3, 2, 7, 16)] * 2), [2, 3, 3]],
        "rope_by_angles": tensors(rng, (1, 9, 6, 16), (9, 8)),
        "partial": [*usual_arguments(rng)[:2], *tensors(rng, *[(2, 7, 4)] * 2)],
    }[name]

    def call(args):
        return getattr(rotations, name)(*args)

    call.__code__ = call.__code__.replace(
        co_name=name
    )  # Reused code makes to_static open all sizes.
    expected = results(call, args)
    with fused_rope_paddle.patch(rotations):
        traced = paddle.jit.to_static(call, full_graph=full_graph)
        actual, calls = fused_calls(lambda: results(traced, args))
    assert_same(actual, expected)
    assert calls >= 1


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("learned", [True, False])
def test_recompute_with_tables_that_are_asked_for(rng, use_reentrant, learned):
    class Model(paddle.nn.Layer):
        def layer(self, x, angles):
            return rotations.rope_by_angles(x * x, angles)

        def forward(self, x, angles):
            for _ in range(3):
                x = recompute(
                    self.layer, x, angles, use_reentrant=use_reentrant, preserve_rng_state=False
                )
            return x

    def gradients():
        leaves = tensor(x / 2, grad=True), tensor(angles, grad=learned)
        Model()(*leaves).sum().backward()
        return [leaf.grad for leaf in leaves[: 1 + learned]]

    x, angles = sample(rng, (1, 9, 6, 16)), sample(rng, (9, 8))
    expected = gradients()
    with fused_rope_paddle.patch(Model()), never_unfused():
        assert_same(gradients(), expected, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("function", [rotations.plain, rotations.multimodal])
def test_first_calls_from_several_threads(rng, function, dtype):
    def arguments(seq):
        q, k, *tables = usual_arguments(rng, seq=seq)
        if function is rotations.multimodal:
            tables = tensors(rng, *[(3, 2, seq, 16)] * 2)
        return [x.astype(dtype) for x in (q, k, *tables)], [[2, 3, 3]] * (
            function is rotations.multimodal
        )

    def call(each):
        barrier.wait()
        return model(*each[0], *each[1])

    model, calls, barrier = (
        caller_of(function),
        [*map(arguments, range(1, 7))],
        threading.Barrier(6),
    )
    expected = [model(*(x.astype("float32") for x in args), *rest) for args, rest in calls]
    with fused_rope_paddle.patch(model) as patch, ThreadPoolExecutor(6) as pool:
        for ours, theirs in zip(pool.map(call, calls), expected, strict=True):
            assert_same([x.astype("float32") for x in ours], theirs, 2**-7)
    assert totals(patch) == (6, 0)


@needs_rules
def test_distributed_tensors(rng):
    model, args = caller_of(rotations.plain), usual_arguments(rng)
    expected, mesh = model(*args), paddle.distributed.ProcessMesh([0])
    q, k = (
        paddle.distributed.shard_tensor(x.detach(), mesh, [paddle.distributed.Shard(2)])
        for x in args[:2]
    )
    with fused_rope_paddle.patch(model):
        actual, calls = fused_calls(lambda: model(q, k, *(x.detach() for x in args[2:])))
    assert_same(actual, expected)
    assert (calls, actual[0].placements) == (1, q.placements)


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
    """Judging then traces a program of its own, in the middle of the model's."""

    def rotate(q, k, cos, sin):
        return rotations.plain(q, k, cos, sin)

    args = [x.astype("bfloat16") for x in usual_arguments(rng)]
    expected = rotations.plain(*(x.astype("float32") for x in args))
    with fused_rope_paddle.patch(Scores()), never_unfused():
        actual = paddle.jit.to_static(rotate, full_graph=True)(*args)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == paddle.bfloat16
        assert_close(ours, values(theirs))
