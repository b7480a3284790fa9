"""Values and gradients of the drop-in."""

import inspect

import numpy as np
import paddle
import pytest
from paddle.incubate.nn.functional import fused_rotary_position_embedding as built_in

from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import (
    DTYPES,
    PAIRINGS,
    assert_close,
    gradients_of,
    sample,
    tensor,
    values,
)
from tests.support.oracle import Rotation

pytestmark = pytest.mark.usefixtures("device")


def check(rng, rotation, shape, heads, dtype="float32", time_major=False, **options):
    """Compares outputs with and without autograd, and gradients. `heads` may hold None."""
    batch, seq, head_dim = shape

    def lay_out(x):
        return x.swapaxes(0, 1) if time_major else x

    def draw():
        return {
            i: sample(rng, (batch, seq, count, head_dim), dtype)
            for i, count in enumerate(heads)
            if count is not None
        }

    options |= {"time_major": time_major, "use_neox_rotary_style": rotation.pairing == "adjacent"}
    data, incoming = draw(), draw()
    for grad in (False, True):
        inputs = {i: tensor(lay_out(x), dtype, grad=grad) for i, x in data.items()}
        outputs = rope(*map(inputs.get, range(3)), **options)
        assert [out is not None for out in outputs] == [i in data for i in range(3)]
        for i, x in data.items():
            assert outputs[i].dtype == inputs[i].dtype
            assert outputs[i].stop_gradient != grad
            assert_close(outputs[i], lay_out(rotation.forward(x)), noise=64)
            np.testing.assert_array_equal(values(inputs[i]), lay_out(x))
    gradients = gradients_of(
        [outputs[i] for i in data],
        inputs.values(),
        [tensor(lay_out(g), dtype) for g in incoming.values()],
    )
    for actual, g in zip(gradients, incoming.values(), strict=True):
        assert_close(actual, lay_out(rotation.backward(g)), noise=64)


def random_tables(rng, shape, dtype="float32"):
    """Tables whose two entries for a pair differ, and the arguments that pass them."""
    cos, sin = sample(rng, (2, *shape), dtype)
    return cos, sin, {"cos": tensor(cos, dtype), "sin": tensor(sin, dtype)}


def test_signature_is_the_built_ins():
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = described(built_in)
    assert described(rope)[: len(theirs)] == theirs  # Paddle 2.6 lacks the last ones.


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("source", ["tables", "base"])
def test_every_dtype_pairing_and_layout(rng, source, dtype, pairing, time_major):
    if source == "tables":
        cos, sin, options = random_tables(rng, (7, 64), dtype)
        rotation = Rotation(cos, sin, pairing)
    else:
        options = {"rotary_emb_base": 500.5}
        rotation = Rotation.by_base(np.arange(7), 64, pairing, 500.5)
    check(rng, rotation, (3, 7, 64), (5, 2, 1), dtype, time_major, **options)


@pytest.mark.parametrize(
    "heads", [(1,), (4, 4), (3, None, 2), (2, 5, 3), (71, 8), (130, 1, 1)], ids=str
)
def test_each_operand_has_its_own_heads(rng, heads):
    check(rng, Rotation.by_base(np.arange(5), 128, "half"), (2, 5, 128), heads, "bfloat16")


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("head_dim", [2, 4, 6, 10, 24, 72, 80, 96, 130, 256, 1040, 8194])
def test_any_even_head_dim(rng, head_dim, dtype, pairing):
    cos, sin, tables = random_tables(rng, (3, head_dim), dtype)
    check(rng, Rotation(cos, sin, pairing), (2, 3, head_dim), (3, 1), dtype, **tables)
    check(rng, Rotation.by_base(np.arange(3), head_dim, pairing), (2, 3, head_dim), (3, 1), dtype)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(
    ("head_dim", "width"), [(128, 64), (80, 32), (72, 64), (88, 64), (64, 2), (80, 20), (7, 4)]
)
def test_narrow_tables_rotate_the_leading_elements(rng, head_dim, width, pairing):
    cos, sin, tables = random_tables(rng, (5, width), "bfloat16")
    check(rng, Rotation(cos, sin, pairing), (2, 5, head_dim), (3, 2), "bfloat16", **tables)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("shape", [(9, 16), (1, 5, 1, 16), (1, 9, 1, 16), (3, 5, 1, 16)], ids=str)
def test_table_shapes(rng, shape, time_major):
    cos, sin, tables = random_tables(rng, shape)
    cos, sin = (x.reshape(-1, shape[-3 if len(shape) == 4 else 0], 16)[:, :5] for x in (cos, sin))
    check(rng, Rotation(cos, sin, "half"), (3, 5, 16), (2, 1), time_major=time_major, **tables)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("head_dim", [6, 24, 128])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float32_tables_keep_their_precision(rng, dtype, head_dim, pairing):
    cos, sin, tables = random_tables(rng, (5, head_dim))
    check(rng, Rotation(cos, sin, pairing), (2, 5, head_dim), (3, 2), dtype, **tables)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("id_dtype", ["int32", "int64"])
@pytest.mark.parametrize("id_shape", [(6,), (1, 6), (3, 6)], ids=str)
def test_position_ids(rng, id_shape, id_dtype, time_major):
    ids = rng.integers(0, 4, id_shape)  # The tables are shorter than the sequence.
    cos, sin, tables = random_tables(rng, (4, 32))
    options = {"time_major": time_major, "position_ids": tensor(ids, id_dtype)}
    check(rng, Rotation(cos[ids], sin[ids], "adjacent"), (3, 6, 32), (2, 1), **tables, **options)

    ids = rng.integers(-1000, 1000, id_shape)
    options["position_ids"] = tensor(ids, id_dtype)
    check(rng, Rotation.by_base(ids, 32, "half"), (3, 6, 32), (2, 1), **options)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("base", [10000.0, 500000.0, 1000000.1])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 5e-8)])
def test_far_positions_are_accurate(rng, dtype, tolerance, base, pairing):
    ids = np.array([131_071, 10_000_000])
    x = sample(rng, (1, 2, 4, 128), dtype)
    out, _, _ = rope(
        tensor(x, dtype),
        position_ids=tensor(ids, "int64"),
        use_neox_rotary_style=pairing == "adjacent",
        rotary_emb_base=base,
    )
    expected = Rotation.by_base(ids, 128, pairing, base).forward(x)
    np.testing.assert_allclose(values(out), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "heads"),
    [((0, 5, 8), (2, 1)), ((2, 0, 8), (2, 1)), ((2, 5, 8), (0, 1)), ((2, 5, 8), (2, 0, 1))],
    ids=str,
)
def test_empty_tensors(rng, shape, heads):
    batch, seq, _ = shape
    data = [sample(rng, (batch, seq, count, 8)) for count in heads]
    cos, sin, tables = random_tables(rng, (seq, 8))
    ids = np.broadcast_to(np.arange(seq), (batch, seq))
    for grad in (False, True):
        inputs = [tensor(x, grad=grad) for x in data]
        outputs = rope(*inputs, position_ids=tensor(ids, "int64"), **tables)
        for out, x in zip(outputs, data, strict=False):
            assert_close(out, Rotation(cos, sin, "adjacent").forward(x))
    if paddle.version.major == "2" and batch * seq == 0:
        pytest.skip("Paddle 2.6 drops empty gradients before an op sees them")
    gradients = gradients_of(outputs[: len(data)], inputs, [tensor(x) for x in data])
    for gradient, x in zip(gradients, data, strict=True):
        assert_close(gradient, Rotation(cos, sin, "adjacent").backward(x))


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(("batch", "seq"), [(70_001, 2), (2, 70_001)])
def test_more_than_65535_in_either_dimension(rng, batch, seq, time_major):
    rotation = Rotation.by_base(np.arange(seq), 4, "half")
    check(rng, rotation, (batch, seq, 4), (1, 1), time_major=time_major)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_stay_in_their_pair(rng, dtype):
    x = sample(rng, (1, 2, 2, 32), dtype)
    x[0, 1, 0, 3], x[0, 1, 1, 20] = np.nan, np.inf
    out = rope(tensor(x, dtype), use_neox_rotary_style=False)[0]
    assert np.argwhere(~np.isfinite(values(out)))[:, 2:].tolist() == [
        [0, 3],
        [0, 19],
        [1, 4],
        [1, 20],
    ]


def test_no_grad_records_nothing(rng):
    with paddle.no_grad():
        assert rope(tensor(sample(rng, (1, 2, 2, 8)), grad=True))[0].stop_gradient
