"""unfused() holds for its own thread and its own block, whatever Paddle has kept from before."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding, masked_softmax_dropout, patch, unfused
from fused_rope_paddle._unfused import ops
from tests.deployment.exports import ops_of_ours
from tests.patching import rotations
from tests.patching.support import fused_calls, totals
from tests.robustness.test_mode_properties import tracing_afresh
from tests.support.helpers import assert_close, needs_paddle_3, sample, tensor, values
from tests.support.oracle import Rotation, Softmax, frequencies

SHAPE = (2, 5, 3, 8)
SPECS = [InputSpec([None, None, 3, 8])]


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.rope = RotaryEmbedding(8, scaling={"rope_type": "linear", "factor": 3})
        self.one = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))

    def forward(self, x):
        return self.rope(x * self.one, positions=10**7)[0]


def expected(x):
    angles = np.outer(10**7 + np.arange(x.shape[1]), frequencies(1e4, 8) / 3)
    return Rotation.by_angles(angles, "half").forward(x)


def uses_formulas(model, x):
    """Also checks the result."""
    with mock.patch.object(ops, "run", wraps=ops.run) as spy:
        assert_close(model(tensor(x)), expected(x))
    return spy.called


def test_it_ends_with_its_block(rng):
    model, x = Model(), sample(rng, SHAPE)
    with unfused():
        with unfused():
            assert uses_formulas(model, x)
        assert uses_formulas(model, x)
    assert not uses_formulas(model, x)
    with pytest.raises(ValueError, match="q must"), unfused():
        model(tensor(x[0]))
    assert not uses_formulas(model, x)


def test_other_threads_stay_fused(rng):
    model, x = Model(), sample(rng, SHAPE)
    with unfused(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(uses_formulas, model, x).result()
        assert uses_formulas(model, x)


TRACED = {
    "never": lambda model: model,
    "with specs": lambda model: paddle.jit.to_static(model, SPECS, full_graph=True),
    "without specs": lambda model: paddle.jit.to_static(model, full_graph=True),
    "by default": lambda model: paddle.jit.to_static(model, full_graph=False),
}


@pytest.mark.parametrize("traced", TRACED)
def test_saving_a_model_that_was_traced_before(rng, tmp_path, traced):
    model, x = TRACED[traced](Model()), sample(rng, SHAPE)

    def save(name):
        paddle.jit.save(model, str(tmp_path / name), SPECS if traced == "never" else None)
        assert_close(paddle.jit.load(str(tmp_path / name))(tensor(x)), expected(x))
        return ops_of_ours(tmp_path / name)

    model.eval()
    assert not uses_formulas(model, x)
    assert save("before")
    with unfused():
        assert not save("inside")
    assert save("after")
    assert not uses_formulas(model, x)


@pytest.mark.parametrize("full_graph", [True, False])
def test_calling_a_model_that_was_traced_before(rng, full_graph):
    x = sample(rng, SHAPE)
    with tracing_afresh():
        model = paddle.jit.to_static(Model(), full_graph=full_graph)
        assert not uses_formulas(model, x)
        with unfused():
            assert uses_formulas(model, x)
        assert not uses_formulas(model, x)


class PartlyUnfused(Model):
    def forward(self, x):
        with unfused():
            x = self.rope(x * self.one, positions=10**7 - 5)[0]
        return self.rope(x, positions=5)[0], x


@pytest.mark.parametrize("full_graph", [True, False])
def test_inside_to_static(rng, full_graph):
    x = sample(rng, (2, 1, 3, 8))
    with tracing_afresh(), mock.patch.object(ops, "run", wraps=ops.run) as spy:
        out, _ = paddle.jit.to_static(PartlyUnfused(), full_graph=full_graph)(tensor(x))
    assert_close(out, expected(x))
    assert {x.args[2].get("offset") for x in spy.call_args_list} - {None} == {10**7 - 5}


def test_a_loaded_program_cannot_be_saved_unfused(tmp_path):
    paddle.jit.save(Model(), str(tmp_path / "fused"), SPECS)
    model = paddle.nn.Sequential(paddle.jit.load(str(tmp_path / "fused")))
    with unfused(), pytest.raises(NotImplementedError, match=r"holds .*fused_rope_.* was loaded"):
        paddle.jit.save(model, str(tmp_path / "unfused"), SPECS)
    assert not [*tmp_path.glob("unfused*")]


def test_saving_a_patched_model(rng, tmp_path):
    class Attention(paddle.nn.Layer):
        def forward(self, q, cos, sin):
            return rotations.plain(q, None, cos, sin, None, 2)[0]

    model, x, (cos, sin) = Attention(), sample(rng, SHAPE), sample(rng, (2, 2, 5, 8))
    inputs = [*map(tensor, (x, cos, sin))]
    with patch(model):
        paddle.jit.save(model, str(tmp_path / "fused"), inputs)
        with unfused():
            paddle.jit.save(model, str(tmp_path / "unfused"), inputs)
        assert fused_calls(lambda: model(*inputs))[1] == 1
    assert ops_of_ours(tmp_path / "fused")
    assert not ops_of_ours(tmp_path / "unfused")
    out = paddle.jit.load(str(tmp_path / "unfused"))(*inputs)
    assert_close(out, Rotation(cos, sin, "half").forward(x))


def test_paddles_built_in_becomes_the_formula_and_is_not_counted_as_fused(rng):
    x = sample(rng, SHAPE)
    with patch() as built_ins, unfused():
        out = paddle.incubate.nn.functional.fused_rotary_position_embedding(tensor(x))[0]
    assert_close(out, Rotation.by_base(np.arange(5), 8, "adjacent").forward(x))
    assert totals(built_ins)[0] == 0


class Dropping(paddle.nn.Layer):
    def forward(self, scores):
        return masked_softmax_dropout(scores, p=0.5)


def test_saving_turns_dropout_off(rng, tmp_path):
    x = sample(rng, SHAPE)
    with unfused():
        paddle.jit.save(Dropping(), str(tmp_path / "model"), SPECS)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(tensor(x)), Softmax(x).forward())


@needs_paddle_3  # Paddle 2.6 cannot restore the CPU's generator.
@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_recompute_replays_as_forward_ran(rng, use_reentrant, inside):
    unfused()  # What was recorded before a process's first is not known to be fused.
    scores, g = sample(rng, (2, *SHAPE))
    x = tensor(scores, grad=True)
    with unfused() if inside == "forward" else contextlib.nullcontext():
        out = recompute(Dropping(), x, use_reentrant=use_reentrant)
    dropout = 2 * (values(out) != 0)
    with unfused() if inside == "backward" else contextlib.nullcontext():
        out.backward(tensor(g))
    assert_close(x.grad, Softmax(scores, dropout=dropout).backward(g)[0])
