"""dist.to_static, as one rank of eight whose peers do not exist."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

from fused_rope_paddle import (
    RotaryEmbedding,
    masked_softmax_dropout,
    rms_norm_rope,
    zigzag_positions,
)
from tests.distributed.apply_cases import FORMS, Apply
from tests.distributed.cases import (
    HEAD_DIM,
    LAYER_SOURCES,
    SOURCES,
    drop_in,
    layer,
    placements,
    shard,
)
from tests.distributed.position_cases import KINDS, SCALINGS, scaled, sharded_ids
from tests.support.helpers import in_layout, sample, tensor, values
from tests.support.oracle import Rotation
from tests.support.softmax_cases import SEED, expect
from tests.support.split_cases import Split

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


def weight(x, where):
    parameter = paddle.base.framework.EagerParamBase.from_tensor(tensor(x))
    return dist.shard_tensor(parameter, MESH, where)


class Model(paddle.nn.Layer):
    """q and k are weights, so that a step of gradient descent shows their gradients."""

    def __init__(self, call, data, where):
        super().__init__()
        self.call = paddle.jit.marker.unified(call)
        self.q, self.k = (weight(x, where) for x in data)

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


class Calling(paddle.nn.Layer):
    """Calls a function of its weights and its inputs."""

    def __init__(self, call, weights):
        super().__init__()
        self.call = paddle.jit.marker.unified(call)
        self.weights = paddle.nn.ParameterList(weights)

    def forward(self, *inputs):
        return self.call(*self.weights, *inputs)


def program_for(call, weights, inputs, label):
    model = Calling(call, weights)
    specs = [DistributedInputSpec.from_dtensor(x, f"in{i}") for i, x in enumerate([*inputs, label])]
    optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
    program = dist.to_static(model, None, weighted, optimizer, input_spec=[specs[:-1], specs[-1:]])
    program.train()
    return program


def check_one_step(program, batch, expected, placed):
    """`expected` has the loss, and then each weight after the step, all whole."""
    assert not op_names(program) & COLLECTIVES
    loss, state = program(*batch), program.state_dict("param")
    weights = [state[f"weights.{i}"]._local_value() for i in range(len(state))]
    for local, whole, where in zip([loss, *weights], expected, placed, strict=True):
        np.testing.assert_allclose(local, shard(whole, MESH, where)._local_value(), atol=1e-4)


def partition_apply(case, given, used=0, learned=False, views=False):
    """The arguments of check_one_step. Only the output `used` reaches the loss."""
    order = [0, 2, 1, 3] if views else list(range(len(case.dims)))
    stored = [placements(where, [case.dims[i] for i in order]) for where in given]
    of_out = placements(given[used], case.dims)
    of_tables = placements(case.of_tables(given[0]), case.table_dims)
    data, g = case.data[: len(given)], case.incoming[used]

    def call(*inputs):
        operands = [x.transpose(order) if views else x for x in inputs[: len(given)]]
        return case(operands, *inputs[len(given) :][:2])[used]

    weights = [weight(x.transpose(order), where) for x, where in zip(data, stored, strict=True)]
    # Tables that are constants come replicated, for the rule to slice.
    inputs = [shard(x, MESH, [dist.Replicate()] * 2) for x in case.tables]
    after = [(x - case.oracle.backward(g) if i == used else x) for i, x in enumerate(data)]
    after = [x.transpose(order) for x in after]
    if learned:
        weights += [weight(x, of_tables) for x in case.tables]
        after += list(case.tables - case.table_gradients([data[used]], [g]))
    label, loss = shard(g, MESH, of_out), case.oracle.forward(data[used]) * g
    placed = [of_out, *stored, *[of_tables] * 2 * learned]
    return program_for(call, weights, inputs, label), [*inputs, label], [loss, *after], placed


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("where", ["sh", "bs"])
def test_nor_have_tables_that_broadcast(form, where):
    case = Apply(form, seq=15)
    given = [where if "b" in case.dims else where.replace("b", "-")]
    check_one_step(*partition_apply(case, given * (1 if form == "partial" else 2)))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize(("kv_heads", "where"), [(1, "s-"), (4, "sh"), (7, "sh")])
def test_views_and_a_k_with_heads_of_its_own(kv_heads, where, used):
    case = Apply("bhsd", heads=(8, kv_heads))
    views = kv_heads != 7  # In a program, Paddle's own transpose fails on uneven shards.
    check_one_step(*partition_apply(case, ["sh", where], used, views=views))


@pytest.mark.parametrize(
    ("form", "given", "used"),
    [("bhsd", ["bs", "bs"], 1), ("per head", ["sh", "sh"], 0), ("partial", ["-s"], 0)],
)
def test_tables_that_learn_and_that_no_shards_share(form, given, used):
    check_one_step(*partition_apply(Apply(form), given, used, learned=True))


def test_tables_that_shards_share_have_their_gradients_summed_and_nothing_else_is_sent():
    program = partition_apply(Apply("bhsd"), ["sh", "sh"], learned=True)[0]
    ops = program.dist_main_program().global_block().ops
    sent = [(op.name().rstrip("_"), op.result(0).shape) for op in ops if op.name() in COLLECTIVES]
    assert sent == [("pd_op.all_reduce", [8, 16, 8])] * 2


def partition_with_ids(rng, kind, split, **changes):
    """The arguments of check_one_step, for a layer whose sharded ids are the program's input."""
    rope, arguments, rotation = sharded_ids(rng, kind, "bshd", 4, 16, MESH, "sh")
    ids, where = arguments.pop("positions"), placements("sh", "bshd")
    case = Split(rng, rope, rotation, (4, 16, 8, 4), normalised="", packing="grouped")
    x, g = case.qkv if split else sample(rng, (4, 16, 8, HEAD_DIM)), case.incoming[0]

    def call(x, ids):
        if split:
            return rope.split_qkv(x, positions=ids, **arguments | changes, **case.options)[0]
        return rope(x, None, ids, **arguments | changes)[0]

    out = case.outputs[0] if split else rotation.forward(x)
    step = case.gradients([0])[0] if split else rotation.backward(g)
    label = shard(g, MESH, where)
    program = program_for(call, [weight(x, where)], [ids], label)
    return program, [ids, label], [out * g, x - step], [where] * 2


@pytest.mark.parametrize("split", [False, True], ids=["call", "split_qkv"])
@pytest.mark.parametrize("kind", KINDS)
def test_nor_have_sharded_ids(rng, kind, split):
    check_one_step(*partition_with_ids(rng, kind, split))


def test_zigzag_positions_made_in_the_program(rng):
    (x, g), where = sample(rng, (2, 4, 16, 4, HEAD_DIM)), placements("sh", "bshd")
    rope, per_pair = scaled("dynamic", 16)
    rotation = Rotation.by_angles(np.outer(np.r_[0:4, 12:16, 4:12], per_pair), "half")

    def call(q, _):
        return rope(q, None, zigzag_positions(16, 2), seq_len=16)[0]

    label = shard(g, MESH, where)
    program = program_for(call, [weight(x, where)], [label], label)
    expected = [rotation.forward(x) * g, x - rotation.backward(g)]
    check_one_step(program, [label] * 2, expected, [where] * 2)


@pytest.mark.parametrize("kind", SCALINGS)
def test_control_without_seq_len_the_highest_id_is_sent(rng, kind):
    assert op_names(partition_with_ids(rng, kind, False, seq_len=None)[0]) & COLLECTIVES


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
