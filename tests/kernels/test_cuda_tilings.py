"""Shapes that are large or odd enough to reach each way in which the GPU shares out a rotation."""

import numpy as np
import pytest

from fused_rope_paddle import RotaryEmbedding, apply_rotary_pos_emb
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import PAIRINGS, assert_close, gradients_of, in_layout, sample, tensor
from tests.support.oracle import Applied, Rotation

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("with_ids", [False, True])
def test_tables_shared_by_batches_that_are_walked_in_uneven_stretches(rng, with_ids):
    x, (cos, sin) = sample(rng, (3, 1201, 32, 128)), sample(rng, (2, 1201, 128))
    ids = rng.integers(0, 1201, (3, 1201)) if with_ids else np.arange(1201)
    given = tensor(ids, "int64") if with_ids else None
    out = rope(tensor(x), None, None, tensor(sin), tensor(cos), given)[0]
    assert_close(out, Rotation(cos[ids], sin[ids], "adjacent").forward(x))


@pytest.mark.parametrize(("batch", "heads"), [(1, 33), (3, 17), (19, 1)])
def test_tables_shared_by_streams_that_are_walked_in_uneven_stretches(rng, batch, heads):
    x, tables = sample(rng, (batch, heads, 2503, 128)), sample(rng, (2, 1, 2503, 128))
    out, _ = apply_rotary_pos_emb(tensor(x), None, *map(tensor, tables))
    assert_close(out, Applied(*tables[:, :, None], "half").forward(x))


@pytest.mark.parametrize("heads", [1, 9, 13, 66])
def test_heads_as_streams_in_groups_of_any_size(rng, heads):
    x = sample(rng, (2, 37, heads, 64))
    out, _ = RotaryEmbedding(64, layout="bhsd")(tensor(x.swapaxes(1, 2)))
    assert_close(out, Rotation.by_base(np.arange(37), 64, "half").forward(x).swapaxes(1, 2))


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize("heads", [1, 3, 11, 17])
@pytest.mark.parametrize(("dim", "width"), [(72, 72), (100, 100), (80, 20), (34, 34), (302, 270)])
def test_each_width_of_vector_and_rows_of_several_heads(rng, dim, width, heads, pairing):
    """With one head, a row is made of batches."""
    x, g = sample(rng, (2, 5, 37, heads, dim), "bfloat16")
    leaf = tensor(x, "bfloat16", grad=True)
    out, _ = RotaryEmbedding(dim, rotary_dim=width, pairing=pairing)(leaf, positions=90_000)
    rotation = Rotation.by_base(90_000 + np.arange(37), width, pairing)
    assert_close(out, rotation.forward(x))
    assert_close(*gradients_of([out], [leaf], [tensor(g, "bfloat16")]), rotation.backward(g))


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd"])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "width", "start", "pairing"),
    [
        ((3, 1301), (2, 1), 34, 34, 0, "half"),
        ((2, 311), (37, 5), 130, 130, 0, "adjacent"),
        ((2, 67), (131, 3), 226, 54, 3, "half"),
        ((701, 1), (5, 2), 6, 6, 0, "half"),
        ((1, 5), (3, 3), 4094, 4094, 0, "half"),  # A head that fills a tile.
        ((1, 5), (3, 3), 8190, 8190, 0, "half"),  # One that outgrows it.
    ],
)
def test_tiles_in_shared_memory(rng, layout, in_place, tokens, heads, dim, width, start, pairing):
    data = [sample(rng, (*tokens, h, dim), "float16") for h in heads]
    layer = RotaryEmbedding(
        dim, rotary_dim=width, rotary_start=start, pairing=pairing, layout=layout
    )
    operands = [tensor(in_layout(x, layout), "float16") for x in data]
    outputs = (layer.rotate_ if in_place else layer)(*operands, 7)
    rotation = Rotation.by_base(7 + np.arange(tokens[1]), width, pairing, start=start)
    for out, x in zip(outputs, data, strict=True):
        assert_close(out, in_layout(rotation.forward(x), layout))


@pytest.mark.parametrize("table_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("dim", "width"), [(6, 2), (34, 34), (302, 270)])
def test_a_tile_reads_ahead_only_the_rows_that_tables_have(rng, table_dtype, dim, width):
    x, (cos, sin) = (
        sample(rng, (3, 1301, 3, dim), "bfloat16"),
        sample(rng, (2, 9, width), table_dtype),
    )
    ids = rng.choice([*range(9), -1, 9, 2**40], (3, 1301))
    tables = (tensor(table, table_dtype) for table in (sin, cos))
    out = rope(tensor(x, "bfloat16"), None, None, *tables, tensor(ids, "int64"), False)[0]
    expected = Rotation(cos[ids % 9], sin[ids % 9], "half").forward(x)
    expected[ids != ids % 9, :, :width] = np.nan
    assert_close(out, expected)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("k_comes_first", [False, True])
@pytest.mark.parametrize(("dim", "gap"), [(64, 0), (64, 1), (64, 4), (34, 0), (34, 6), (100, 2)])
def test_a_lone_q_and_k_at_any_distance(rng, in_place, k_comes_first, dim, gap):
    x, ids = sample(rng, (2, 3, 301, 1, dim), "bfloat16"), rng.integers(0, 9999, (3, 301))
    size, starts = x[0].size, [0, x[0].size + gap][:: -1 if k_comes_first else 1]
    memory = sample(rng, 2 * size + gap, "bfloat16")
    for start, each in zip(starts, x, strict=True):
        memory[start : start + size] = each.ravel()
    whole, layer = tensor(memory, "bfloat16"), RotaryEmbedding(dim)
    operands = [whole[start : start + size].reshape(x[0].shape) for start in starts]
    outputs = (layer.rotate_ if in_place else layer)(*operands, tensor(ids, "int64"))
    for out, each in zip(outputs, x, strict=True):
        assert_close(out, Rotation.by_base(ids, dim, "half").forward(each))


@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_tile_in_place_leaves_the_heads_between_its_runs(rng, first):
    x = sample(rng, (2, 500, 9, 38), "bfloat16")
    packed = tensor(x, "bfloat16")
    RotaryEmbedding(38).rotate_(packed[:, :, first:4], packed[:, :, 5:7])
    chosen = np.r_[first:4, 5:7]
    x[:, :, chosen] = Rotation.by_base(np.arange(500), 38, "half").forward(x[:, :, chosen])
    assert_close(packed, x)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("table_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("per_pair", [False, True])
@pytest.mark.parametrize(("dim", "width"), [(42, 30), (40, 40), (96, 24)])
@pytest.mark.parametrize("learned", [False, True])
def test_tables_of_an_odd_number_of_pairs_or_vectors(
    rng, pairing, table_dtype, per_pair, dim, width, learned
):
    x, g = sample(rng, (2, 3, 401, 3, dim), "bfloat16")
    tables = sample(rng, (2, 1, 401, width // 2 if per_pair else width), table_dtype)
    leaves = [tensor(x, "bfloat16", grad=True)]
    leaves += [tensor(table, table_dtype, grad=learned) for table in tables]
    options = {"pairing": pairing, "per_pair": per_pair, "inverse": per_pair}
    out, _ = apply_rotary_pos_emb(leaves[0], None, *leaves[1:], 2, **options)
    applied = Applied(*tables[:, :, :, None], **options)
    assert_close(out, applied.forward(x))
    expected = [applied.backward(g), *applied.table_gradients(x, g)[:, :, :, 0]]
    gradients = gradients_of([out], leaves[: 3 if learned else 1], [tensor(g, "bfloat16")])
    for actual, value in zip(gradients, expected, strict=False):
        assert_close(actual, value, noise=64)
