import zlib

import ml_dtypes
import numpy as np
import paddle
import pytest

from fused_rope_paddle._ops import dispatch
from fused_rope_paddle._ops import norm as norm_ops

pytest.register_assert_rewrite("tests.support")

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU and a CUDA build of Paddle"))


@pytest.fixture(autouse=True)
def _current_device(request):
    paddle.set_device("gpu" if request.node.get_closest_marker("gpu") else "cpu")


@pytest.fixture(autouse=True)
def _warn_again():
    """Resets the warnings that are given once, so that every test can see them."""
    dispatch._warn_once.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test once with each device as the current one."""
    return request.param


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def float8_values(monkeypatch):
    """Reads a float8 output. A Paddle without that dtype is made to give its bits as uint8."""
    monkeypatch.setattr(norm_ops, "HAS_FLOAT8", True)
    return lambda x: x.numpy().view(ml_dtypes.float8_e4m3fn).astype(np.float64)
