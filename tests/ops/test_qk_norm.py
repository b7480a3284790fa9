"""The norm on separate q and k, through the layer and apply_rotary_pos_emb."""

import numpy as np
import pytest

from fused_rope_paddle import RotaryEmbedding, apply_rotary_pos_emb
from tests.support.helpers import (
    PAIRINGS,
    assert_close,
    gradients_of,
    in_layout,
    sample,
    tensor,
    transposed_view,
    values,
)
from tests.support.oracle import Applied, HeadNorm, Rotation, pack
from tests.support.qk_norm_cases import Problem

DTYPES = ["float16", "bfloat16", "float32"]
SWAP = (0, 2, 1, 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(
    ("heads", "dim", "width", "start", "spans", "offset"),
    [
        ((32, 8), 128, 128, 0, "hh", 0),  # Qwen3
        ((8, 4), 256, 256, 0, "hh", 1),  # Gemma 3
        ((16, 2), 256, 64, 0, "hh", 1),  # Qwen3-Next
        ((40, 40), 128, 128, 0, "aa", 0),  # Wan
        ((48, 8), 128, 64, 0, "aa", 0),  # MiniMax
        ((40, 8), 128, 128, 0, "aa", 0),  # OLMo 2
        ((16, 16), 72, 72, 0, "hh", 0),
        ((128, 3), 128, 128, 0, "aa", 0),
        ((3, 1), 80, 32, 16, "a-", 0.5),
        ((5, 3), 7, 4, 1, "ha", 0),
        ((2, 3), 1024, 1024, 0, "-a", 0),
        ((2, 1), 4098, 4098, 0, "hh", 0),
    ],
)
def test_the_layer(device, rng, dtype, pairing, heads, dim, width, start, spans, offset):
    layer = RotaryEmbedding(dim, pairing=pairing, rotary_dim=width, rotary_start=start)
    ids = rng.integers(0, 100_000, (2, 5))
    Problem(rng, (2, 5), heads, dim, spans, dtype, offset, wide=pairing == "half").check(
        lambda q, k, **norm: layer(q, k, tensor(ids, "int64"), **norm),
        Rotation.by_base(ids, width, pairing, start=start),
    )


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd", "thd"])
@pytest.mark.parametrize("spans", ["hh", "aa"])
def test_layouts_scaling_and_the_inverse(device, rng, layout, spans):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    layer = RotaryEmbedding(32, layout=layout, scaling=scaling)
    angles = -(np.arange(7) + 9)[:, None] * layer.frequencies
    Problem(rng, (1 if layout == "thd" else 3, 7), (4, 2), 32, spans).check(
        lambda q, k, **norm: layer(q, k, 9, inverse=True, **norm),
        Rotation.by_angles(angles, "half", amplitude=layer.amplitude),
        lambda x: in_layout(x, layout),
    )


@pytest.mark.parametrize("pairing", [*PAIRINGS, "adjacent_to_half"])
@pytest.mark.parametrize("per_pair", [False, True])
@pytest.mark.parametrize("spans", ["hh", "aa", "-h"])
@pytest.mark.parametrize(("dim", "width", "start"), [(64, 64, 0), (96, 32, 32), (9, 6, 1)])
def test_tables_meet_the_tokens(device, rng, pairing, per_pair, spans, dim, width, start):
    """As many heads as tokens, so that tables that met the heads would pass the shape checks."""
    tables = sample(rng, (2, 2, 4, width // 2 if per_pair else width))
    options = {"pairing": pairing, "per_pair": per_pair, "rotary_start": start, "inverse": per_pair}
    Problem(rng, (2, 4), (4, 4), dim, spans, "bfloat16").check(
        lambda q, k, **norm: apply_rotary_pos_emb(q, k, *map(tensor, tables), **options, **norm),
        Applied(*tables[:, :, :, None], **options),
        lambda x: x.transpose(SWAP),
    )


@pytest.mark.parametrize("order", [(0, 1, 2, 3), SWAP, (1, 0, 2, 3)])
@pytest.mark.parametrize("seq", [1, 4])
def test_heads_are_found_without_unsqueeze_dim(device, rng, order, seq):
    tables = sample(rng, (2, 1, seq, 1, 16))
    given = [tensor(x.transpose(order)) for x in tables]
    Problem(rng, (3, seq), (4, 4), 16, "aa").check(
        lambda q, k, **norm: apply_rotary_pos_emb(q, k, *given, None, **norm),
        Applied(*tables),
        lambda x: x.transpose(order),
    )


@pytest.mark.parametrize("order", [SWAP, (3, 2, 1, 0)])
@pytest.mark.parametrize("spans", ["hh", "aa"])
def test_permuted_views(rng, order, spans):
    Problem(rng, (2, 5), (4, 2), 32, spans).check(
        RotaryEmbedding(32),
        Rotation.by_base(np.arange(5), 32, "half"),
        make=lambda x: transposed_view(x, order, grad=True),
    )


@pytest.mark.parametrize("window", [np.s_[:64], np.s_[64:], np.s_[1:65], np.s_[::2]])
@pytest.mark.parametrize("size", [64, 256])
def test_q_beside_its_gate(device, rng, window, size):
    both, weight = sample(rng, (2, 5, 4, 128), "bfloat16"), sample(rng, size)
    q, _ = RotaryEmbedding(64)(tensor(both, "bfloat16")[..., window], q_weight=tensor(weight))
    expected = HeadNorm(weight).forward(both[..., window])
    assert_close(q, Rotation.by_base(np.arange(5), 64, "half").forward(expected), noise=64)


def test_a_strided_weight(rng):
    q, weight = sample(rng, (2, 5, 4, 8)), sample(rng, 16)
    out, _ = RotaryEmbedding(8)(tensor(q), q_weight=tensor(weight)[::2])
    expected = HeadNorm(weight[::2]).forward(q)
    assert_close(out, Rotation.by_base(np.arange(5), 8, "half").forward(expected), noise=64)


@pytest.mark.parametrize("spans", ["hh", "aa"])
@pytest.mark.parametrize("dim", [64, 80])
def test_weight_gradients_over_many_tokens_repeat_exactly(device, rng, spans, dim):
    problem = Problem(rng, (3, 700), (7, 2), dim, spans, "bfloat16")
    rotation = Rotation.by_base(np.arange(700), dim, "half")
    first, second = (problem.check(RotaryEmbedding(dim), rotation)[2:] for _ in range(2))
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(values(a), values(b))


@pytest.mark.parametrize("pairing", ["half", "adjacent_to_half"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("heads", [(8, 1), (16, 1), (17, 2), (30, 3), (1, 22)])
def test_head_counts_that_leave_a_block_with_spare_rows(device, rng, pairing, dtype, heads):
    tables = sample(rng, (2, 2, 9, 128))
    Problem(rng, (2, 9), heads, 128, "hh", dtype).check(
        lambda q, k, **norm: apply_rotary_pos_emb(q, k, *map(tensor, tables), 2, pairing, **norm),
        Applied(*tables[:, :, :, None], pairing),
    )


def test_the_weight_of_an_operand_without_heads_gets_zero(rng):
    q, k = tensor(sample(rng, (2, 3, 2, 8)), grad=True), tensor(np.ones((2, 3, 0, 8)), grad=True)
    weight = tensor(sample(rng, 8), grad=True)
    RotaryEmbedding(8)(q, k, k_weight=weight)[0].sum().backward()
    assert_close(weight.grad, np.zeros(8))


def test_learned_tables_get_their_gradients(rng):
    (q, g), tables, weight = sample(rng, (2, 2, 5, 3, 8)), sample(rng, (2, 2, 5, 8)), sample(rng, 8)
    inputs = [tensor(x, grad=True) for x in (q, *tables, weight)]
    out, _ = apply_rotary_pos_emb(
        inputs[0], None, *inputs[1:3], 2, "adjacent_to_half", q_weight=inputs[3]
    )
    applied, norm = Applied(*tables[:, :, :, None], "adjacent_to_half"), HeadNorm(weight)
    assert_close(out, applied.forward(norm.forward(q)), noise=64)
    of_q, of_weight = norm.backward(q, applied.backward(g))
    expected = [of_q, *applied.table_gradients(norm.forward(q), g)[:, :, :, 0], of_weight]
    for actual, value in zip(gradients_of([out], inputs, [tensor(g)]), expected, strict=True):
        assert_close(actual, value, noise=64)


@pytest.mark.parametrize("packing", ["concat", "grouped"])
def test_split_qkv_across_heads(device, rng, packing):
    layer, problem = RotaryEmbedding(32), Problem(rng, (2, 5), (6, 2), 32, "aa", offset=1.0)
    v, of_v = sample(rng, (2, 2, 5, 2, 32))
    inputs = [tensor(x, grad=True) for x in (pack(*problem.xs, v, packing), *problem.weights)]
    outputs = layer.split_qkv(
        inputs[0], 6, 2, q_weight=inputs[1], k_weight=inputs[2], packing=packing, weight_offset=1
    )
    gradients = gradients_of(outputs, inputs, map(tensor, (*problem.gs, of_v)))
    rotation, of_xs = Rotation.by_base(np.arange(5), 32, "half"), []
    for i, (x, g, weight) in enumerate(zip(problem.xs, problem.gs, problem.weights, strict=True)):
        norm = HeadNorm(weight, offset=1.0)
        assert_close(outputs[i], rotation.forward(norm.forward(x)), noise=64)
        of_x, of_weight = norm.backward(x, rotation.backward(g))
        assert_close(gradients[1 + i], of_weight, noise=64)
        of_xs.append(of_x)
    assert_close(gradients[0], pack(*of_xs, of_v, packing), noise=64)


def test_refusals(rng):
    q, weight = tensor(sample(rng, (2, 3, 4, 8))), tensor(sample(rng, 8))
    with pytest.raises(ValueError, match="k_weight must be None without k"):
        RotaryEmbedding(8)(q, k_weight=weight)
    with pytest.raises(ValueError, match=r"q_weight must have shape \[8\], or \[32\]"):
        RotaryEmbedding(8)(q, q_weight=tensor(sample(rng, 16)))
    with pytest.raises(ValueError, match="cos must be the same for all heads"):
        apply_rotary_pos_emb(q, None, q, q, None, q_weight=weight)
    with pytest.raises(ValueError, match="q_weight must have at most 32768"):
        RotaryEmbedding(128)(
            tensor(sample(rng, (1, 1, 257, 128))), q_weight=tensor(sample(rng, 257 * 128))
        )
