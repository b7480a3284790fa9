"""dist.to_static, as one rank of eight whose peers do not exist."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

from fused_rope_paddle import RotaryEmbedding, masked_softmax_dropout, rms_norm_rope
from tests.distributed.cases import (
    HEAD_DIM,
    LAYER_SOURCES,
    SOURCES,
    drop_in,
    layer,
    placements,
    shard,
)
from tests.support.helpers import in_layout, sample, tensor, values
from tests.support.softmax_cases import SEED, expect

MESH = dist.ProcessMesh(np.arange(8).reshape(2, 4))
COLLECTIVES = {
    f"pd_op.{name}{suffix}"
    for name in ("all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter")
    for suffix in ("", "_")
}


@pytest.fixture(autouse=True)
def _no_communicators(monkeypatch):
    """Paddle sets these up on a GPU whether the program needs them or not."""
    from paddle.distributed.auto_parallel.static.process_group import ProcessGroup

    monkeypatch.setattr(ProcessGroup, "instantiate", lambda _: None)
    monkeypatch.setattr(paddle._legacy_C_ops, "barrier", lambda *_: None, raising=False)


class Model(paddle.nn.Layer):
    """q and k are weights, so that a step of gradient descent shows their gradients."""

    def __init__(self, call, data, where):
        super().__init__()
        self.call = paddle.jit.marker.unified(call)
        self.q, self.k = (
            dist.shard_tensor(
                paddle.base.framework.EagerParamBase.from_tensor(tensor(x)), MESH, where
            )
            for x in data
        )

    def forward(self, scale):
        q, k = self.call(self.q * scale, self.k * scale)
        return q + k + k  # Not 2 * k: Paddle gathers uneven shards to scale them.


def weighted(out, label):
    return out * label  # Not summed: the gradient of Paddle's sum gathers its input.


def training_program(model, batch):
    specs = [[DistributedInputSpec.from_dtensor(x, f"input{i}")] for i, x in enumerate(batch)]
    optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
    program = dist.to_static(model, None, weighted, optimizer, input_spec=specs)
    program.train()
    return program


def partition(rng, source, layout, where, shape=(4, 16), make=drop_in):
    """A training program, its batch, and the weights that one step must leave."""
    call, rotation = make(rng, source, layout, *shape)
    q, k, scale, label = sample(rng, (4, *shape, 8, HEAD_DIM))
    where = placements(where, layout)
    model = Model(call, [in_layout(x, layout) for x in (q, k)], where)
    batch = [shard(in_layout(x, layout), MESH, where) for x in (scale, label)]
    program = training_program(model, batch)

    def local(x):
        return values(shard(in_layout(x, layout), MESH, where)._local_value())

    step = scale * rotation.backward(label)
    loss = rotation.forward((q + 2 * k) * scale) * label
    return program, batch, [local(x) for x in (loss, q - step, k - 2 * step)]


def op_names(program):
    return {op.name() for op in program.dist_main_program().global_block().ops}


def check_step(program, batch, expected):
    names = op_names(program)
    ours = {name.replace("_layer", "") for name in names}
    assert {"custom_op.fused_rope_qk", "custom_op.fused_rope_qk_grad"} <= ours
    assert not names & COLLECTIVES
    loss = program(*batch)
    state = program.state_dict("param")
    weights = [values(state[name]._local_value()) for name in "qk"]
    for actual, wanted in zip([loss, *weights], expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("layout", "where"), [("bshd", "sh"), ("sbhd", "bs")])
def test_the_partitioned_program_has_no_collective(rng, source, layout, where):
    check_step(*partition(rng, source, layout, where))


@pytest.mark.parametrize("source", LAYER_SOURCES)
def test_nor_has_the_layers(rng, source):
    check_step(*partition(rng, source, "bhsd", "sh", make=layer))


@pytest.mark.parametrize("source", ["base", "exact tables"])
def test_uneven_shards(rng, source):
    check_step(*partition(rng, source, "bshd", "-s", shape=(2, 15)))


def test_control_a_sharded_head_dim_is_gathered(rng):
    assert op_names(partition(rng, "base", "bshd", "sd")[0]) & COLLECTIVES


@pytest.mark.parametrize("op", ["fused_rms_norm_rope_0", "fused_rope_split_qkv_0"])
def test_nor_have_the_norm_ops(rng, op):
    x, label = sample(rng, (2, 4, 16, 12, HEAD_DIM))
    where, rope = placements("sh", "bshd"), RotaryEmbedding(HEAD_DIM)
    table = tensor(sample(rng, (16, 1, HEAD_DIM)))
    if "split" in op:
        x, label = x.reshape(4, 16, -1), label[:, :, :4]

    def call(x, _):
        if "split" not in op:
            return [rms_norm_rope(x, table, table)] * 2
        q, k, v = rope.split_qkv(x, 4, 4, packing="grouped")
        return q + v, k

    # The plain eager result, which the other tests hold to the oracle.
    leaf = tensor(x, grad=True)
    q, k = call(leaf * tensor(x), None)
    loss = (q + k + k) * tensor(label)
    loss.backward()

    model, batch = Model(call, [x, x], where), [shard(t, MESH, where) for t in (x, label)]
    program = training_program(model, batch)
    assert {f"custom_op.{op}", f"custom_op.{op}_grad"} <= op_names(program)
    assert not op_names(program) & COLLECTIVES

    actual = [program(*batch), values(program.state_dict("param")["q"]._local_value())]
    for local, whole in zip(actual, [values(loss), x - values(leaf.grad)], strict=True):
        np.testing.assert_allclose(
            local, values(shard(whole, MESH, where)._local_value()), atol=1e-4
        )


@pytest.mark.parametrize("kind", ["masked", "biased"])
def test_nor_has_the_softmax(rng, kind):
    x, bias, scale, label = sample(rng, (4, 4, 2, 15, 16))
    where, keeps = placements("bq", "bhqk"), rng.random((4, 16)) > 0.25
    padding = tensor(keeps, "bool")

    def call(scores, bias):
        mask = bias if kind == "biased" else padding
        return masked_softmax_dropout(scores, mask, p=0.25, causal=True), bias

    batch = [shard(t, MESH, where) for t in (scale, label)]
    program = training_program(Model(call, [x, bias], where), batch)
    assert f"custom_op.fused_{kind}_softmax_dropout_grad" in op_names(program)
    assert not op_names(program) & COLLECTIVES

    softmax = expect(x * scale, bias * scale if kind == "biased" else keeps, p=0.25, causal=True)
    of_x, of_bias = softmax.backward(label)
    of_bias = 2 * label + (of_bias if kind == "biased" else 0)
    expected = [(softmax.forward() + 2 * bias * scale) * label]
    expected += [x - scale * of_x, bias - scale * of_bias]
    paddle.seed(SEED)
    actual = [program(*batch), *(program.state_dict("param")[n]._local_value() for n in "qk")]
    for local, whole in zip(actual, expected, strict=True):
        np.testing.assert_allclose(local, shard(whole, MESH, where)._local_value(), atol=2e-5)


def test_dropout_refuses_a_recomputation_that_would_draw_again(rng):
    def call(scores, other):
        return dist.fleet.utils.recompute(lambda x: masked_softmax_dropout(x, p=0.5), scores), other

    x, where = sample(rng, (4, 2, 8, 8)), placements("bq", "bhqk")
    with pytest.raises(NotImplementedError, match="p must be 0 inside recompute"):
        training_program(Model(call, [x, x], where), [shard(x, MESH, where)] * 2)
