"""The rules of rms_norm_rope and split_qkv, for every placement on a 2x2 mesh."""

import itertools

import paddle
import pytest

from tests.spmd_rules.placements import ABSENT, only, placement_of, spec
from tests.support.helpers import needs_rules

pytestmark = needs_rules
COMMON = (1e-6, 1.0, "")


def check(op, attributes, inputs, outputs, given, kept):
    """Tensors are their dimensions' letters. x is placed as `given`, and must end up as `kept`."""

    def expected(tensors):  # The packed dimension holds the heads.
        return [only(kept if "w" in dims else kept.replace("w", "h"), dims) for dims in tensors]

    def decided(attrs, tensors):
        return list(map(placement_of, attrs, tensors))

    rule, grad_rule = map(paddle.base.core.get_phi_spmd_rule, (op, f"{op}_grad"))
    specs = [spec(inputs[0], given), *map(spec, inputs[1:])]
    of_outputs = [spec(dims, given.replace("w", "h")) for dims in outputs]
    for ins, outs in (
        rule.infer_forward(*specs, *attributes),
        rule.infer_backward(*map(spec, inputs), *of_outputs, *attributes),
    ):
        assert decided(ins + outs, inputs + outputs) == expected(inputs + outputs)

    ins, outs = grad_rule.infer_forward(*specs, *map(spec, outputs), *attributes)
    assert decided(ins, inputs + outputs) == expected(inputs + outputs)
    partial = "".join("-" if x == "-" else "+" for x in kept)
    assert decided(outs, inputs) == [kept] + [partial] * int(op[-1])


@pytest.mark.parametrize("table", ["bshd", "s1d", "b1hd", "d"])
@pytest.mark.parametrize("weights", [0, 1])
def test_rms_norm_rope_shards_all_but_the_last_dimension(table, weights):
    inputs = ["bshd", *["d"] * weights, table, table]
    for given in map("".join, itertools.product("-+bshd", repeat=2)):
        check(
            f"fused_rms_norm_rope_{weights}",
            (*COMMON, "half"),
            inputs,
            ["bshd"],
            given,
            only(given, "bsh"),
        )


@pytest.mark.parametrize("ids", ["s", "bs", ABSENT])
@pytest.mark.parametrize("packing", ["concat", "grouped"])
@pytest.mark.parametrize(("layout", "packed"), [("bshd", "bsw"), ("sbhd", "sbw"), ("bhsd", "bsw")])
def test_split_qkv_shards_tokens_and_whole_groups(layout, packed, packing, ids):
    attributes = (*COMMON, packing, "qk", 6, 6, 16, layout, "half", 0, 0)
    for given in map("".join, itertools.product("-+bsw", repeat=2)):
        # Six groups divide over two ranks, but not over four.
        free = "b" + "s" * (ids != ABSENT) + "w" * (packing == "grouped" and given != "ww")
        inputs = [packed, "d", "d", ABSENT, ids]
        check("fused_rope_split_qkv_2", attributes, inputs, [layout] * 3, given, only(given, free))
