"""Each example compares with its reference itself, and fails if they differ."""

import re

import pytest

from tests.support.helpers import needs_rules, run_python


@needs_rules
@pytest.mark.launch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "head_ranks", "placements"),
    [(2, 1, "[Shard(dim=1)]"), (4, 2, "[Shard(dim=1), Shard(dim=2)]")],
)
def test_sharded_training_matches_one_rank(ranks, head_ranks, placements):
    script = ["examples.train_sharded", "--head-ranks", head_ranks]
    output = run_python("-m", "examples.launch", ranks, *script)
    assert f"head_dim]: {placements}\n" in output
    losses = [float(x) for x in re.findall(r"^ +\d+ +\S+ +(\S+) +\S+$", output, re.MULTILINE)]
    assert len(losses) == 20
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.download
@pytest.mark.slow
def test_real_weights_generate_an_answer():
    assert "Paris" in run_python("-m", "examples.generate", "--max-tokens", 12)
