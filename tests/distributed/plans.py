"""Each cell of the table of plans in docs/sharding.md, against one rank. It needs a launch."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

from fused_rope_paddle import RotaryEmbedding, packed_positions, zigzag_positions
from fused_rope_paddle import fused_rotary_position_embedding as drop_in
from tests.distributed.cases import HEAD_DIM, shard
from tests.distributed.position_cases import SCALINGS, scaled
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import Rotation, frequencies

SEQ, BOUNDS = 64, [0, 8, 40, 64]
ROPE, AXIAL = RotaryEmbedding(HEAD_DIM), RotaryEmbedding.axial([4, 4])
RNG = np.random.default_rng(0)  # The same on every rank.
X, GRID = sample(RNG, (1, SEQ, 2, HEAD_DIM)), RNG.integers(0, 50, (2, 1, SEQ))
PACKED = np.concatenate([np.arange(length) for length in np.diff(BOUNDS)])[None]
BY_COUNT, BY_DOCUMENT = (
    Rotation.by_base(ids, HEAD_DIM, "half").forward(X) for ids in (np.arange(SEQ), PACKED)
)
BY_GRID = Rotation.by_angles(
    np.concatenate([x[..., None] * frequencies(1e4, 4) for x in GRID], axis=-1), "half"
).forward(X)


def zigzag(tokens, rank):
    chunks = np.split(tokens, 2 * dist.get_world_size())
    return np.concatenate([chunks[rank], chunks[-1 - rank]])


class Model(paddle.nn.Layer):
    """Its tokens are indices into the rows of X."""

    def forward(self, tokens, ids=None, rope=ROPE, reorder=None):
        q = paddle.nn.functional.embedding(tokens, tensor(X.reshape(SEQ, -1)))
        return rope(q.reshape(X.shape), None, reorder(ids, 2) if reorder else ids)[0]


def check_distributed_plans():
    from paddle.distributed.auto_parallel.ring_attention import shard_seq_load_balance as balance

    n, text = dist.get_world_size(), np.arange(SEQ)
    mesh = dist.ProcessMesh(np.arange(n)[:, None], dim_names=["sep", "mp"])
    order = np.concatenate([zigzag(text, rank) for rank in range(n)])
    tokens, packed, grid = (
        shard(x, mesh, [dist.Replicate()] * 2, "int64") for x in (text[None], PACKED, GRID)
    )

    def check(order, *outputs):
        for out, expected in zip(outputs, (BY_COUNT, BY_DOCUMENT, BY_GRID), strict=True):
            assert out.placements[0] == dist.Shard(1)
            assert_close(dist.unshard_dtensor(out), expected[:, order])

    ring, ulysses, unplanned = Model(), Model(), Model()
    dist.PrepareContextParallel().apply(ring, mesh, [])
    dist.PrepareContextParallel("all2all").apply(ulysses, mesh, [])
    check(
        order,
        ring(tokens, ids=zigzag_positions(SEQ, n)),
        ring(tokens, packed),
        ring(tokens, ids=grid, rope=AXIAL, reorder=balance),
    )
    balanced = balance(tokens, 1)
    check(
        order,
        unplanned(balanced, zigzag_positions(SEQ, n)),
        unplanned(balanced, balance(packed, 1)),
        unplanned(balanced, balance(grid, 2), AXIAL),
    )
    check(text, ulysses(tokens), ulysses(tokens, ids=packed), ulysses(tokens, ids=grid, rope=AXIAL))


def check_own(own, positions, expected, rope=ROPE, **options):
    """`own` is this rank's tokens. All ranks together must hold what one would."""
    outputs, tokens = [], []
    dist.all_gather(outputs, rope(tensor(X[:, own]), None, positions, **options)[0])
    dist.all_gather(tokens, tensor(own, "int64"))
    tokens = paddle.concat(tokens).numpy()
    assert set(tokens) == set(range(SEQ))
    assert_close(paddle.concat(outputs, axis=1), expected[:, tokens])


def start_fleet():
    """Over gloo a second group of all ranks often fails to connect, so fleet gets the first."""
    strategy, new_group = fleet.DistributedStrategy(), dist.new_group
    strategy.hybrid_configs = {"dp_degree": 1, "sep_degree": dist.get_world_size()}

    def group_of(ranks, **options):
        is_world = len(ranks) == dist.get_world_size() and paddle.get_device() == "cpu"
        return dist.get_group(0) if is_world else new_group(ranks, **options)

    with mock.patch.object(dist, "new_group", group_of):
        fleet.init(is_collective=True, strategy=strategy)


def check_fleets_plans():
    """Fleet cannot be undone, so this goes last."""
    n, text = dist.get_world_size(), np.arange(SEQ)
    start_fleet()
    rank = fleet.get_hybrid_communicate_group().get_sep_parallel_rank()
    packed, grid = packed_positions(tensor(BOUNDS, "int32"), SEQ), tensor(GRID, "int64")

    in_documents = np.concatenate([zigzag(x, rank) for x in np.split(text, BOUNDS[1:-1])])
    shuffled = np.split(np.random.default_rng(1).permutation(SEQ), n)[rank]
    for own, positions in [
        (zigzag(text, rank), zigzag_positions(SEQ, n, rank)),
        (np.split(text, n)[rank], rank * SEQ // n),
        (text, 0),
        (in_documents, tensor(in_documents, "int64")),
        (shuffled, tensor(shuffled, "int64")),
    ]:
        index = tensor(own, "int64")
        check_own(own, positions, BY_COUNT)
        check_own(own, packed.index_select(index), BY_DOCUMENT)
        check_own(own, grid.index_select(index, axis=2), BY_GRID, AXIAL)
    check_own(in_documents, zigzag_positions(SEQ, n, rank, cu_seqlens=BOUNDS), BY_DOCUMENT)

    own, positions = zigzag(text, rank), zigzag_positions(SEQ, n, rank)
    for kind in SCALINGS:
        rope, per_pair = scaled(kind, SEQ)
        expected = Rotation.by_angles(np.outer(text, per_pair), "half").forward(X)
        check_own(own, positions, expected, rope, seq_len=SEQ)
        with pytest.raises(ValueError, match="seq_len must be given"):
            rope(tensor(X[:, own]), None, positions)
    for call in (ROPE, drop_in):
        with pytest.raises(ValueError, match=rf"zigzag_positions\(seq_len, {n}, rank\)"):
            call(tensor(X[:, own]))
