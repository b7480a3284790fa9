"""Inside unfused(), every call gives the oracle's values and gradients, or its usual error."""

import itertools
from unittest import mock

import numpy as np
import paddle
import pytest

import fused_rope_paddle as library
from fused_rope_paddle import RotaryEmbedding, masked_softmax_dropout, unfused
from fused_rope_paddle import fused_rotary_position_embedding as drop_in
from fused_rope_paddle._compat.registry import SCHEMAS
from fused_rope_paddle._unfused import ops
from tests.deployment.exports import ops_of_ours
from tests.robustness import test_invalid_calls as invalid
from tests.robustness import test_mode_properties as modes
from tests.robustness.calls import public_calls
from tests.robustness.generated import GENERATORS, IS_OLD
from tests.robustness.trials import Trial
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS
from tests.support.helpers import (
    IS_3,
    assert_close,
    gradients_of,
    needs_paddle_3,
    needs_rules,
    predictor_of,
    sample,
    static_mode,
    tensor,
    values,
)
from tests.support.oracle import RmsNorm, Rotation, Softmax

WRITE_IN_PLACE = ["fused_rope_append_kv", *(x for x in SCHEMAS if x.endswith("_inplace"))]
CAN_BE_SAVED = [name for name in GENERATORS if name not in ("rotate_", "append_kv")]

needs_paddle_3_1 = pytest.mark.skipif(
    not IS_3 or paddle.version.full_version.startswith("3.0."),
    reason="with an open head_dim a slice may be empty, which has no gradient before Paddle 3.1",
)


@pytest.mark.parametrize("name", [x for x in SCHEMAS if x not in WRITE_IN_PLACE])
def test_every_op_has_a_formula(name):
    assert ops.formula_of(name)


@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_values_and_gradients(rng, name):
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    inputs = entry.tensors(arrays, grad=True)
    with unfused(), mock.patch.object(ops, "run", wraps=ops.run) as spy:
        outputs = entry.call(*inputs)
    assert spy.call_args.args[0].name == name
    entry.check(outputs, arrays)
    incoming = [sample(rng, out.shape) for out in outputs]
    gradients = gradients_of(outputs, inputs[: len(entry.variables)], map(tensor, incoming))
    entry.check_gradients(rng, gradients, arrays, incoming)


def trials(name, count):
    """Without dropout, as the oracle draws the kernel's mask."""
    drawn = (Trial(name, seed) for seed in itertools.count())
    calls = ((x, x.calls[0]) for x in drawn)
    plain = (x for x, c in calls if not (c.options.get("p") or getattr(c.function, "dropout", 0)))
    return itertools.islice(plain, count)


@pytest.mark.filterwarnings("ignore:.*will get no gradient")
@pytest.mark.parametrize("name", CAN_BE_SAVED)
@pytest.mark.parametrize(
    ("mode", "count"),
    [
        (modes.eager, 16),
        pytest.param(modes.saved, 1, marks=needs_paddle_3_1),
        pytest.param(modes.saved, 6, marks=[needs_paddle_3_1, pytest.mark.slow]),
        pytest.param(modes.full_graph, 3, marks=[needs_paddle_3_1, pytest.mark.slow]),
    ],
)
def test_generated_calls(tmp_path, name, mode, count):
    """With each option, dtype and source of positions, and with open shapes."""
    for i, trial in enumerate(trials(name, count)):
        print(trial)
        for call in () if IS_3 else trial.calls:  # Paddle 2.6's cast truncates on the CPU.
            call.roundings *= 2
        (folder := tmp_path / str(i)).mkdir()
        with unfused():
            mode(trial, folder)
        assert mode is not modes.saved or not ops_of_ours(folder / "model")
        paddle.base.core.clear_executor_cache()


@pytest.mark.parametrize("name", [x for x in public_calls(2, 2, 2, 4) if x not in invalid.IN_PLACE])
def test_bad_arguments_are_named(rng, name):
    with unfused():
        invalid.try_faults(rng, name, 100, eager=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda q, t: drop_in(q, sin=t, cos=t, position_ids=tensor([0, 1, 5], "int64")),
        lambda q, t: drop_in(q, sin=t, cos=t, position_ids=tensor([[0, -1, 2]], "int32")),
        lambda q, t: library.packed_positions(tensor([1, 3], "int32"), 3),
        lambda q, t: library.packed_positions(tensor([0, 3, 2], "int32"), 3),
        lambda q, t: library.packed_positions(tensor([0, 4], "int64"), 3),
    ],
)
def test_bad_values_give_the_same_error(rng, call):
    inputs = tensor(sample(rng, (1, 3, 2, 4))), tensor(sample(rng, (5, 4)))
    with pytest.raises(ValueError, match="must") as fused:
        call(*inputs)
    with unfused(), pytest.raises(ValueError, match="must") as error:
        call(*inputs)
    assert str(error.value) == str(fused.value)


def run_with_open_shapes(call, *arrays):
    with static_mode(), paddle.static.program_guard(paddle.static.Program()), unfused():
        feed = {
            f"x{i}": x.astype(x.dtype.name.replace("float64", "float32"))
            for i, x in enumerate(arrays)
        }
        data = [paddle.static.data(name, [-1] * x.ndim, x.dtype.name) for name, x in feed.items()]
        return paddle.static.Executor().run(None, feed, [call(*data)])[0]


@needs_paddle_3
def test_in_a_program_an_id_without_a_row_gives_nan(rng):
    x, (cos, sin) = sample(rng, (2, 4, 3, 8)), sample(rng, (2, 2, 5, 1, 8))
    ids = np.array([[0, 5, 4, 1], [2, 3, -1, 0]])
    out = run_with_open_shapes(lambda q, *rest: drop_in(q, None, None, *rest)[0], x, sin, cos, ids)
    has_row = (ids >= 0) & (ids < 5)
    rows = (table[[[0], [1]], ids * has_row, 0] for table in (cos, sin))
    expected = Rotation(*rows, "adjacent").forward(x)
    np.testing.assert_allclose(out, np.where(has_row[..., None, None], expected, np.nan), atol=1e-5)


def by_tables(q, table):
    return library.apply_rotary_pos_emb(q, None, table, table, 2)[0]


@needs_paddle_3
@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [
        (lambda q: RotaryEmbedding(8)(q)[0], [(1, 3, 2, 8)], [(1, 3, 2, 10)]),
        (by_tables, [(1, 3, 2, 8), (1, 3, 6)], [(1, 3, 2, 8), (1, 3, 4)]),
        (by_tables, [(1, 3, 2, 8), (1, 3, 8)], [(1, 1, 2, 8), (1, 3, 8)]),
        (lambda q, x: RotaryEmbedding(8)(q, None, x)[0], [(1, 3, 2, 8), 3], [(1, 3, 2, 8), 1]),
        (lambda x, t: library.rms_norm_rope(x, t, t), [(3, 8), (3, 8)], [(3, 8), (3, 4)]),
        (masked_softmax_dropout, [(2, 1, 3, 4), (2, 4)], [(1, 1, 3, 4), (2, 4)]),
    ],
)
def test_open_shapes_that_turn_out_wrong_give_an_error_or_nan(rng, call, good, bad):
    """Each of these would broadcast, or rotate a part of the head."""
    assert np.isfinite(run_with_open_shapes(call, *(sample(rng, x) for x in good))).all()
    try:
        out = run_with_open_shapes(call, *(sample(rng, x) for x in bad))
    except ValueError as error:
        assert "shape" in str(error)  # noqa: PT017
    else:
        assert np.isnan(out).any(-1).all()


@needs_paddle_3_1
@pytest.mark.parametrize("load", [paddle.jit.load, predictor_of])
@pytest.mark.parametrize(
    "call",
    [
        lambda q, table: RotaryEmbedding(8)(q)[0],
        by_tables,
        lambda q, table: library.rms_norm_rope(q, table.unsqueeze(2), table.unsqueeze(2)),
        lambda q, table: masked_softmax_dropout(q, table.unsqueeze(2)),
    ],
)
def test_one_token_does_not_become_the_length_that_was_saved(rng, tmp_path, load, call):
    q, table = sample(rng, (1, 7, 2, 8)), tensor(sample(rng, (1, 7, 8)))
    specs = [paddle.static.InputSpec([None, *x.shape[1:]]) for x in (q, table)]

    class Model(paddle.nn.Layer):
        def forward(self, q, table):
            return call(q, table), table * 2

    with unfused():
        paddle.jit.save(Model(), str(tmp_path / "model"), specs)
    run = load(str(tmp_path / "model"))
    assert run(tensor(q), table)[0].shape == [*q.shape]
    with pytest.raises(ValueError, match="shape"):
        run(tensor(q[:, :1]), table)


@pytest.mark.parametrize("open_shapes", [False, pytest.param(True, marks=needs_paddle_3)])
def test_the_window_alone(rng, open_shapes):
    rope, x = RotaryEmbedding(12, rotary_start=4), sample(rng, (2, 5, 1, 8))
    with unfused():
        out = run_with_open_shapes(lambda q: rope(q)[0], x) if open_shapes else rope(tensor(x))[0]
    assert_close(tensor(np.array(out)), Rotation.by_base(np.arange(5), 8, "half").forward(x))


@pytest.mark.skipif(IS_OLD or not IS_3, reason="before 3.3, Paddle's own ops refuse them")
@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)])
def test_empty_tensors(shape):
    x, table = tensor(np.zeros(shape)), tensor(np.ones((shape[1], 1, 8)))
    with unfused():
        outputs = [
            RotaryEmbedding(8)(x, q_weight=tensor(np.ones(8)))[0],
            drop_in(x, sin=table[None], cos=table[None])[0],
            library.rms_norm_rope(x, table, table),
            masked_softmax_dropout(x, causal=True),
        ]
    assert [out.shape for out in outputs] == [list(shape)] * 4


class AfterProducts(paddle.nn.Layer):
    """oneDNN's passes lose a step after a float64 product, and overwrite a float32 one."""

    def __init__(self):
        super().__init__()
        self.rope = RotaryEmbedding(8)
        self.one = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))

    def forward(self, x, table):
        wide, angles = x.astype("float64"), table.astype("float64") * self.one.astype("float64")
        return (
            self.rope(wide, inverse=True)[0],
            library.apply_rotary_pos_emb(wide, None, angles, angles, 2, inverse=True)[0],
            library.apex.fused_apply_rotary_pos_emb(x, (table * self.one).unsqueeze(2)),
        )


@needs_paddle_3
def test_the_default_predictor_loses_and_overwrites_nothing(rng, tmp_path):
    x, table = sample(rng, (4, 4, 3, 8)), sample(rng, (4, 4, 8))
    inputs = [tensor(x), tensor(table)]
    with unfused():
        paddle.jit.save(AfterProducts(), str(tmp_path / "model"), inputs)
    rotations = [
        Rotation.by_base(-np.arange(4), 8, "half"),
        Rotation(table, -table, "half"),
        Rotation(np.cos(table), np.sin(table), "half"),
    ]
    for out, rotation in zip(predictor_of(tmp_path / "model")(*inputs), rotations, strict=True):
        assert_close(out, rotation.forward(x), noise=64)


class ReadAgain(AfterProducts):
    """It returns each input after a call has read it."""

    def forward(self, x, table):
        x, wide, angles = x * self.one, x.astype("float64"), table.astype("float64")
        outputs = (
            self.rope(x, q_weight=self.one.tile([8]))[0],
            masked_softmax_dropout(x, causal=True),
            library.apply_rotary_pos_emb(wide, None, angles, angles, 2, inverse=True)[0],
        )
        nothing = 0 * sum(out.astype("float32").sum() for out in outputs)
        return x + nothing, wide.astype("float32") + nothing, angles + nothing.astype("float64")


@needs_paddle_3
def test_nor_an_input(rng, tmp_path):
    x, table = sample(rng, (4, 4, 3, 8)), sample(rng, (4, 4, 8))
    inputs = [tensor(x), tensor(table)]
    with unfused():
        paddle.jit.save(ReadAgain(), str(tmp_path / "model"), inputs)
    for out, given in zip(predictor_of(tmp_path / "model")(*inputs), (x, x, table), strict=True):
        assert_close(out, given)


def test_a_row_with_no_key_is_zeros_and_has_no_gradient(rng):
    scores, g = sample(rng, (2, 2, 1, 6, 4))
    mask = np.where([[False] * 4, [True, False, True, True]], 0, -np.inf)
    expected, x = Softmax(scores, mask, causal=True), tensor(scores, grad=True)
    with unfused():
        out = masked_softmax_dropout(x, tensor(mask), causal=True)
    assert_close(out, expected.forward())
    assert ((values(out) == 0) == (expected.forward() == 0)).all()
    assert_close(gradients_of([out], [x], [tensor(g)])[0], expected.backward(g)[0])


def test_dropout(rng):
    scores, g = sample(rng, (2, 4, 4, 32, 32))
    x = tensor(scores, grad=True)
    with unfused():
        out = masked_softmax_dropout(x, p=0.25)
        assert_close(masked_softmax_dropout(x, p=0.25, training=False), Softmax(scores).forward())
    keeps = values(out) != 0
    assert keeps.mean() == pytest.approx(0.75, abs=0.02)
    expected = Softmax(scores, dropout=keeps / 0.75)
    assert_close(out, expected.forward())
    assert_close(gradients_of([out], [x], [tensor(g)])[0], expected.backward(g)[0])


@pytest.mark.skipif(not hasattr(paddle, "float8_e4m3fn"), reason="this Paddle has no float8")
def test_float8(rng, float8_values):
    x, (cos, sin) = sample(rng, (1, 5, 3, 8)), sample(rng, (2, 5, 8))
    tables, options = (tensor(cos[:, None]), tensor(sin[:, None])), {"scale": 300.0}
    with unfused():
        out = library.rms_norm_rope(tensor(x), *tables, out_dtype="float8_e4m3fn", **options)
        with pytest.raises(ValueError, match="out_dtype must not be float8"):
            library.rms_norm_rope(tensor(x, grad=True), *tables, out_dtype="float8_e4m3fn")
    expected = 300 * Rotation(cos, sin, "adjacent").forward(RmsNorm(1, 1e-6).forward(x))
    assert np.abs(expected).max() > 448
    np.testing.assert_allclose(float8_values(out), expected.clip(-448, 448), 2**-4 + 1e-5, 2**-9)


def test_constants_get_no_gradient_and_say_so(rng):
    q, table = tensor(sample(rng, (1, 3, 2, 4)), grad=True), tensor(sample(rng, (3, 4)), grad=True)
    with unfused(), pytest.warns(UserWarning, match="will get no gradient"):
        drop_in(q, sin=table, cos=table)[0].sum().backward()
    assert q.grad is not None
    assert table.grad is None


def test_writes_in_place_are_refused_before_they_write(rng):
    x, rope = sample(rng, (1, 2, 1, 4)), RotaryEmbedding(4)
    q, caches = tensor(x), [tensor(np.zeros((1, 2, 1, 4))) for _ in "kv"]
    with unfused():
        with pytest.raises(NotImplementedError, match=r"rotate_ cannot run inside unfused"):
            rope.rotate_(q)
        with pytest.raises(NotImplementedError, match=r"append_kv cannot run inside unfused"):
            rope.append_kv(q, q, q, *caches, tensor([0, 1], "int64"), 0)
    assert (values(q) == x).all()
    assert not any(values(cache).any() for cache in caches)


@needs_rules
def test_distributed_tensors_are_refused(rng):
    mesh, q = paddle.distributed.ProcessMesh([0]), tensor(sample(rng, (2, 4, 3, 8)))
    k = paddle.distributed.shard_tensor(q.clone(), mesh, [paddle.distributed.Shard(1)])
    with unfused(), pytest.raises(NotImplementedError, match="k must not be distributed"):
        RotaryEmbedding(8)(q, k)
