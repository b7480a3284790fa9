"""Sharded calls of the norm kernel's ops. None of them needs another rank."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist

from fused_rope_paddle import RotaryEmbedding, apply_rotary_pos_emb, rms_norm_rope, split_mla_kv
from tests.distributed.cases import assert_shard, placements, shard
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import Applied, HeadNorm, MlaSplit, RmsNorm, Rotation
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


def check_qk_norm(mesh, where, seq, has_peers, by_tables=False, size=8):
    """k has one head, so it and its weight's gradient are whole where q's heads are sharded."""
    rng = np.random.default_rng(0)
    wheres, tables = [where, where.replace("h", "-")], sample(rng, (2, 1, seq, 8))
    cases = [sample(rng, (2, 8, seq, heads, 8)) for heads in (8, 1)]
    arrays = [sample(rng, size), sample(rng, 8)]
    placed = [placements(x, "bshd") for x in wheres]
    leaves = [shard(x, mesh, p, grad=True) for (x, _), p in zip(cases, placed, strict=True)]
    weights = [shard(x, mesh, [dist.Replicate()] * mesh.ndim, grad=True) for x in arrays]
    norm = {"q_weight": weights[0], "k_weight": weights[1]}
    if by_tables:
        rotation = Rotation(*tables, "half")
        outputs = apply_rotary_pos_emb(*leaves, *map(tensor, tables), 2, **norm)
    else:
        rotation = Rotation.by_base(np.arange(seq), 8, "half")
        outputs = RotaryEmbedding(8)(*leaves, **norm)
    incoming = [shard(g, mesh, p) for (_, g), p in zip(cases, placed, strict=True)]
    paddle.autograd.backward(list(outputs), incoming)
    for i, (x, g) in enumerate(cases):
        assert_shard(outputs[i], rotation.forward(HeadNorm(arrays[i]).forward(x)), mesh, placed[i])
        of_x, of_weight = HeadNorm(arrays[i]).backward(x, rotation.backward(g))
        assert_shard(leaves[i].grad, of_x, mesh, placed[i])
        check_weight_gradient(weights[i], of_weight, wheres[i], has_peers)


def check_split_mla_kv(mesh, where, seq, has_peers):
    rng = np.random.default_rng(0)
    (kv, *incoming), k_rope = sample(rng, (3, 8, seq, 8, 8)), sample(rng, (8, seq, 1, 4))
    incoming[1], tables = incoming[1][..., :4], sample(rng, (2, seq, 4))
    split = MlaSplit(Applied(*tables[:, :, None], "adjacent_to_half"), 4)
    placed, of_shared = (placements(x, "bshd") for x in (where, where.replace("h", "-")))
    leaves = [shard(kv, mesh, placed, grad=True), shard(k_rope, mesh, of_shared, grad=True)]
    outputs = split_mla_kv(*leaves, *map(tensor, tables), nope_dim=4)
    for out, expected in zip(outputs, split.forward(kv, k_rope), strict=True):
        assert_shard(out, expected, mesh, placed)
    paddle.autograd.backward(list(outputs), [shard(g, mesh, placed) for g in incoming])
    of_kv, of_k_rope = split.backward(*incoming)
    assert_shard(leaves[0].grad, of_kv, mesh, placed)
    assert [p.is_partial() for p in leaves[1].grad.placements] == [x == "h" for x in where]
    if "h" not in where:
        assert_shard(leaves[1].grad, of_k_rope, mesh, placed)
    elif has_peers and set(where) <= set("h-"):
        assert_close(dist.unshard_dtensor(leaves[1].grad), of_k_rope, noise=64)


def check_norm_ops(mesh, has_peers):
    by_sequence = "s" + "-" * (mesh.ndim - 1)
    for check in (check_rms_norm_rope, check_split_qkv):
        for where in map("".join, itertools.product("-bsh", repeat=mesh.ndim)):
            check(mesh, where, 8, has_peers)
        check(mesh, by_sequence, 2 * mesh.shape[0] - 1, has_peers)
    check_split_qkv(mesh, by_sequence, 8, has_peers, used=(1,))
    for where in (x[: mesh.ndim] for x in ("s--", "h--", "bhs")):
        check_split_mla_kv(mesh, where, 8, has_peers)
        for by_tables in (False, True):
            check_qk_norm(mesh, where, 8, has_peers, by_tables)
    check_qk_norm(mesh, by_sequence, 8, has_peers, size=64)
