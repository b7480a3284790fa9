"""The fused steps allocate only their results: no view is copied, and nothing is made between.

The ops allocate alike on every device, so these read the peak of the host's counter.
"""

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding, apply_rotary_pos_emb, split_mla_kv
from tests.support.helpers import gradients_of, sample, tensor

core = paddle.base.core
pytestmark = [
    pytest.mark.pooled,
    pytest.mark.unsanitized,
    pytest.mark.skipif(
        not hasattr(core, "host_memory_stat_reset_peak_value"),
        reason="this Paddle cannot reset its peak",
    ),
]

BATCH, SEQ, HEADS, KV_HEADS, DIM = 2, 2048, 4, 2, 32
TOKENS = BATCH * SEQ
SCRATCH = 2**16  # A quarter of a table, and less of any operand.
LAYER = RotaryEmbedding(DIM)


def allocated_beside(work):
    """The peak during `work`, less the bytes of the tensors that it returns."""
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    before = core.host_memory_stat_current_value("Allocated", 0)
    returned = sum(np.prod(x.shape) * x.element_size() for x in work())
    return core.host_memory_stat_peak_value("Allocated", 0) - before - returned


def views(rng, *heads):
    """Parts of one projection, with so many heads each."""
    projection = tensor(sample(rng, (BATCH, SEQ, sum(heads), DIM)))
    ends = np.cumsum(heads).tolist()
    return [projection[:, :, end - count : end] for end, count in zip(ends, heads, strict=True)]


def draw(rng, *shapes):
    return [tensor(sample(rng, shape)) for shape in shapes]


def norm_of_each_head(rng):
    def call(q, k, q_weight, k_weight):
        return LAYER(q, k, q_weight=q_weight, k_weight=k_weight, weight_offset=1.0)

    return call, views(rng, HEADS, KV_HEADS) + draw(rng, DIM, DIM)


def norm_across_heads(rng):
    tables = draw(rng, *[(1, SEQ, DIM)] * 2)

    def call(q, k, q_weight, k_weight):
        return apply_rotary_pos_emb(q, k, *tables, 2, q_weight=q_weight, k_weight=k_weight)

    return call, views(rng, HEADS, KV_HEADS) + draw(rng, HEADS * DIM, KV_HEADS * DIM)


def mla_keys(rng):
    tables = draw(rng, *[(SEQ, DIM)] * 2)
    return lambda *xs: split_mla_kv(*xs, *tables, nope_dim=DIM // 2), views(rng, HEADS, 1)


each_step = pytest.mark.parametrize("step", [norm_of_each_head, norm_across_heads, mla_keys])


@each_step
@pytest.mark.parametrize("grad", [False, True])
def test_forward_allocates_only_its_outputs(rng, step, grad):
    call, inputs = step(rng)
    for x in inputs:
        x.stop_gradient = not grad
    assert allocated_beside(lambda: call(*inputs)) == 0


@each_step
def test_backward_allocates_only_gradients_and_scratch(rng, step):
    call, inputs = step(rng)
    for x in inputs:
        x.stop_gradient = False
    outputs = call(*inputs)
    incoming = draw(rng, *(out.shape for out in outputs))
    assert 0 <= allocated_beside(lambda: gradients_of(outputs, inputs, incoming)) < SCRATCH


def test_append_kv_allocates_only_q(rng):
    operands = views(rng, HEADS, KV_HEADS, KV_HEADS)
    pages = draw(rng, *[(TOKENS // 16, KV_HEADS, 16, DIM)] * 2)
    caches = [x.transpose([0, 2, 1, 3]) for x in pages]
    ids = [tensor(rng.permutation(TOKENS).reshape(BATCH, SEQ), "int64") for _ in "sp"]
    weights = dict(zip(("q_weight", "k_weight"), draw(rng, DIM, DIM), strict=True))
    assert allocated_beside(lambda: [LAYER.append_kv(*operands, *caches, *ids, **weights)]) == 0
