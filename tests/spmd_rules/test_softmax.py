"""The rules of masked_softmax_dropout, for every placement on a 2x2 mesh."""

import itertools

import paddle
import pytest

from tests.spmd_rules.placements import ABSENT, only, placement_of, spec
from tests.support.helpers import needs_rules

pytestmark = needs_rules
SCORES = "bhqk"


@pytest.mark.parametrize("ids", ["bhq", "h"])
@pytest.mark.parametrize("mask", [ABSENT, "bk", "1k", "b1qk", "1hqk", "bhq1", SCORES])
def test_rows_stay_sharded_where_they_have_ids_and_the_mask_follows(mask, ids):
    op = f"fused_{'masked' if mask == ABSENT else 'biased'}_softmax_dropout"
    rule, grad_rule = map(paddle.base.core.get_phi_spmd_rule, (op, f"{op}_grad"))
    others = [mask, *(dim if dim in ids else ABSENT for dim in "bhq")]
    for given in map("".join, itertools.product("-+bhqk", repeat=2)):
        kept, scores = only(given, ids), spec(SCORES, given)
        # The mask and the gradient are placed otherwise, and the rule follows the scores.
        specs = [spec(mask, only("kq", mask)), *map(spec, others[1:])]
        of_grad = grad_rule.infer_forward(scores, *specs, spec("1"), spec(SCORES, "hb"))
        for (ins, outs), last in [
            (rule.infer_forward(scores, *specs), [SCORES, "1"]),
            (rule.infer_backward(spec(SCORES), *specs, scores, spec("1")), [SCORES, "1"]),
            ((of_grad[0], of_grad[1][:1]), ["1", SCORES, SCORES]),
        ]:
            tensors = [SCORES, *others, *last]
            decided = [placement_of(*each) for each in zip(ins + outs, tensors, strict=True)]
            assert decided == [only(kept, dims) for dims in tensors]
        if mask != ABSENT:
            summed = "".join(x if x in f"-{mask}" else "+" for x in kept)
            assert placement_of(of_grad[1][1], mask) == summed
