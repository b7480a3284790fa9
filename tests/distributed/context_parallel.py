"""Trains a small model under dist.parallelize, as docs/sharding.md says to. It needs a launch."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from examples.llama import whole_sequence
from fused_rope_paddle import RotaryEmbedding, zigzag_positions
from tests.support.helpers import sample, tensor

BATCH, SEQ, HEADS, HEAD_DIM, VOCABULARY, STEPS = 2, 32, 2, 8, 16, 5
HIDDEN = HEADS * HEAD_DIM


class CausalAttention(nn.Layer):
    """Stands in for Paddle's ring attention, whose flash kernels need a GPU.

    `order` is where each token lies in the text. Like the ring, this masks by that.
    """

    def __init__(self, order):
        super().__init__()
        self.mask = np.where(order[:, None] >= order, 0, -1e9)

    def forward(self, q, k, v, backend=None):
        assert not q.is_dist() or q.placements[0] == k.placements[0] == dist.Shard(1)
        q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, whole_sequence(k), whole_sequence(v)))
        weights = nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) + tensor(self.mask))
        return paddle.matmul(weights, v).transpose([0, 2, 1, 3])


class Decoder(nn.Layer):
    def __init__(self, order, positions):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.projections = nn.LayerList(nn.Linear(HIDDEN, HIDDEN, bias_attr=False) for _ in "qkv")
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias_attr=False)
        scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": SEQ // 2}
        self.rope, self.positions = RotaryEmbedding(HEAD_DIM, scaling=scaling), positions
        self.attention = CausalAttention(order)

    def forward(self, tokens, targets):
        x = self.embedding(tokens)
        q, k, v = (f(x).reshape([BATCH, SEQ, HEADS, HEAD_DIM]) for f in self.projections)
        q, k = self.rope(q, k, self.positions, seq_len=SEQ)
        x = x + self.attention(q, k, v).reshape([BATCH, SEQ, HIDDEN])
        return nn.functional.cross_entropy(whole_sequence(self.head(x)), whole_sequence(targets))


def losses(order, positions, mesh=None, backend="p2p"):
    rng = np.random.default_rng(0)  # The same on every rank.
    model = nn.Sequential(("decoder", Decoder(order, positions)))
    for weight in model.parameters():
        weight.set_value(tensor(0.5 * sample(rng, weight.shape)))
    optimizer = paddle.optimizer.SGD(0.3, parameters=model.parameters())
    text = rng.integers(0, VOCABULARY, (BATCH, SEQ + 1))
    batch = [tensor(x, "int64") for x in (text[:, :-1], text[:, 1:])]
    if mesh is not None:
        plan = {"decoder": dist.PrepareContextParallel(backend)}
        if backend == "p2p":  # The other backend's attention needs an all-to-all.
            plan["decoder.attention"] = dist.ContextParallel()
        config = {"cp_config": {"parallelize_plan": plan}}
        model, optimizer = dist.parallelize(model, optimizer, mesh, config)
        batch = [dist.shard_tensor(x, mesh, [dist.Replicate()] * 2) for x in batch]
    history = []
    for _ in range(STEPS):
        loss = model.decoder(*batch)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        history.append(float(loss.numpy()))
    return np.array(history)


def check_training():
    """It sets Paddle's global mesh, so it goes after the calls on other meshes."""
    from paddle.distributed.auto_parallel.ring_attention import shard_seq_load_balance

    ranks = dist.get_world_size()
    mesh = dist.ProcessMesh(np.arange(ranks)[:, None], dim_names=["sep", "mp"])  # Both axes.
    counting = dist.shard_tensor(paddle.arange(SEQ), mesh, [dist.Replicate()] * 2)
    order = dist.unshard_dtensor(shard_seq_load_balance(counting, 0)).numpy()

    alone = losses(np.arange(SEQ), None)
    assert alone[-1] < 0.9 * alone[0]
    np.testing.assert_allclose(losses(order, zigzag_positions(SEQ, ranks), mesh), alone, atol=1e-5)
    for wrong in (None, paddle.arange(SEQ)):
        with pytest.raises(ValueError, match=rf"positions=zigzag_positions\({SEQ}, {ranks}\)"):
            losses(order, wrong, mesh)
    # The control: ids that are sharded by hand in the text's order train another model.
    by_hand = dist.shard_tensor(paddle.arange(SEQ), mesh, [dist.Shard(0), dist.Replicate()])
    assert np.abs(losses(order, by_hand, mesh) - alone).max() > 0.02
    # The other backend leaves the tokens in their order.
    np.testing.assert_allclose(losses(np.arange(SEQ), None, mesh, "all2all"), alone, atol=1e-5)
