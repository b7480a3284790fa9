"""Streams, graphs and memory that only a GPU has."""

import numpy as np
import paddle
import pytest
from paddle.device import cuda
from paddle.device.cuda.graphs import CUDAGraph

from fused_rope_paddle import (
    RotaryEmbedding,
    masked_softmax_dropout,
    packed_positions,
)
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.cache_step import Step
from tests.support.helpers import assert_close, gradients_of, sample, tensor, values
from tests.support.oracle import Rotation
from tests.support.softmax_cases import SEED, assert_close_by_rows, expect
from tests.support.split_cases import Split

pytestmark = pytest.mark.gpu
LINEAR = {"rope_type": "linear", "factor": 2}


def assert_one_kernel(graph, folder):
    graph.print_to_dot_files(str(folder), 1)
    nodes = "".join(path.read_text() for path in folder.iterdir())
    assert [nodes.count(kind) for kind in ("{KERNEL", "MEMCPY", "MEMSET")] == [1, 0, 0]
    graph.reset()


def test_a_chain_of_calls_on_another_stream(rng):
    """Each call reads what the one before is still writing, unless they are ordered."""
    x = sample(rng, (1, 2048, 16, 128))
    stream = paddle.device.Stream()
    out = tensor(x)
    with paddle.device.stream_guard(stream):
        for _ in range(40):
            out = rope(out)[0]
    stream.synchronize()
    assert_close(out, Rotation.by_base(40 * np.arange(2048), 128, "adjacent").forward(x), noise=200)


@pytest.mark.pooled
@pytest.mark.parametrize("grad", [False, True])
def test_a_graph_holds_one_kernel_and_replays_on_new_ids(rng, tmp_path, grad):
    """Capture fails on any synchronisation, and misses work on any stream but the current one."""
    data = [sample(rng, (2, 5, heads, 64)) for heads in (4, 2, 1)]
    inputs, ids = [tensor(x, grad=grad) for x in data], tensor(np.arange(5), "int64")
    graph = CUDAGraph()
    graph.capture_begin()
    outputs = rope(*inputs, position_ids=ids)
    graph.capture_end()
    for _ in range(2):
        positions = rng.integers(0, 10_000, 5)
        ids.copy_(tensor(positions, "int64"), True)
        graph.replay()
        for out, x in zip(outputs, data, strict=True):
            assert_close(out, Rotation.by_base(positions, 64, "adjacent").forward(x))
    assert_one_kernel(graph, tmp_path)


@pytest.mark.pooled
def test_append_kv_is_one_kernel_and_replays_on_new_slots(rng, tmp_path):
    step, weights = Step(rng), sample(rng, (2, 32))
    inputs, (q_weight, k_weight) = step.inputs(), map(tensor, weights)
    graph = CUDAGraph()
    graph.capture_begin()
    q = RotaryEmbedding(32).append_kv(*inputs, q_weight=q_weight, k_weight=k_weight)
    graph.capture_end()
    for _ in range(2):
        step.before = [*map(values, step.memory)]
        step.slots, step.ids = rng.permutation(20)[:6].reshape(2, 3), rng.integers(0, 999, (2, 3))
        inputs[-2].copy_(tensor(step.slots, "int64"), True)
        inputs[-1].copy_(tensor(step.ids, "int64"), True)
        graph.replay()
        step.check(q, weights=weights)
    assert_one_kernel(graph, tmp_path)


@pytest.mark.pooled
@pytest.mark.parametrize("view", [False, True])
def test_only_outputs_are_allocated_and_no_activation_is_saved(rng, view):
    def make():
        x = tensor(sample(rng, (2, 64, 64, 128)))
        return x.transpose([0, 2, 1, 3]) if view else x

    size = 2 * 64 * 64 * 128 * 4
    leaves, incoming = [make(), make()], [make(), make()]
    for x in leaves:
        x.stop_gradient = False
    before = cuda.memory_allocated()
    first = rope(*leaves)[:2]
    assert cuda.memory_allocated() - before == 2 * size
    second = rope(*first)[:2]
    del first
    assert cuda.memory_allocated() - before == 2 * size
    gradients = gradients_of(second, leaves, incoming)
    assert cuda.memory_allocated() - before == (2 + len(gradients)) * size


@pytest.mark.pooled
def test_a_packed_step_in_place_is_capturable_and_allocates_only_positions(rng):
    x, layer = sample(rng, (6, 3, 16)), RotaryEmbedding(16, layout="thd", scaling=LINEAR)
    q, bounds = tensor(x), tensor([0, 2, 5], "int32")
    graph = CUDAGraph()
    graph.capture_begin()
    positions = packed_positions(bounds, 6)
    before = cuda.memory_allocated()
    layer.rotate_(q, positions=positions)
    assert cuda.memory_allocated() == before
    graph.capture_end()
    graph.replay()
    assert_close(q, Rotation.by_base(np.array([0, 1, 0, 1, 2, 0]) / 2, 16, "half").forward(x))
    graph.reset()


@pytest.mark.pooled
def test_split_qkv_is_one_kernel_and_saves_only_its_inputs(rng, tmp_path):
    layer, rotation = RotaryEmbedding(64), Rotation.by_base(np.arange(16), 64, "half")
    case = Split(rng, layer, rotation, (2, 16, 4, 2))
    qkv = tensor(case.qkv, grad=True)
    weights = {name: tensor(x, grad=True) for name, x in case.weights.items()}
    before = cuda.memory_allocated()
    outputs = layer.split_qkv(qkv, **weights, **case.options)
    assert cuda.memory_allocated() - before == 4 * case.qkv.size

    graph = CUDAGraph()
    graph.capture_begin()
    outputs = layer.split_qkv(qkv, **weights, **case.options)
    graph.capture_end()
    graph.replay()
    for out, expected in zip(outputs, case.outputs, strict=True):
        assert_close(out, expected)
    assert_one_kernel(graph, tmp_path)


@pytest.mark.pooled
@pytest.mark.parametrize("grad", [False, True])
def test_the_softmax_is_one_kernel_and_its_dropout_refuses_a_graph(rng, tmp_path, grad):
    scores, keeps = sample(rng, (2, 3, 4, 64)), rng.random((2, 64)) > 0.25
    inputs = tensor(scores, grad=grad), tensor(keeps, "bool")
    graph = CUDAGraph()
    graph.capture_begin()
    with pytest.raises(ValueError, match="every replay would drop the same elements"):
        masked_softmax_dropout(*inputs, p=0.1)
    out = masked_softmax_dropout(*inputs, p=0.1, training=False)
    graph.capture_end()
    graph.replay()
    assert_close_by_rows(out, expect(scores, keeps).forward())
    assert_one_kernel(graph, tmp_path)


@pytest.mark.pooled
def test_the_softmax_saves_only_its_inputs_and_a_seed(rng):
    scores = tensor(sample(rng, (2, 8, 64, 512)), grad=True)
    before = cuda.memory_allocated()
    first = masked_softmax_dropout(scores, p=0.1)
    root = _Root.apply(first)
    del first
    assert 0 < cuda.memory_allocated() - before <= 512
    assert not root.stop_gradient


class _Root(paddle.autograd.PyLayer):
    """Keeps a tensor's history alive, and not its data."""

    @staticmethod
    def forward(ctx, _):
        return tensor([1.0])


def test_the_softmax_on_another_stream_and_under_recompute(rng):
    from paddle.distributed.fleet.utils import recompute

    scores, g = sample(rng, (2, 2, 8, 256, 512))
    leaf, stream = tensor(scores, grad=True), paddle.device.Stream()
    paddle.seed(SEED)
    with paddle.device.stream_guard(stream):
        out = recompute(lambda x: masked_softmax_dropout(x, p=0.5), leaf)
        out.backward(tensor(g))
    stream.synchronize()
    assert_close_by_rows(out, expect(scores, p=0.5).forward())
    assert_close_by_rows(leaf.grad, expect(scores, p=0.5).backward(g)[0], noise=128)


def test_a_tensor_on_another_gpu(rng):
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = sample(rng, (2, 5, 4, 64))
    out = rope(tensor(x, place=paddle.CUDAPlace(1)))[0]
    assert out.place.gpu_device_id() == 1
    assert_close(out, Rotation.by_base(np.arange(5), 64, "adjacent").forward(x))
