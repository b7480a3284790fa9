"""Devices that we have no kernels for. A real custom one stands for ROCm and XPU too."""

import re
from pathlib import Path
from unittest import mock

import paddle
import pytest

from fused_rope_paddle._compat import devices
from tests.support.catalogue import IN_PROGRAMS
from tests.support.helpers import compile_library, run_python


@pytest.mark.skipif(
    paddle.is_compiled_with_cuda(), reason="GPU builds of Paddle load no custom device"
)
def test_on_a_custom_device(tmp_path):
    compile_library(Path(__file__).with_name("toy_device.cc"), tmp_path)
    arguments = "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("on_toy_device.py")
    # The device has no kernel that copies a view, so Paddle must make none.
    output = run_python(*arguments, CUSTOM_DEVICE_ROOT=str(tmp_path), FLAGS_use_stride_kernel="0")
    count = 5 + len(IN_PROGRAMS)
    assert re.search(f"{count} passed|{count - 1} passed, 1 skipped", output)


@pytest.mark.parametrize("name", ["ROCm", "XPU"])
def test_a_build_for_one_is_noticed(monkeypatch, name):
    monkeypatch.setattr(paddle, f"is_compiled_with_{name.lower()}", lambda: True)
    assert devices._other_devices() == [name]


@pytest.mark.parametrize("has_cuda", [True, False])
def test_a_gpu_is_another_device_unless_it_is_cudas(monkeypatch, has_cuda):
    monkeypatch.setattr(devices, "HAS_CUDA", has_cuda)
    place = mock.Mock(is_cpu_place=lambda: False, is_gpu_place=lambda: True)
    assert devices.on_other_device([mock.Mock(paddle.Tensor, place=place), None]) != has_cuda
