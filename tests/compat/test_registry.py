"""Each eager call of any custom op copies the eager registry, so ours stay out of it."""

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


def test_importing_registers_nothing_twice():
    logs_too = "import os; os.dup2(1, 2); import fused_rope_paddle"
    assert "registered" not in run_python("-c", logs_too)


def test_plain_calls_add_nothing_to_it():
    assert run_python("-c", PROBE).split() == ["fused_rope_recorder"]
