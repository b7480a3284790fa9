"""The rules of apply_rotary_pos_emb, for every placement on a 2x2 mesh.

q has 6 heads, "h". A k with fewer has 2, "g", or 3, "n".
"""

import itertools

import paddle
import pytest

from tests.spmd_rules.placements import only, placement_of, spec
from tests.support.helpers import needs_rules

pytestmark = needs_rules

# The dimensions of q and of the tables, unsqueeze_dim and per_pair.
FORMS = [
    ("bhsd", "bsd", 1, False),
    ("bhsd", "1sp", 1, True),
    ("bhsd", "sd", None, False),
    ("bshd", "bsp", 2, False),
    ("sbhd", "s11d", None, False),
    ("shd", "sd", -2, False),
    ("bshd", "shd", None, False),
    ("bshd", "d", None, False),
]
BY_BATCH = FORMS[0]
DIRECTIONS = ["forward", "backward", "reverse"]


def every_placement(dims):
    return map("".join, itertools.product("-+" + dims, repeat=2))


def ask(direction, form, given, learned=False, k_heads="h", of_tables="--"):
    """The placements of the operands and of the tables, and of the learned tables' gradients."""
    layout, table, dim, per_pair = form
    dims = [layout, layout.replace("h", k_heads)][: len(given)]
    name = f"fused_rope_apply_{'qk'[: len(given)]}{'_learned' * learned}"
    rule = paddle.base.core.get_phi_spmd_rule(name + "_grad" * (direction == "backward"))
    attributes = (dim is not None, dim or 0, "half", per_pair, 0)
    operands, tables = list(map(spec, dims, given)), [spec(table, of_tables)] * 2
    if direction == "reverse":
        ins, outs = rule.infer_backward(*map(spec, dims), *tables, *operands, *attributes)
    else:
        gradients = list(map(spec, dims)) if learned and direction == "backward" else []
        ins, outs = rule.infer_forward(*operands, *tables, *gradients, *attributes)
    ins, outs = (list(map(placement_of, x, [*dims, table, table, *dims])) for x in (ins, outs))
    count = len(given)
    assert outs[:count] == ins[:count]
    assert ins[count + 2 :] in ([], ins[:count])  # The outputs' gradients.
    assert ins[count] == ins[count + 1]
    return ins[:count], ins[count], outs[count:]


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_tables_and_a_k_of_the_same_shape_follow_q(form, direction, learned):
    layout, table = form[:2]
    every = list(every_placement(layout))
    for q, k in zip(every, reversed(every), strict=True):
        kept = only(q, layout[:-1])
        of_tables = only(kept, table)
        summed = "".join(x if x == y else "+" for x, y in zip(kept, of_tables, strict=True))
        gradients = [summed] * 2 if learned and direction == "backward" else []
        for given in ([q], [q, k]):
            decided = ask(direction, form, given, learned)
            assert decided == ([kept] * len(given), of_tables, gradients)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["sh", "--"], ["sh", "s-"]),
        (["sh", "-n"], ["sh", "sn"]),
        (["s-", "-n"], ["s-", "sn"]),
        (["s-", "n-"], ["s-", "s-"]),
        (["hh", "nn"], ["hh", "nn"]),
    ],
)
def test_a_k_with_fewer_heads_keeps_its_own_sharding_of_them(direction, given, expected):
    assert ask(direction, BY_BATCH, given, k_heads="n")[0] == expected


@pytest.mark.parametrize(
    ("k_heads", "q", "expected", "gradient"),
    [
        ("g", "sh", ["sh", "sg"], "s+"),
        ("g", "hh", ["--", "--"], "--"),
        ("n", "sh", ["s-", "s-"], "s-"),
        ("1", "bh", ["b-", "b-"], "b-"),
    ],
)
def test_with_learned_tables_heads_are_sharded_only_if_both_counts_divide(
    k_heads, q, expected, gradient
):
    """A replicated k would add its part of the tables' gradients once for each shard of q."""
    for direction in DIRECTIONS:
        operands, _, gradients = ask(direction, BY_BATCH, [q, "--"], True, k_heads)
        assert operands == expected
        assert gradients == [gradient] * 2 * (direction == "backward")


def test_backward_slices_a_replicated_gradient_and_leaves_saved_shards_alone():
    assert ask("backward", BY_BATCH, ["-h", "--"], of_tables="s-")[:2] == (["sh", "sh"], "s-")


def test_bad_shapes_raise():
    with pytest.raises(ValueError, match="must broadcast to q's shape"):
        ask("forward", ("bhsd", "brd", 1, False), ["s-"])
