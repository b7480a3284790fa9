"""apply_rotary_pos_emb and fused_partial_rope."""

import itertools

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import apply_rotary_pos_emb, fused_partial_rope
from fused_rope_paddle._ops.dispatch import SCHEMAS, Op
from tests.support.helpers import (
    DTYPES,
    assert_close,
    gradients_of,
    needs_paddle_3,
    sample,
    tensor,
    transposed_view,
    values,
)
from tests.support.oracle import Applied, Rotation

PAIRINGS = ["half", "adjacent", "adjacent_to_half"]
SWAP = [0, 2, 1, 3]


def check(rng, q, k, table, dim, dtype="float32", table_dtype=None, make=tensor, **options):
    """Values and gradients: with none wanted, with the operands', and with the tables' too."""
    table_dtype = table_dtype or dtype
    data, incoming = ([sample(rng, x, dtype) for x in (q, k) if x] for _ in "xg")
    tables = sample(rng, (2, *table), table_dtype)
    oracle = Applied(*(x if dim is None else np.expand_dims(x, dim) for x in tables), **options)
    of_tables = sum(map(oracle.table_gradients, data, incoming)).reshape(tables.shape)
    expected = [*map(oracle.backward, incoming), *of_tables]
    for wanted in (0, len(data), len(data) + 2):
        operands = [make(x, dtype=dtype, grad=wanted > 0) for x in data]
        cos, sin = (tensor(x, table_dtype, grad=wanted > len(data)) for x in tables)
        outputs = apply_rotary_pos_emb(*(*operands, None)[:2], cos, sin, dim, **options)
        assert (outputs[1] is None) == (k is None)
        for out, x in zip(outputs, data, strict=False):
            assert out.dtype == operands[0].dtype
            assert_close(out, oracle.forward(x))
        if wanted:
            leaves, arriving = (
                [*operands, cos, sin][:wanted],
                [make(g, dtype=dtype) for g in incoming],
            )
            gradients = gradients_of(outputs[: len(data)], leaves, arriving)
            for gradient, leaf, value in zip(gradients, leaves, expected, strict=False):
                assert gradient.dtype == leaf.dtype
                assert_close(gradient, value, noise=32)


# q, k, the tables' leading dimensions, and unsqueeze_dim.
SHAPES = {
    "bhsd": ((2, 5, 7), (2, 3, 7), (2, 7), 1),
    "bhsd, shared": ((2, 5, 7), (2, 5, 7), (1, 7), 1),
    "bhsd, no batch": ((2, 5, 7), (2, 1, 7), (7,), None),
    "bshd": ((2, 7, 5), (2, 7, 3), (2, 7), 2),
    "bshd, shared": ((3, 7, 5), None, (7,), -2),
    "sbhd": ((7, 2, 5), (7, 2, 1), (7, 1, 1), None),
    "tower": ((9, 4), (9, 4), (9,), -2),
    "tower, heads first": ((4, 9), (2, 9), (9,), 0),
    "per head": ((3, 7, 4), (3, 7, 4), (7, 4), None),
    "per head and batch": ((3, 7, 4), (3, 7, 4), (3, 7, 4), None),
    "per head, tower": ((9, 4), None, (9, 4), None),
    "per batch alone": ((3, 7, 4), (3, 7, 2), (3, 1, 1), None),
    "one row": ((3, 7, 4), (3, 7, 2), (), None),
    "decoding": ((3, 5, 1), (3, 1, 1), (3, 1), 1),
}


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_way_to_broadcast(device, rng, shape, pairing):
    q, k, table, dim = SHAPES[shape]
    check(rng, (*q, 32), k and (*k, 32), (*table, 32), dim, "bfloat16", pairing=pairing)


@pytest.mark.parametrize("per_pair", [False, True])
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(
    ("dtype", "table_dtype"), [*zip(DTYPES, DTYPES, strict=True), ("bfloat16", "float32")]
)
@pytest.mark.parametrize(
    ("head_dim", "start", "width"),
    [(128, 0, 128), (192, 128, 64), (88, 8, 48), (24, 4, 8), (11, 3, 6), (1100, 0, 1088)],
)
def test_windows(device, rng, head_dim, start, width, dtype, table_dtype, pairing, per_pair):
    q, k, table = (2, 5, 3, head_dim), (2, 2, 3, head_dim), (1, 3, width // (1 + per_pair))
    options = {"pairing": pairing, "per_pair": per_pair, "inverse": start > 0}
    check(rng, q, k, table, 1, dtype, table_dtype, rotary_start=start, **options)


@pytest.mark.parametrize("table", [(2, 6), (3, 2, 6)], ids=str)
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_transposed_views(device, rng, order, table):
    def make(x, **options):
        return transposed_view(x, list(order), **options)

    check(rng, (3, 2, 6, 16), (3, 2, 6, 16), (*table, 16), None, "float16", make=make)


@pytest.mark.parametrize(
    ("q", "table"),
    [((4, 300, 8), (1, 300, 1)), ((40, 70, 9), (1, 1, 1)), ((2, 9000, 1), (2, 9000, 1))],
    ids=["several lanes", "several blocks", "no sharing"],
)
def test_sums_over_many_heads(device, rng, q, table):
    check(rng, (*q, 64), (*q, 64), (*table, 64), None)


def test_table_gradients_have_the_same_bits_every_time(device, rng):
    x, tables = tensor(sample(rng, (8, 16, 200, 64))), sample(rng, (2, 1, 200, 64))

    def run():
        cos, sin = (tensor(table, grad=True) for table in tables)
        out, _ = apply_rotary_pos_emb(x, None, cos, sin)
        return b"".join(g.numpy().tobytes() for g in gradients_of([out], [cos, sin], [x]))

    assert len({run() for _ in range(4)}) == 1


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("shape", [(2, 6, 4, 16), (2, 1, 4, 16), (2, 6, 1, 16)], ids=str)
def test_a_transposed_view_and_its_gradient_go_back_without_a_copy(device, rng, shape, learned):
    x, table = sample(rng, shape), tensor(sample(rng, (2, shape[1], 16)), grad=learned)
    q = transposed_view(x.transpose(SWAP), SWAP, grad=True)
    with paddle.no_grad():
        assert apply_rotary_pos_emb(q, None, table, table)[0].transpose(SWAP).is_contiguous()
    out, _ = apply_rotary_pos_emb(q, None, table, table)
    assert out.transpose(SWAP).is_contiguous()

    arrived = []
    q.register_hook(lambda gradient: arrived.append(gradient.transpose(SWAP).is_contiguous()))
    out.backward(tensor(x.transpose(SWAP)))
    assert arrived == [True]


def saved_by(call):
    saved = []
    with paddle.autograd.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call()
    return [x.data_ptr() for x in saved]


@pytest.mark.parametrize("learned", [False, True])
def test_q_and_k_are_saved_only_for_the_tables_sake_and_nothing_is_copied(device, rng, learned):
    q, k = (transposed_view(sample(rng, (2, 4, 6, 16)), SWAP, grad=True) for _ in "qk")
    cos, sin = (tensor(sample(rng, (2, 6, 16)))[..., 8:] for _ in "cs")
    cos.stop_gradient = not learned
    saved = saved_by(lambda: apply_rotary_pos_emb(q, k, cos, sin, per_pair=True))
    assert sorted(saved) == sorted(x.data_ptr() for x in [cos, sin] + [q, k] * learned)


def test_learned_frequencies_get_the_gradient_of_the_unfused_code(rng):
    x, g = (tensor(each) for each in sample(rng, (2, 2, 3, 5, 8)))
    start, gradients = sample(rng, 4), []
    for fused in (True, False):
        learned = tensor(start, grad=True)
        angles = (paddle.arange(5.0).astype("float32")[:, None] * learned).tile([1, 1, 2])
        turned = paddle.concat([-x[..., 4:], x[..., :4]], axis=-1)
        out = x * angles.cos() + turned * angles.sin()
        out = apply_rotary_pos_emb(x, None, angles.cos(), angles.sin())[0] if fused else out
        gradients += paddle.grad([out], [learned], [g])
    assert_close(gradients[0], values(gradients[1]), noise=64)


@pytest.mark.parametrize(("q", "k"), [((0, 3, 4), (0, 2, 4)), ((2, 0, 4), (2, 3, 4))], ids=str)
def test_empty_operands(device, rng, q, k):
    operands = [tensor(sample(rng, (*x, 8)), grad=True) for x in (q, k)]
    tables = [tensor(x, grad=True) for x in sample(rng, (2, 1, 4, 8))]
    outputs, g = apply_rotary_pos_emb(*operands, *tables), sample(rng, (*k, 8))
    oracle = Applied(*(values(x)[:, None] for x in tables))
    assert outputs[0].shape == operands[0].shape
    assert_close(outputs[1], oracle.forward(values(operands[1])))
    if g.size:
        (of_cos,) = gradients_of([outputs[1]], tables[:1], [tensor(g)])
        assert_close(of_cos, oracle.table_gradients(values(operands[1]), g)[0, :, 0])


class Attention(paddle.nn.Layer):
    def forward(self, x, cos, sin):
        q, _ = apply_rotary_pos_emb(x.transpose(SWAP), None, cos, sin)
        return fused_partial_rope(q.transpose(SWAP), cos[:, :, None, :4], sin[:, :, None, :4])


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("full_graph", [pytest.param(True, marks=needs_paddle_3), False])
def test_static_programs_give_the_same_values(rng, full_graph, learned):
    specs = [InputSpec([None] * 4), *[InputSpec([None] * 3, stop_gradient=not learned)] * 2]
    static = paddle.jit.to_static(Attention(), specs if full_graph else None, full_graph=full_graph)
    for seq in (3, 5, 7):
        (x, g), tables, results = sample(rng, (2, 2, seq, 4, 8)), sample(rng, (2, 2, seq, 8)), []
        for model in (static, Attention()):
            inputs = [tensor(x, grad=True), *(tensor(table, grad=learned) for table in tables)]
            out = model(*inputs)
            out.backward(tensor(g))
            results.append([out, *(given.grad for given in inputs[: 1 + 2 * learned])])
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, values(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "width"), [(192, 64), (64, 64), (7, 2)])
def test_fused_partial_rope(device, rng, dtype, head_dim, width):
    x, g = sample(rng, (2, 2, 5, 3, head_dim), dtype)
    cos, sin = sample(rng, (2, 1, 5, 1, width), dtype)
    leaf = tensor(x, dtype, grad=True)
    out = fused_partial_rope(leaf, tensor(cos, dtype), tensor(sin, dtype))
    start = head_dim - width
    halves = np.concatenate([x[..., :start], x[..., start::2], x[..., start + 1 :: 2]], axis=-1)
    assert_close(out, Rotation(cos[0, :, 0], sin[0, :, 0], "half", start).forward(halves))
    (gradient,) = gradients_of([out], [leaf], [tensor(g, dtype)])
    assert_close(gradient, Applied(cos, sin, "adjacent_to_half", rotary_start=start).backward(g))


@pytest.mark.parametrize(
    ("k", "table", "options", "message"),
    [
        ((2, 2, 5, 8), (2, 5, 8), {"unsqueeze_dim": 2}, r"with unsqueeze_dim = 2, must broadcast"),
        ((2, 2, 5, 8), (4, 5, 8), {"unsqueeze_dim": None}, "must broadcast to k's shape"),
        ((2, 2, 5, 8), (1, 2, 5, 8), {}, "must broadcast to q's shape"),
        ((1, 2, 5, 8), (1, 5, 8), {}, "k must have q's shape"),
        ((2, 2, 5, 8), (2, 5, 6), {"per_pair": True}, "twice as wide .* at most 8"),
        (
            (2, 2, 5, 8),
            (2, 5, 8),
            {"rotary_start": 2},
            "sin and cos must have a width of at most 6",
        ),
        ((2, 2, 5, 8), (2, 5, 3), {}, "sin and cos must have an even width"),
    ],
)
def test_bad_shapes(rng, k, table, options, message):
    q, k, table = (tensor(sample(rng, shape)) for shape in ((2, 4, 5, 8), k, table))
    with pytest.raises(ValueError, match=message):
        apply_rotary_pos_emb(q, k, table, table, **options)


def test_no_table_is_learned_under_no_grad(rng, monkeypatch):
    called, call = [], Op.__call__
    monkeypatch.setattr(Op, "__call__", lambda op, *x: called.append(op.schema) or call(op, *x))
    x, (cos, sin) = sample(rng, (2, 5, 3, 8)), sample(rng, (2, 1, 5, 1, 8))
    inputs = [tensor(each, grad=True) for each in (x, cos, sin)]
    with paddle.no_grad():
        out = fused_partial_rope(*inputs)
    fused_partial_rope(*inputs)
    assert called == [SCHEMAS["fused_rope_apply_q"], SCHEMAS["fused_rope_apply_q_learned"]]
    assert_close(out, Applied(cos, sin, "adjacent_to_half").forward(x))
