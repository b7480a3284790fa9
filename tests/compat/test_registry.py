"""Each eager call of any custom op copies the eager registry, so ours stay out of it."""

import paddle

from tests.support.helpers import run_python

PROBE = """
import numpy as np, numpy.random, paddle
from fused_rope_paddle._compat.registry import SCHEMAS
from tests.support.catalogue import CATALOGUE

paddle.set_device("cpu")
for entry in CATALOGUE.values():
    entry.call(*entry.tensors(entry.draw(np.random.default_rng(0)), grad=True))
for name in [*SCHEMAS, *(f"{name}_eager" for name in SCHEMAS), "fused_rope_recorder"]:
    try:
        paddle.base.core.eager._get_custom_operator_inplace_map(name)
        print(name)
    except (RuntimeError, IndexError):
        pass
"""


def test_importing_registers_none_of_the_ops_twice():
    """Before 3.2, Paddle logs a line for each recorder as it skips them."""
    output = run_python("-c", "import os; os.dup2(1, 2); import fused_rope_paddle")
    lines = [line for line in output.splitlines() if "registered" in line]
    is_old = (paddle.version.major, paddle.version.minor) in (("2", "6"), ("3", "0"), ("3", "1"))
    assert len(lines) <= 2 * is_old
    assert all("fused_rope_recorder" in line for line in lines)


def test_plain_calls_add_nothing_to_it():
    assert run_python("-c", PROBE).split() == ["fused_rope_recorder"]
