"""Runs in a process whose Paddle has loaded toy_device.cc."""

import sys

import numpy as np
import paddle
import pytest
from paddle.incubate.nn import functional as incubate

import fused_rope_paddle
from fused_rope_paddle import __main__ as self_check
from fused_rope_paddle.patching.sandbox import scratch_program
from tests.patching import rotations
from tests.patching.support import caller_of, fused_calls
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import Rotation


def test_the_self_check_names_it(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fused_rope_paddle"])
    assert self_check.main() == 0
    assert "\ntoy: not supported" in capsys.readouterr().out


def test_a_direct_call_is_refused(rng):
    paddle.set_device("toy")
    with pytest.raises(ValueError, match=r"q must be on the CPU.*toy"):
        fused_rope_paddle.fused_rotary_position_embedding(tensor(sample(rng, (2, 5, 3, 8))))


def test_a_patched_model_runs_its_own_function_there(rng):
    x, (cos, sin) = sample(rng, (2, 5, 3, 8)), sample(rng, (2, 5, 8))
    expected = Rotation(cos, sin, "half").forward(x).swapaxes(1, 2)
    arrays, model = (x.swapaxes(1, 2), cos[None], sin[None]), caller_of(rotations.plain)

    def run():
        q, *tables = map(tensor, arrays)
        return model(q, None, *tables)[0]

    paddle.set_device("toy")
    with fused_rope_paddle.patch(model):
        for device, expected_calls in [("toy", 0), ("cpu", 1), ("toy", 0)]:
            paddle.set_device(device)
            out, calls = fused_calls(run)
            assert calls == expected_calls
            assert_close(out, expected)


def test_the_built_in_keeps_its_calls_there(rng, monkeypatch):
    def built_in(q):
        return "the built-in's result"

    monkeypatch.setattr(incubate, "fused_rotary_position_embedding", built_in)
    x = sample(rng, (2, 5, 3, 8))
    with fused_rope_paddle.patch(), fused_rope_paddle.patch() as again:
        assert not again.replaced
        rope, on_cpu = incubate.fused_rotary_position_embedding, tensor(x)
        paddle.set_device("toy")
        assert rope(tensor(x)) == rope(q=tensor(x)) == "the built-in's result"
        assert_close(rope(on_cpu)[0], Rotation.by_base(np.arange(5), 8, "adjacent").forward(x))
        with scratch_program():
            assert rope(paddle.static.data("q", x.shape)) == "the built-in's result"
    assert incubate.fused_rotary_position_embedding is built_in
