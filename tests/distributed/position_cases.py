"""Layers whose positions are sharded, or are one rank's part of the sequence."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist

from fused_rope_paddle import RotaryEmbedding, grid_positions, zigzag_positions
from tests.distributed.cases import HEAD_DIM, assert_shard, check, placements, shard
from tests.support.helpers import assert_close, sample, tensor, values
from tests.support.oracle import Rotation, frequencies
from tests.support.split_cases import Split

LONG_FACTOR = np.array([1.0, 2.0, 4.0, 8.0])
SCALINGS = ["dynamic", "longrope"]
KINDS = ["float32", "float64", "axial", "grid", "frequencies", *SCALINGS]


def scaled(kind, seq, **options):
    """A layer whose limit only the last position exceeds, and its frequencies at that length."""
    limit = seq - 1
    if kind == "dynamic":
        scaling = {"factor": 64, "max_position_embeddings": limit}
        per_pair = frequencies(1e4 * (64 * seq / limit - 63) ** (8 / 6), HEAD_DIM)
    else:
        scaling = {"factor": 1, "original_max_position_embeddings": limit}
        scaling |= {"short_factor": [1] * 4, "long_factor": LONG_FACTOR.tolist()}
        per_pair = frequencies(1e4, HEAD_DIM) / LONG_FACTOR
    return RotaryEmbedding(HEAD_DIM, scaling={"rope_type": kind} | scaling, **options), per_pair


def sharded_ids(rng, kind, layout, batch, seq, mesh, where):
    """A layer, the arguments that give it ids sharded as `where` says, and its rotation."""
    dims, dtype, arguments = "bs", "int64", {}
    if kind in SCALINGS:
        rope, per_pair = scaled(kind, seq, layout=layout)
        ids, arguments = rng.permuted(np.tile(np.arange(seq), (batch, 1)), axis=1), {"seq_len": seq}
    elif kind == "frequencies":
        per_pair, ids = rng.random(4), rng.integers(0, 99, (batch, seq))
        rope = RotaryEmbedding(HEAD_DIM, frequencies=per_pair, layout=layout)
    elif kind in ("float32", "float64"):
        rope, per_pair = RotaryEmbedding(HEAD_DIM, layout=layout), frequencies(1e4, HEAD_DIM)
        ids, dtype = 32 * sample(rng, (batch, seq), kind), kind
    else:
        rope = RotaryEmbedding.axial([4, 4], base=100, layout=layout)
        if kind == "grid":
            ids, dims = values(grid_positions(2, seq // 2)), "a1s"
        else:
            ids, dims, dtype = sample(rng, (2, batch, seq)), "abs", "float32"
    if len(dims) == 3:
        angles = np.concatenate([x[..., None] * frequencies(100, 4) for x in ids], axis=-1)
    else:
        angles = ids[..., None] * per_pair
    following = "".join(x if x in dims else "-" for x in where)
    arguments["positions"] = shard(ids, mesh, placements(following, dims), dtype)
    return rope, arguments, Rotation.by_angles(angles, "half")


def calling_the_layer(mesh, where, method="forward", inverse=False, **changes):
    """A function like cases.drop_in. `changes` replace the call's arguments."""

    def make(rng, kind, layout, batch, seq):
        rope, arguments, rotation = sharded_ids(rng, kind, layout, batch, seq, mesh, where)
        arguments |= changes | {"inverse": inverse}
        if inverse:
            rotation.sin = -rotation.sin

        def call(q, k):
            if method == "rotate_":
                q, k = q.clone(), k.clone()
            return getattr(rope, method)(q, k, **arguments)

        return call, rotation

    return make


def check_split_qkv(mesh, where, kind, seq=16, **changes):
    rng = np.random.default_rng(0)
    rope, arguments, rotation = sharded_ids(rng, kind, "bshd", 8, seq, mesh, where)
    case = Split(rng, rope, rotation, (8, seq, 16, 8), normalised="", packing="grouped")
    placed = placements(where, "bsh")
    qkv = shard(case.qkv, mesh, placed, grad=True)
    outputs = rope.split_qkv(qkv, **arguments | changes, **case.options)
    for out, expected in zip(outputs, case.outputs, strict=True):
        assert_shard(out, expected, mesh, placed)
    paddle.autograd.backward(outputs, [shard(g, mesh, placed) for g in case.incoming])
    assert_shard(qkv.grad, case.gradients()[0], mesh, placed)


def check_layer(mesh, where, kind, seq=16, **options):
    make = calling_the_layer(mesh, where, **options)
    check(mesh, [where] * 2, kind, "bhsd", shape=(8, seq), heads=(16, 8), make=make)


def check_sharded_ids_without_traffic(mesh):
    by_sequence = "s" + "-" * (mesh.ndim - 1)
    for kind in KINDS:
        for where in map("".join, itertools.combinations_with_replacement("sbh", mesh.ndim)):
            check_layer(mesh, where, kind)
            check_split_qkv(mesh, where, kind)
        check_layer(mesh, by_sequence, kind, method="rotate_", inverse=True)
        if kind != "grid":
            check_layer(mesh, by_sequence, kind, seq=2 * mesh.shape[0] - 1)
    for kind in SCALINGS:
        length = tensor(16, "int32")
        check_layer(mesh, by_sequence, kind, seq_len=length)
        replicated = shard(16, mesh, [dist.Replicate()] * mesh.ndim, "int32")
        check_layer(mesh, by_sequence, kind, seq_len=replicated)
        assert not length.is_dist()


def check_plain_local_tensors(kind):
    """This rank's zigzag chunks, cut by hand, come out as that part of the whole sequence."""
    rank, ranks, seq = dist.get_rank(), dist.get_world_size(), 64
    rope, per_pair = scaled(kind, seq)
    x = sample(np.random.default_rng(0), (2, seq, 2, HEAD_DIM))
    rotated = Rotation.by_angles(np.outer(np.arange(seq), per_pair), "half").forward(x)

    def own(whole):
        chunks = np.split(whole, 2 * ranks, axis=1)
        return np.concatenate([chunks[rank], chunks[-1 - rank]], axis=1)

    q, positions = tensor(own(x)), zigzag_positions(seq, ranks, rank)
    assert_close(rope(q, None, positions, seq_len=seq)[0], own(rotated))
    # The control: without the length, only the rank that has the last token is right.
    error = np.abs(values(rope(q, None, positions)[0]) - own(rotated)).max()
    assert error < 1e-5 if rank == 0 else error > 0.5
