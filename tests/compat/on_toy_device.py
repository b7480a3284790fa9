"""Runs in a process whose Paddle has loaded toy_device.cc."""

from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.incubate.nn import functional as incubate

import fused_rope_paddle
from fused_rope_paddle._compat import distributed
from fused_rope_paddle._self_check.report import run_steps
from tests.patching import rotations
from tests.patching.support import caller_of, fused_calls
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS
from tests.support.helpers import assert_close, needs_rules, sample, static_mode, tensor
from tests.support.oracle import Rotation


def test_the_self_check_names_it():
    outcome = run_steps("")
    assert (outcome.passed, outcome.devices) == (True, ["cpu"])
    assert outcome.lines[-1].startswith("toy: not supported")


@needs_rules
def test_ids_there_are_refused_before_paddle_reshards_them(rng):
    paddle.set_device("cpu")
    mesh, placements = paddle.distributed.ProcessMesh([0]), [paddle.distributed.Shard(1)]
    q = paddle.distributed.shard_tensor(tensor(sample(rng, (2, 5, 3, 8))), mesh, placements)
    ids = tensor(np.arange(5), "int64", place=paddle.CustomPlace("toy", 0))
    with (
        mock.patch.object(distributed, "call_eagerly", side_effect=AssertionError),
        pytest.raises(ValueError, match=r"positions must be on q's device, .*cpu.*got .*toy"),
    ):
        fused_rope_paddle.RotaryEmbedding(8)(q, positions=ids)


def test_a_direct_call_is_refused(rng):
    paddle.set_device("toy")
    with pytest.raises(ValueError, match=r"q must be on the CPU.*toy"):
        fused_rope_paddle.fused_rotary_position_embedding(tensor(sample(rng, (2, 5, 3, 8))))


@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_unfused_calls_run_there(rng, name):
    paddle.set_device("toy")
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    with fused_rope_paddle.unfused():
        entry.check(entry.call(*entry.tensors(arrays)), arrays)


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
        with static_mode(), paddle.static.program_guard(paddle.static.Program()):
            assert rope(paddle.static.data("q", x.shape)) == "the built-in's result"
    assert incubate.fused_rotary_position_embedding is built_in
