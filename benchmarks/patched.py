"""Times what patch(model) puts in a model: on the host at one token, and its kernels on a GPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor

from benchmarks import apply, gpu, model_code
from benchmarks.host import Call, time_in_turns
from benchmarks.results import Job, Row, Timing
from fused_rope_paddle import patch
from fused_rope_paddle._patching import replacement
from tests.support.oracle import Applied

LAYERS, PATCHED = 28, "patched, "
CASES = [
    apply.Case("Llama", (4, 4096), (32, 8), 128, 128),
    apply.Case("Qwen3", (4, 4096), (16, 8), 128, 128),
    apply.Case("Qwen3", (2, 4096), (32, 8), 128, 128),
]


def host_calls() -> Iterator[Call]:
    """Each is one layer's share of a step, beside the original's."""
    rng, offsets = np.random.default_rng(0), itertools.cycle(range(1, 4096))

    def tables(*shape: int) -> list[Tensor]:
        return [paddle.to_tensor(rng.standard_normal(shape, np.float32)) for _ in range(2)]

    (q, k), long, ids = tables(1, 4, 1, 16), tables(4096, 16), paddle.to_tensor([[9]])
    one, three = tables(1, 1, 16), tables(3, 1, 1, 16)
    cases: dict[str, tuple[Any, Callable[[], list[Any]]]] = {
        "Llama": (model_code.rope_of_llama, lambda: one),
        "rows by ids": (model_code.rope_by_ids, lambda: [*long, ids]),
        "a new offset each step": (model_code.rope_at_an_offset, lambda: [*long, next(offsets)]),
        "Qwen2.5-VL": (model_code.rope_in_sections, lambda: [*three, [2, 3, 3]]),
    }

    def step(model: paddle.nn.Layer, others: Callable[[], list[Any]], _: int) -> None:
        model(q, k, *others())

    for recording, (name, (rotation, others)) in itertools.product((False, True), cases.items()):
        q.stop_gradient = k.stop_gradient = not recording
        models = [model_code.Layers(rotation, LAYERS) for _ in range(2)]
        with patch(models[0]):
            timings = time_in_turns([functools.partial(step, x, others) for x in models], 31, 4)
        own, original = (Timing(x.microseconds / LAYERS, x.noise) for x in timings)
        yield Call(PATCHED + name, recording, own, original)


def jobs() -> Iterator[Job]:
    for case, keeps_order in itertools.product(CASES, (True, False)):
        yield "patch", functools.partial(_measure, case, keeps_order)


def _measure(case: apply.Case, keeps_order: bool) -> Row:
    traffic, has_norm = 2 * case.operand_bytes + case.table_bytes, case.name == "Qwen3"
    shapes = [[*case.tokens, n, case.head_dim] for n in case.heads]
    shapes += [[*case.tokens, case.columns]] * 2
    sets = [[gpu.random(x, apply.DTYPE) for x in shapes] for _ in range(gpu.input_sets(traffic))]
    weights = [gpu.random([case.head_dim], apply.DTYPE) for _ in range(2)]
    model = model_code.Qwen3(weights) if has_norm else model_code.Llama()

    # A real layer goes on to attention, which cannot tell the order and is not to be timed.
    verdict = mock.patch.object(replacement, "nothing_can_tell", return_value=keeps_order)
    with patch(model) as report, verdict, paddle.no_grad():
        last = [gpu.last_rows(x, 1, case.head_dim, apply.DTYPE) for x in (*sets[0], *weights)]
        outputs = [case.last_token(x)[-1:] for x in model(*sets[0])]
        for output, x, weight in zip(outputs, last[:2], last[4:], strict=True):
            x = x / np.sqrt((x * x).mean() + 1e-6) * weight if has_norm else x
            expected = Applied(*last[2:4]).forward(x)
            np.testing.assert_allclose(output, expected, 2**-6, 2**-5, err_msg=str(report))
        forward = gpu.time_steps(lambda i: model(*sets[i % len(sets)]), traffic)
    assert not any(x.unfused for x in report.calls.values()), report

    shape = ",".join(map(str, (*case.tokens, *case.heads, case.head_dim)))
    order = "the input's order" if keeps_order else "contiguous"
    return Row("patch", shape, f"{case.name}, {order}", forward, gpu.time_copy(traffic))
