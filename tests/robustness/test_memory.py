import json

import pytest

from tests.support.helpers import run_python


@pytest.mark.pooled
@pytest.mark.slow
@pytest.mark.unsanitized
def test_memory_is_flat_over_100_000_calls(device):
    """The bound is below a leak of the smallest block in one call out of ten."""
    growth = json.loads(run_python("-m", "tests.robustness.many_calls", device).splitlines()[-1])
    assert max(growth.values()) < 150_000, growth
