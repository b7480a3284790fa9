"""Pipeline stages, as rank 7 of eight: it makes every stage's calls, but holds only its own data.

Paddle's CPU build cannot send from one stage to the next, so each stage runs by itself.
"""

import paddle
import paddle.distributed as dist
import pytest

from tests.distributed.cases import assert_shard, shard
from tests.support.catalogue import CATALOGUE, each_op
from tests.support.helpers import sample, tensor, values

STAGES = {"outside": dist.ProcessMesh([4, 5]), "inside": dist.ProcessMesh([6, 7])}
BY_SEQUENCE = [dist.Shard(1)]


def assert_on_stage(actual, expected, stage):
    assert actual.process_mesh == STAGES[stage]
    if stage == "inside":
        assert_shard(actual, expected, STAGES[stage], BY_SEQUENCE)
    else:  # The next stage allocates its inputs by these shapes.
        assert (actual.shape, actual.placements) == (list(expected.shape), BY_SEQUENCE)
        assert actual.dtype == paddle.float32
        assert not actual._local_value()._is_initialized()


@pytest.mark.parametrize("used", [slice(1), slice(None)], ids=["first output", "all outputs"])
@pytest.mark.parametrize("stage", STAGES)
@each_op
def test_every_op_on_a_stage(rng, name, stage, used):
    entry, mesh = CATALOGUE[name], STAGES[stage]
    arrays = entry.draw(rng)
    plain, inputs = entry.tensors(arrays, grad=True), entry.tensors(arrays)
    for i, shape in enumerate(entry.variables):
        where = BY_SEQUENCE if len(shape) > 1 else [dist.Replicate()]
        inputs[i] = shard(arrays[i], mesh, where, grad=True)
    outputs = entry.call(*inputs)
    for out, expected in zip(outputs, entry.formula(*arrays), strict=True):
        assert_on_stage(out, expected, stage)

    incoming = [sample(rng, out.shape) for out in outputs[used]]
    paddle.autograd.backward(entry.call(*plain)[used], [tensor(g) for g in incoming])
    paddle.autograd.backward(outputs[used], [shard(g, mesh, BY_SEQUENCE) for g in incoming])
    assert_on_stage(inputs[0].grad, values(plain[0].grad), stage)
