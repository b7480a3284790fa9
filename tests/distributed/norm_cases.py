"""Sharded calls of rms_norm_rope and split_qkv. None of them needs another rank."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist

from fused_rope_paddle import RotaryEmbedding, rms_norm_rope
from tests.distributed.cases import assert_shard, placements, shard
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import RmsNorm, Rotation
from tests.support.split_cases import Split


def check_weight_gradient(weight, expected, where, has_peers):
    assert [p.is_partial() for p in weight.grad.placements] == [x != "-" for x in where]
    if has_peers:
        assert_close(dist.unshard_dtensor(weight.grad), expected, noise=64)


def check_rms_norm_rope(mesh, where, seq, has_peers):
    rng = np.random.default_rng(0)
    (x, g), (cos, sin) = sample(rng, (2, 8, seq, 8, 8)), sample(rng, (2, seq, 8))
    norm, rotation = RmsNorm(sample(rng, 8), 1e-6), Rotation(cos, sin, "adjacent")
    placed, tables = placements(where, "bshd"), [tensor(t[:, None]) for t in (cos, sin)]
    leaf = shard(x, mesh, placed, grad=True)
    weight = shard(norm.weight, mesh, [dist.Replicate()] * mesh.ndim, grad=True)
    out = rms_norm_rope(leaf, *tables, weight)
    assert not any(table.is_dist() for table in tables)
    assert_shard(out, rotation.forward(norm.forward(x)), mesh, placed)
    out.backward(shard(g, mesh, placed))
    of_x, of_weight = norm.backward(x, rotation.backward(g))
    assert_shard(leaf.grad, of_x, mesh, placed)
    check_weight_gradient(weight, of_weight, where, has_peers)


def check_split_qkv(mesh, where, seq, has_peers, used=(0, 1, 2)):
    rope, rotation = (
        RotaryEmbedding(8, layout="bhsd"),
        Rotation.by_base(np.arange(seq) + 3, 8, "half"),
    )
    packing = "grouped" if "h" in where else "concat"
    case = Split(np.random.default_rng(0), rope, rotation, (8, seq, 16, 8), packing=packing)
    packed, placed = placements(where, "bsh"), placements(where, "bhsd")
    qkv = shard(case.qkv, mesh, packed, grad=True)
    replicated = [dist.Replicate()] * mesh.ndim
    weights = {name: shard(x, mesh, replicated, grad=True) for name, x in case.weights.items()}
    outputs = rope.split_qkv(qkv, positions=3, **weights, **case.options)
    for out, expected in zip(outputs, case.outputs, strict=True):
        assert_shard(out, expected, mesh, placed)
    paddle.autograd.backward(
        [outputs[i] for i in used], [shard(case.incoming[i], mesh, placed) for i in used]
    )
    of_qkv, *of_weights = case.gradients(used)
    assert_shard(qkv.grad, of_qkv, mesh, packed)
    for weight, expected in zip(weights.values(), of_weights, strict=True):
        check_weight_gradient(weight, expected, where, has_peers)


def check_norm_ops(mesh, has_peers):
    by_sequence = "s" + "-" * (mesh.ndim - 1)
    for check in (check_rms_norm_rope, check_split_qkv):
        for where in map("".join, itertools.product("-bsh", repeat=mesh.ndim)):
            check(mesh, where, 8, has_peers)
        check(mesh, by_sequence, 2 * mesh.shape[0] - 1, has_peers)
    check_split_qkv(mesh, by_sequence, 8, has_peers, used=(1,))
