"""Sharded calls of masked_softmax_dropout. Each shard must be that part of the whole result."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist

from fused_rope_paddle import masked_softmax_dropout
from tests.distributed.cases import assert_shard, placements, shard
from tests.support.helpers import assert_close, sample, tensor
from tests.support.softmax_cases import SEED, expect, sample_mask

DIMS = "bhqk"


def check_softmax(mesh, where, mask_dims, has_peers, shape=(8, 8, 8, 24), **options):
    """`mask_dims` has a letter or "1" for each dimension. Options: `mask_dtype`, `through`."""
    rng, mask_dtype = np.random.default_rng(0), options.get("mask_dtype", "float32")
    scores, g = sample(rng, (2, *shape))
    inputs, mask = [shard(scores, mesh, placements(where, DIMS), grad=True)], None
    where = where.replace("k", "-")
    following = "".join(x if x in mask_dims else "-" for x in where)
    if mask_dims:
        mask_shape = [shape[DIMS.index(x)] if x in DIMS else 1 for x in mask_dims]
        mask = sample_mask(rng, mask_shape, mask_dtype)
        learned = shard(mask, mesh, placements(following, mask_dims), grad=True)
        inputs.append(tensor(mask, "bool") if mask_dtype == "bool" else learned)

    def call(*inputs):
        return masked_softmax_dropout(*inputs, p=0.25, scale=0.5, causal=True)

    paddle.seed(SEED)
    with paddle.no_grad():
        assert call(*inputs).stop_gradient
    through = options.get("through", lambda function, *inputs: function(*inputs))
    out = through(call, *inputs)
    expected = expect(scores, mask, p=0.25, scale=0.5, causal=True, call=1)
    placed = placements(where, DIMS)
    assert_shard(out, expected.forward(), mesh, placed)
    out.backward(shard(g, mesh, placed))
    of_scores, of_mask = expected.backward(g)
    assert_shard(inputs[0].grad, of_scores, mesh, placed)
    if mask_dtype == "bool":
        # In Paddle 3.1 and 3.2, recompute itself replicates the plain inputs of any function.
        control = tensor(mask, "bool")
        through(
            lambda x, _: x.clone(),
            shard(scores, mesh, placed, grad=True),
            control,
        )
        assert inputs[1].is_dist() == control.is_dist()
        np.testing.assert_array_equal(inputs[1].numpy(), mask)
    elif mask_dims and following == where:
        assert_shard(learned.grad, of_mask, mesh, placements(following, mask_dims))
    elif mask_dims:
        partial = [a != b for a, b in zip(where, following, strict=True)]
        assert [p.is_partial() for p in learned.grad.placements] == partial
        if has_peers:
            assert_close(dist.unshard_dtensor(learned.grad), of_mask, noise=64)


def check_softmax_without_traffic(mesh, has_peers):
    for where in map("".join, itertools.product("-bhq", repeat=mesh.ndim)):
        for mask_dims in ("", "bk", "1hqk", "bhqk"):
            check_softmax(mesh, where, mask_dims, has_peers)
        check_softmax(mesh, where, "b1qk", has_peers, mask_dtype="bool")
    ranks, rest = mesh.shape[0], "-" * (mesh.ndim - 1)
    for dim, mask_dims in itertools.product("bhq", ["11qk", "bh1k"]):
        check_softmax(mesh, dim + rest, mask_dims, has_peers, (*[2 * ranks - 1] * 3, 20))
        if ranks > 2 and not has_peers:  # The last shard is empty, and Paddle cannot gather one.
            check_softmax(mesh, dim + rest, mask_dims, has_peers, (*[ranks - 1] * 3, 20))
