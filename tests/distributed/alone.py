"""Runs as one rank of eight whose peers do not exist, so that any collective raises."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from fused_rope_paddle import RotaryEmbedding, SelfMultiheadAttention, apex, packed_positions
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.distributed import position_cases
from tests.distributed.apply_cases import BOTH, check_apply, check_apply_without_traffic
from tests.distributed.cases import assert_shard, check, check_without_traffic, shard
from tests.distributed.norm_cases import check_norm_ops, check_qk_norm
from tests.distributed.softmax_cases import check_softmax, check_softmax_without_traffic
from tests.support.cache_step import Step
from tests.support.catalogue import CATALOGUE, each_op
from tests.support.helpers import sample, tensor, values
from tests.support.oracle import Rotation, frequencies

LINE = dist.ProcessMesh(np.arange(8))
GRID = dist.ProcessMesh(np.arange(8).reshape(2, 4))
CUBE = dist.ProcessMesh(np.arange(8).reshape(2, 2, 2))
# The 3-D mesh is slow, and shows little on rank 7, whose index is the same on every axis.
MESHES = [LINE, GRID] if dist.get_rank() == 7 else [LINE, GRID, CUBE]
BY_SEQUENCE = [dist.Shard(1)]
ROTATION = Rotation.by_base(np.arange(16), 8, "adjacent")


def test_control_communication_raises():
    with pytest.raises(RuntimeError, match="PADDLE_TRAINER_ENDPOINTS"):
        check(LINE, ["d"], expected=["-"])


@pytest.mark.parametrize("mesh", MESHES, ids=lambda mesh: f"{mesh.ndim}-D")
def test_nothing_is_sent(mesh):
    assert check_without_traffic(mesh) > 100
    check_norm_ops(mesh, has_peers=False)
    check_softmax_without_traffic(mesh, has_peers=False)


def test_nor_for_tables_that_broadcast():
    # A mesh for each of the ranks that run this. On the 1-D mesh, the last has uneven shards.
    check_apply_without_traffic(LINE if dist.get_rank() == 7 else GRID, has_peers=False)


def test_control_learned_tables_gather_heads_that_k_cannot_share():
    options = {"has_peers": False, "learned": BOTH, "heads": (8, 1), "expected": ["-", "-"]}
    with pytest.raises(RuntimeError, match="PADDLE_TRAINER_ENDPOINTS"):
        check_apply(LINE, ["h", "-"], **options)


@pytest.mark.parametrize("by_tables", [False, True])
def test_control_a_norm_across_heads_gathers_them(by_tables):
    with pytest.raises(RuntimeError, match="PADDLE_TRAINER_ENDPOINTS"):
        check_qk_norm(LINE, "h", 8, has_peers=False, by_tables=by_tables, size=64)


def test_append_kv_refuses_a_distributed_input(rng):
    q, *others = Step(rng).inputs()
    with pytest.raises(ValueError, match="q must not be distributed"):
        RotaryEmbedding(32).append_kv(shard(values(q), LINE, [dist.Replicate()]), *others)


def test_nor_for_sharded_ids():
    position_cases.check_sharded_ids_without_traffic(GRID)


@pytest.mark.parametrize("tokens", [16, 15])
def test_nor_for_the_sharded_ids_of_a_packed_image(rng, tokens):
    x, ids = sample(rng, (tokens, 2, 8)), sample(rng, (2, tokens))
    angles = np.concatenate([np.outer(axis, frequencies(1e4, 4)) for axis in ids], axis=-1)
    rope, where = RotaryEmbedding.axial([4, 4], layout="thd"), [dist.Shard(0)]
    out, _ = rope(shard(x, LINE, where), None, shard(ids, LINE, BY_SEQUENCE))
    assert_shard(out, Rotation.by_angles(angles, "half").forward(x), LINE, where)


@pytest.mark.parametrize("distributed", [False, True])
def test_nor_for_an_offset_that_is_a_float_tensor(rng, distributed):
    x = sample(rng, (2, 15, 2, 8))
    start = shard(2.5, LINE, [dist.Replicate()]) if distributed else tensor(2.5)
    out, _ = RotaryEmbedding(8)(shard(x, LINE, BY_SEQUENCE), None, start)
    assert start.is_dist() == distributed
    assert_shard(
        out, Rotation.by_base(np.arange(15) + 2.5, 8, "half").forward(x), LINE, BY_SEQUENCE
    )


@pytest.mark.parametrize("check", [position_cases.check_layer, position_cases.check_split_qkv])
@pytest.mark.parametrize("kind", position_cases.SCALINGS)
def test_control_without_seq_len_the_highest_id_is_sent(kind, check):
    with pytest.raises(RuntimeError, match="PADDLE_TRAINER_ENDPOINTS"):
        check(LINE, "s", kind, seq_len=None)


@pytest.mark.parametrize("dim", [0, 1])
@each_op
def test_every_op_stays_sharded(rng, name, dim):
    """Also with a gradient of None for an output, which Paddle's own handling would crash on."""
    entry, where = CATALOGUE[name], [dist.Replicate(), dist.Shard(dim), dist.Replicate()]
    arrays = entry.draw(rng)
    for arrives in (True, False):
        plain, inputs = entry.tensors(arrays, grad=True), entry.tensors(arrays)
        for i, shape in enumerate(entry.variables):
            if shape == entry.variables[0]:
                inputs[i] = shard(arrays[i], CUBE, where, grad=True)
        outputs = entry.call(*inputs)
        for out, expected in zip(outputs, entry.formula(*arrays), strict=True):
            assert_shard(out, expected, CUBE, where)
        g = sample(rng, outputs[0].shape) * arrives
        entry.call(*plain)[0].backward(tensor(g))
        arriving = shard(g, CUBE, where)
        Replacing.apply(outputs[0], lambda x=arriving if arrives else None: x).backward(arriving)
        assert_shard(inputs[0].grad, values(plain[0].grad), CUBE, where)


class Replacing(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, get_gradient):
        ctx.get_gradient = get_gradient
        return x.clone()

    @staticmethod
    def backward(ctx, _):
        return ctx.get_gradient()


@each_op
def test_a_plain_call_whose_output_meets_a_distributed_tensor(rng, name):
    entry, everywhere = CATALOGUE[name], [dist.Replicate()]
    arrays = entry.draw(rng)
    inputs = entry.tensors(arrays, grad=True)
    outputs = entry.call(*inputs)
    incoming = [sample(rng, out.shape) for out in outputs]
    products = [out * shard(g, LINE, everywhere) for out, g in zip(outputs, incoming, strict=True)]
    paddle.autograd.backward(products)
    entry.check_gradients(rng, [x.grad for x in inputs[: len(entry.variables)]], arrays, incoming)


def test_control_sharded_keys_are_gathered():
    with pytest.raises(RuntimeError, match="PADDLE_TRAINER_ENDPOINTS"):
        check_softmax(LINE, "k", "b11k", has_peers=False)


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_softmax_under_recompute(reentrant):
    from paddle.distributed.fleet.utils import recompute

    def again(function, *inputs):
        return recompute(function, *inputs, use_reentrant=reentrant)

    check_softmax(GRID, "bq", "b11k", has_peers=False, mask_dtype="bool", through=again)


@pytest.mark.parametrize("rope", [None, RotaryEmbedding(8), RotaryEmbedding(8, layout="bhsd")])
def test_attention_sharded_by_batch(rng, rope):
    layer, where = SelfMultiheadAttention(16, 2, dropout=0.25, rope=rope), [dist.Shard(0)]
    x, mask = sample(rng, (8, 5, 16)), tensor(rng.random((8, 5)) > 0.3, "bool")
    paddle.seed(0)
    whole = layer(tensor(x), mask, causal=True)
    paddle.seed(0)
    assert_shard(layer(shard(x, LINE, where), mask, causal=True), values(whole), LINE, where)


@pytest.mark.parametrize(
    ("mesh", "where", "seq"),
    [
        (GRID, [dist.Shard(1, shard_order=1), dist.Shard(1, shard_order=0)], 16),
        (GRID, [dist.Shard(1), dist.Shard(1)], 31),
        (GRID, [dist.Shard(1, split_factor=2), dist.Replicate()], 16),
        (LINE, BY_SEQUENCE, 7),
    ],
    ids=["reversed axes", "uneven on two axes", "interleaved", "an empty shard"],
)
def test_unusual_shardings_of_the_sequence(rng, mesh, where, seq):
    x, rotation = sample(rng, (2, seq, 2, 8)), Rotation.by_base(np.arange(seq), 8, "adjacent")
    q = shard(x, mesh, where, grad=True)
    out = rope(q)[0]
    assert_shard(out, rotation.forward(x), mesh, where)
    out.backward(shard(x, mesh, where))
    assert_shard(q.grad, rotation.backward(x), mesh, where)


def test_an_empty_shard_among_several_outputs(rng):
    check(LINE, ["h", "h"], heads=(8, 7))
    q = shard(sample(rng, (2, 7, 2, 8)), LINE, BY_SEQUENCE, grad=True)
    with pytest.raises(NotImplementedError, match="a hook on an output with an empty shard"):
        rope(q, q)[0].register_hook(print)


def test_v_without_k_and_ids_that_are_sharded_already(rng):
    x, ids = sample(rng, (2, 16, 2, 8)), rng.integers(0, 99, (2, 16))
    q, v = (shard(x, LINE, BY_SEQUENCE, grad=True) for _ in range(2))
    _, k_out, v_out = rope(q, v=v, position_ids=shard(ids, LINE, BY_SEQUENCE, "int64"))
    assert k_out is None
    v_out.backward(shard(x, LINE, BY_SEQUENCE))
    rotation = Rotation.by_base(ids, 8, "adjacent")
    assert_shard(v_out, rotation.forward(x), LINE, BY_SEQUENCE)
    assert_shard(v.grad, rotation.backward(x), LINE, BY_SEQUENCE)


def test_a_plain_k_stays_plain(rng):
    x = sample(rng, (2, 16, 2, 8))
    k = tensor(x)
    _, k_out, _ = rope(shard(x, LINE, BY_SEQUENCE, grad=True), k)
    assert not k.is_dist()
    assert k.stop_gradient
    assert_shard(k_out, ROTATION.forward(x), LINE, BY_SEQUENCE)


def test_a_second_derivative(rng):
    x = sample(rng, (2, 16, 2, 8))
    q = shard(x, LINE, BY_SEQUENCE, grad=True)
    out = rope(q)[0]
    (first,) = paddle.grad([out * out], [q], create_graph=True)
    (second,) = paddle.grad([first], [q])
    # The sum of squares does not change under a rotation.
    assert_shard(first, 2 * x, LINE, BY_SEQUENCE)
    assert_shard(second, np.full_like(x, 2), LINE, BY_SEQUENCE)


def test_a_third_derivative_is_refused(rng):
    q = shard(sample(rng, (2, 16, 2, 8)), LINE, BY_SEQUENCE, grad=True)
    out = rope(q)[0]
    (first,) = paddle.grad([out * out], [q], create_graph=True)
    with pytest.raises(Exception, match="no third derivative"):
        paddle.grad([first * q], [q], create_graph=True)


def test_with_several_outputs_hooks_work_and_what_would_crash_raises(rng):
    x = sample(rng, (2, 16, 2, 8))
    q, k, g = (shard(x, LINE, BY_SEQUENCE, grad=True) for _ in range(3))
    out = rope(q, k)[1]
    out.register_hook(lambda gradient: gradient + gradient)
    out.backward(g, retain_graph=True)
    assert_shard(k.grad, 2 * ROTATION.backward(x), LINE, BY_SEQUENCE)
    with pytest.raises(Exception, match="a second backward needs a call with one output"):
        out.backward(g)
    with pytest.raises(Exception, match="create_graph needs a call with one output"):
        paddle.grad([rope(q, k)[0]], [q], create_graph=True)


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("seq", [16, 7], ids=["even", "an empty shard"])
def test_paddle_grad_with_an_unused_output(rng, seq, used):
    x, g = sample(rng, (2, 2, seq, 2, 8))
    inputs = [shard(x, LINE, BY_SEQUENCE, grad=True) for _ in range(2)]
    gradients = paddle.grad([rope(*inputs)[used]], inputs, [shard(g, LINE, BY_SEQUENCE)])
    expected = Rotation.by_base(np.arange(seq), 8, "adjacent").backward(g)
    for i, gradient in enumerate(gradients):
        assert_shard(gradient, expected * (i == used), LINE, BY_SEQUENCE)


def test_recompute(rng):
    from paddle.distributed.fleet.utils import recompute

    x = sample(rng, (2, 16, 2, 8))
    q = shard(x, LINE, BY_SEQUENCE, grad=True)
    out = recompute(lambda q: rope(q, q)[1], q, use_reentrant=False)
    out.backward(shard(x, LINE, BY_SEQUENCE))
    assert_shard(q.grad, ROTATION.backward(x), LINE, BY_SEQUENCE)


@pytest.mark.parametrize(
    ("q_where", "k_where", "message"),
    [
        ([dist.Shard(3)], [dist.Shard(3)], "q must be neither partial nor sharded along head_dim"),
        (BY_SEQUENCE, [dist.Replicate()], "k must be sharded like q"),
        (BY_SEQUENCE, None, "k must be distributed"),
    ],
)
def test_in_place_refuses_what_would_be_resharded(rng, q_where, k_where, message):
    x = sample(rng, (2, 16, 2, 8))
    q, k = shard(x, LINE, q_where), shard(x, LINE, k_where) if k_where else tensor(x)
    with pytest.raises(ValueError, match=message):
        RotaryEmbedding(8).rotate_(q, k)
    assert_shard(q, x, LINE, q_where)


def test_in_place_with_an_unused_k(rng):
    x, where = sample(rng, (2, 16, 4, 8)), [dist.Shard(1), dist.Shard(2)]
    leaves = [shard(x, GRID, where, grad=True) for _ in range(2)]
    q, _ = RotaryEmbedding(8, pairing="adjacent").rotate_(*(leaf.clone() for leaf in leaves))
    q.backward(shard(x, GRID, where))
    assert_shard(leaves[0].grad, ROTATION.backward(x), GRID, where)
    assert not values(leaves[1].grad._local_value()).any()


@pytest.mark.parametrize("transpose_output_memory", [False, True])
def test_apex(rng, transpose_output_memory):
    x, angles = sample(rng, (2, 16, 2, 8)), sample(rng, (16, 8))
    t, where = x.swapaxes(0, 1), [dist.Shard(0)]
    freqs = tensor(angles[:, None, None])
    out = apex.fused_apply_rotary_pos_emb(shard(t, LINE, where), freqs, transpose_output_memory)
    expected = Rotation(np.cos(angles), np.sin(angles), "half").forward(x)
    assert_shard(out, expected.swapaxes(0, 1), LINE, where)
    assert not freqs.is_dist()


def test_packed_positions_of_replicated_bounds():
    positions = packed_positions(shard(np.array([0, 2, 5]), LINE, [dist.Replicate()], "int32"), 6)
    assert positions._local_value().tolist() == [0, 1, 0, 1, 2, 0]


def test_shapes_are_checked_whole(rng):
    q = shard(sample(rng, (2, 16, 2, 8)), LINE, BY_SEQUENCE)
    table = tensor(sample(rng, (15, 8)))
    with pytest.raises(ValueError, match="sin and cos must have at least 16 rows"):
        rope(q, sin=table, cos=table)


@pytest.mark.parametrize("traced_before", [False, True])
@pytest.mark.parametrize("full_graph", [True, False])
def test_jit_to_static_refuses_what_it_would_get_wrong(rng, full_graph, traced_before):
    def model(q):
        return rope(q * 2)[0]

    x = sample(rng, (2 + traced_before, 16, 2, 8))  # Paddle caches what it traced by shape.
    static = paddle.jit.to_static(model, full_graph=full_graph)
    if traced_before:
        np.testing.assert_allclose(static(tensor(x)).numpy(), ROTATION.forward(2 * x), atol=1e-5)
    with pytest.raises(Exception, match=r"paddle\.jit\.to_static skips"):
        static(shard(x, LINE, BY_SEQUENCE))
