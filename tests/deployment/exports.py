"""Saves models inside unfused(), and checks them in a process that lacks the package."""

import importlib.util
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import unfused
from fused_rope_paddle._compat.registry import SCHEMAS
from tests.support.helpers import run_python

needs_onnx = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("paddle2onnx", "onnxruntime"))),
    reason="needs the extra `onnx`, which `make` installs up to Python 3.12",
)


def ops_of_ours(path):
    """The number of times that the saved program names one."""
    (program,) = (x for x in (Path(f"{path}.json"), Path(f"{path}.pdmodel")) if x.exists())
    return sum(map(program.read_bytes().count, (name.encode() for name in SCHEMAS)))


def specs_for(calls):
    """What differs between the calls is left open."""
    return [
        InputSpec(
            [n[0] if len({*n}) == 1 else None for n in zip(*(x.shape for x in each), strict=True)],
            each[0].dtype.name,
            f"x{i}",
        )
        for i, each in enumerate(zip(*calls, strict=True))
    ]


class Exports:
    """One process runs them all, as it takes seconds to start."""

    def __init__(self, folder):
        self._folder, self._expected = folder, {}

    def add(self, name, model, calls, expected, specs=None):
        """For each call there is a list of arrays in `calls`, and one in `expected`."""
        path = self._folder / name
        with unfused():
            paddle.jit.save(model, str(path), specs or specs_for(calls))
        assert not ops_of_ours(path)
        Path(f"{path}.inputs").write_bytes(pickle.dumps(calls))
        self._expected[path] = expected

    def check(self, tolerance=1e-4):
        run_python(Path(__file__).with_name("alone.py"), *self._expected)
        for path, expected in self._expected.items():
            roads = pickle.loads(Path(f"{path}.outputs").read_bytes())
            assert len(roads) == 3
            for road, outputs in roads.items():
                pairs = zip(*map(paddle.utils.flatten, (outputs, expected)), strict=True)
                for out, value in pairs:
                    where = f"{path.name}, {road}"
                    assert out.shape == value.shape, where
                    assert np.isfinite(value).all(), where
                    np.testing.assert_allclose(out, value, 0, tolerance, err_msg=where)
