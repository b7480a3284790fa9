"""The rules' decisions, for every placement on a 2x2 mesh, in one process."""

import itertools

import paddle
import pytest

from tests.spmd_rules.placements import ABSENT, only, placement_of, spec
from tests.support.helpers import needs_rules

pytestmark = needs_rules

PLACEMENTS = ["".join(pair) for pair in itertools.product("-+bshd", repeat=2)]
ANGLE_INPUTS = ("cos", "sin", "radians", "frequencies", "position_ids")

# The dimensions of each angle input, and those of them that may follow q.
SOURCES = {
    "exact tables": {"cos": "sd", "sin": "sd"},
    "per-batch tables": {"cos": "bs1d", "sin": "bs1d"},
    "radians": {"radians": "1s1d"},
    "tables and ids": {"cos": "rd", "sin": "rd", "position_ids": "bs"},
    "base and ids": {"position_ids": "s"},
    "shared ids": {"position_ids": "1s"},
    "several axes": {"frequencies": "ap", "position_ids": "abs"},
}


def ask(direction, layout, operands, source, angle_placement="--", prefix="fused_rope_"):
    """The placements that the rule gives to the operands, and to each angle input by name."""
    op = prefix + "qkv"[: len(operands)]
    rule = paddle.base.core.get_phi_spmd_rule(op + "_grad" * (direction == "backward"))
    angle_dims = [source.get(name, ABSENT) for name in ANGLE_INPUTS]
    angles = [spec(dims, only(angle_placement, dims)) for dims in angle_dims]
    given = [spec(layout, placement) for placement in operands]
    if direction == "reverse":
        inputs, outputs = rule.infer_backward(
            *(spec(layout) for _ in given), *angles, *given, layout
        )
    else:
        inputs, outputs = rule.infer_forward(*given, *angles, layout)
    count = len(operands)
    decided = [placement_of(attr, layout) for attr in outputs]
    assert [placement_of(attr, layout) for attr in inputs[:count]] == decided
    others = map(placement_of, inputs[count:], angle_dims)
    return decided, dict(zip(ANGLE_INPUTS, others, strict=True))


def following(tokens, own):
    """An operand takes q's token sharding, and keeps its heads' if those mesh axes are free."""
    clash = any(x == "h" and token != "-" for x, token in zip(own, tokens, strict=True))
    heads = "--" if clash else only(own, "h")
    return "".join(max(pair) for pair in zip(tokens, heads, strict=True))


@pytest.mark.parametrize("direction", ["forward", "backward", "reverse"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd"])
@pytest.mark.parametrize("source", SOURCES)
def test_everything_follows_q_on_batch_and_sequence(direction, layout, source):
    for q in PLACEMENTS:
        tokens = only(q, "bs")
        for k, v in zip(PLACEMENTS, reversed(PLACEMENTS), strict=True):
            operands, angles = ask(direction, layout, [q, k, v], SOURCES[source])
            assert operands == [only(q, "bsh"), following(tokens, k), following(tokens, v)]
            assert angles == {x: only(tokens, SOURCES[source].get(x, "")) for x in ANGLE_INPUTS}


@pytest.mark.parametrize("direction", ["forward", "backward", "reverse"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd"])
@pytest.mark.parametrize("source", ["base and ids", "shared ids", "several axes"])
def test_so_it_does_in_the_layers_ops(direction, layout, source):
    given = SOURCES[source]
    for q, k in zip(PLACEMENTS, reversed(PLACEMENTS), strict=True):
        tokens = only(q, "bs")
        for count in (1, 2):
            operands, angles = ask(
                direction, layout, [q, k][:count], given, "--", "fused_rope_layer_"
            )
            assert operands == [only(q, "bsh"), following(tokens, k)][:count]
            assert angles == {x: only(tokens, given.get(x, "")) for x in ANGLE_INPUTS}


@pytest.mark.parametrize("direction", ["forward", "backward", "reverse"])
def test_packed_tokens_shard_like_a_sequence(direction):
    for q in map("".join, itertools.product("-+thd", repeat=2)):
        operands, angles = ask(direction, "thd", [q], {"position_ids": "t"})
        assert (operands, angles["position_ids"]) == ([only(q, "th")], only(q, "t"))


@pytest.mark.parametrize("direction", ["forward", "backward", "reverse"])
@pytest.mark.parametrize("source", [{}, {"cos": "rd", "sin": "rd"}], ids=["base", "long tables"])
def test_a_shard_that_cannot_know_its_place_is_gathered(direction, source):
    """Our Python would add ids here, but a direct call of the op must be right too."""
    for q in PLACEMENTS:
        assert ask(direction, "bshd", [q], source)[0] == [only(q, "bh")]


def test_k_sharded_by_heads_moves_to_the_sequence():
    operands, angles = ask("forward", "sbhd", ["s-", "h-"], SOURCES["exact tables"])
    assert (operands, angles["cos"], angles["sin"]) == (["s-", "s-"], "s-", "s-")


def test_tables_that_ids_index_are_replicated():
    source = {"cos": "sd", "sin": "sd", "position_ids": "s"}
    _, angles = ask("forward", "bshd", ["s-"], source, angle_placement="sd")
    assert (angles["cos"], angles["position_ids"]) == ("--", "s-")


@pytest.mark.parametrize("source", ["exact tables", "tables and ids"])
def test_backward_slices_a_replicated_gradient_and_leaves_saved_shards_alone(source):
    operands, angles = ask("backward", "bshd", ["--", "-h"], SOURCES[source], angle_placement="s-")
    assert operands == ["s-", "sh"]
    assert "s-" in angles.values()


def test_bad_shapes_raise():
    with pytest.raises(ValueError, match="position_ids must have shape"):
        ask("forward", "bshd", ["s-"], {"position_ids": "r"})


def test_a_rule_reads_as_many_attributes_as_it_is_given():
    rule = paddle.base.core.get_phi_spmd_rule("fused_rope_q")
    inputs = [spec("bshd", "h-"), *[spec(ABSENT)] * len(ANGLE_INPUTS)]
    for attributes in [(), ("bshd", "adjacent", 0, 8)]:
        assert placement_of(rule.infer_forward(*inputs, *attributes)[1][0], "bshd") == "h-"
    with pytest.raises(ValueError, match="rotary_dim must have an even width, got 7"):
        rule.infer_forward(*inputs, "bshd", "adjacent", 0, 7)
    with pytest.raises(ValueError, match="fused_rope_q has 9 attributes, got 10"):
        rule.infer_forward(*inputs, *["bshd"] * 10)
