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
    """Before 3.2, Paddle logs each recorder as it skips it, and from 3.0 its three orders too."""
    output = run_python("-c", "import os; os.dup2(1, 2); import fused_rope_paddle")
    lines = [line for line in output.splitlines() if "registered" in line]
    version = f"{paddle.version.major}.{paddle.version.minor}"
    assert len(lines) <= {"2.6": 2, "3.0": 8, "3.1": 8}.get(version, 0)
    assert all("fused_rope_recorder" in line for line in lines)


def test_plain_calls_add_nothing_to_it():
    assert run_python("-c", PROBE).split() == ["fused_rope_recorder"]
