"""Shapes that are large or odd enough to reach each way in which the GPU shares out the norm."""

import numpy as np
import pytest

from fused_rope_paddle import RotaryEmbedding, apply_rotary_pos_emb, rms_norm_rope
from tests.support.helpers import PAIRINGS, assert_close, gradients_of, in_layout, sample, tensor
from tests.support.oracle import Applied, RmsNorm, Rotation
from tests.support.qk_norm_cases import Problem

pytestmark = pytest.mark.gpu
SOURCES = ["base", "tables", "float32 tables"]


def check(rng, problem, source, pairing, window=None, table_batches=1):
    _, seq, _, dim = problem.xs[0].shape
    window = window or dim
    if source == "base":
        layer = RotaryEmbedding(dim, rotary_dim=window, pairing=pairing)
        problem.check(layer, Rotation.by_base(np.arange(seq), window, pairing))
        return
    dtype = problem.dtype if source == "tables" else "float32"
    tables = sample(rng, (2, table_batches, seq, window), dtype)
    given = [tensor(table, dtype) for table in tables]
    problem.check(
        lambda q, k, **norm: apply_rotary_pos_emb(q, k, *given, 2, pairing, False, **norm),
        Applied(*tables[:, :, :, None], pairing),
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("window", [64, 40, 36, 34])
@pytest.mark.parametrize(("heads", "spans"), [((1, 1), "hh"), ((8, 8), "h-"), ((8, 3), "aa")])
def test_each_width_of_vector(rng, dtype, pairing, source, window, heads, spans):
    check(rng, Problem(rng, (1, 301), heads, 64, spans, dtype), source, pairing, window)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("window", [64, 40, 36, 34])
def test_tables_that_lie_differently(rng, pairing, window):
    tables = sample(rng, (2, 2, 301, window), "bfloat16")
    cos = tensor(np.tile(tables[0], 2), "bfloat16")[:, :, :window]
    sin = tensor(tables[1], "bfloat16")
    Problem(rng, (2, 301), (5, 2), 64, "ha", "bfloat16", offset=1.0).check(
        lambda q, k, **norm: apply_rotary_pos_emb(q, k, cos, sin, 2, pairing, False, **norm),
        Applied(*tables[:, :, :, None], pairing),
    )


@pytest.mark.huge
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("spans", "pairing", "table_batches"), [("hh", "half", 1), ("aa", "adjacent", 2)]
)
def test_work_that_is_large_enough_for_long_rows_or_lockstep(
    rng, source, spans, pairing, table_batches
):
    problem = Problem(rng, (2, 4327), (30, 8), 128, spans, "bfloat16")
    check(rng, problem, source, pairing, table_batches=table_batches)


@pytest.mark.huge
def test_work_that_is_large_enough_for_two_waves(rng):
    check(rng, Problem(rng, (3, 5101), (40, 8), 128, "aa", "bfloat16"), "tables", "half")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("pairing", "window"), [("half", 48), ("adjacent", 128)])
@pytest.mark.parametrize("heads", [64, 80, 96])
def test_backward_with_its_states_in_each_place(rng, dtype, source, pairing, window, heads):
    """Rows of 512, 640 and 768 threads, over three steps or more. The short window goes by L1."""
    check(rng, Problem(rng, (1, 277), (heads, 1), 128, "aa", dtype), source, pairing, window)


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize(("heads", "dim"), [(8, 64), (5, 72), (1, 1024)])
def test_backward_over_several_steps_with_no_weight(rng, pairing, heads, dim):
    x, g = sample(rng, (2, 5003, heads, dim), "bfloat16")
    tables = sample(rng, (2, 5003, 1, dim), "bfloat16")
    given = tensor(x, "bfloat16", grad=True)
    out = rms_norm_rope(given, *(tensor(t, "bfloat16") for t in tables), pairing=pairing)
    (gradient,) = gradients_of([out], [given], [tensor(g, "bfloat16")])
    expected, _ = RmsNorm(np.ones(dim), 1e-6).backward(x, Applied(*tables, pairing).backward(g))
    assert_close(gradient, expected, noise=64)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("heads", "dim", "spans"),
    [
        ((2, 1), 12288, "hh"),  # The most that some instances hold, and more than others do.
        ((2, 1), 32768, "h-"),
        ((1, 1), 18002, "hh"),
        ((256, 3), 128, "aa"),
        ((255, 2), 126, "ah"),
    ],
)
def test_units_in_pieces(rng, source, heads, dim, spans):
    check(rng, Problem(rng, (2, 53), heads, dim, spans, "bfloat16"), source, "half")


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd"])
def test_many_short_batches(rng, layout):
    problem = Problem(rng, (1009, 3), (12, 4), 64, "hh", "bfloat16")
    rotation = Rotation.by_base(np.arange(3), 64, "half")
    problem.check(RotaryEmbedding(64, layout=layout), rotation, lambda x: in_layout(x, layout))


@pytest.mark.parametrize("spans", ["hh", "aa"])
@pytest.mark.parametrize("source", ["tables", "base"])
@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "pairing"),
    [
        ((2, 9001), (1, 1), 40, "adjacent"),
        ((3, 1100), (3, 2), 136, "half"),
        ((2, 700), (26, 3), 304, "half"),
        ((1, 300), (33, 1), 504, "adjacent"),
        ((2, 150), (200, 1), 48, "half"),
    ],
)
def test_the_norm_over_several_steps_with_teams_of_any_size(
    rng, spans, source, tokens, heads, dim, pairing
):
    check(rng, Problem(rng, tokens, heads, dim, spans, "bfloat16"), source, pairing)


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd"])
@pytest.mark.parametrize("batch", [2, 7, 9, 11, 12, 16])
@pytest.mark.parametrize(("heads", "dim"), [((1, 1), 64), ((3, 2), 72), ((8, 5), 40)])
def test_the_norm_takes_some_batches_as_more_heads(rng, layout, batch, heads, dim):
    """All of them, some at a time, or with 11 none."""
    problem = Problem(rng, (batch, 211), heads, dim, "hh", "bfloat16")
    rotation = Rotation.by_base(np.arange(211), dim, "half")
    problem.check(RotaryEmbedding(dim, layout=layout), rotation, lambda x: in_layout(x, layout))


@pytest.mark.parametrize("batch", [11, 12])
def test_batches_of_few_heads_take_turns_with_the_norms_tables(rng, batch):
    tables = sample(rng, (2, 1, 4001, 48), "bfloat16")
    given = [tensor(table, "bfloat16") for table in tables]
    Problem(rng, (batch, 4001), (2, 1), 48, "hh", "bfloat16").check(
        lambda q, k, **norm: apply_rotary_pos_emb(q, k, *given, 2, "adjacent_to_half", **norm),
        Applied(*tables[:, :, :, None], "adjacent_to_half"),
    )


@pytest.mark.parametrize("dim", [64, 512, 528, 1040])
def test_each_of_many_queued_norms_takes_its_own_base(rng, dim):
    """A launch lists the frequencies of up to 256 pairs among its parameters, or computes them."""
    x, bases = sample(rng, (1, 300, 3, dim)), rng.uniform(100, 10**6, 40)
    qkv, layers = tensor(x.reshape(1, 300, -1)), [RotaryEmbedding(dim, base=b) for b in bases]
    outputs = [layer.split_qkv(qkv, 1, 1)[0] for layer in layers]
    for out, base in zip(outputs, bases, strict=True):
        rotation = Rotation.by_base(np.arange(300), dim, "half", base=base)
        assert_close(out, rotation.forward(x[:, :, :1]))
