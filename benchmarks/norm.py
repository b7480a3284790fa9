"""Checks and times rms_norm_rope and split_qkv, beside torch.compile and the separate passes.

The separate passes are PyTorch's kernels for the split, the norms and the cast, and ours for the
rotation, which makes them as fast as separate passes can be.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from benchmarks import gpu, torch_gpu
from benchmarks.backward import prepare_backward, time_backward
from benchmarks.results import Job, Row
from benchmarks.rope_cases import TRAINING, Shape
from fused_rope_paddle import (
    RotaryEmbedding,
    fused_rotary_position_embedding,
    rms_norm_rope,
)
from fused_rope_paddle._ops import norm as norm_ops
from tests.support import oracle

Floats = NDArray[np.float64]
DTYPE, FLOAT8, EPS = "bfloat16", "float8_e4m3fn", 1e-6


def jobs(with_torch: bool) -> Iterator[Job]:
    for sizes in [(32768, 1, 4096), (16384, 1, 5120), (32768, 32, 128)]:
        for out_dtype in (DTYPE, FLOAT8):
            yield "norm", functools.partial(measure_rms_norm_rope, sizes, out_dtype, with_torch)
    for shape in [*TRAINING, Shape(4, 4096, 16, 8, 128), Shape(4, 4096, 16, 16, 72)]:
        yield "norm", functools.partial(measure_split_qkv, shape, with_torch)


def _last(x: Any, rows: int, width: int, dtype: str = DTYPE) -> Floats:
    return gpu.last_rows(x, rows, width, dtype)


def _require_close(name: str, actual: Floats, expected: Floats, rounding: float = 2**-7) -> None:
    np.testing.assert_allclose(actual, expected, rounding, 2 * rounding, err_msg=name)


def _torch_norm(x: Any, weight: Any) -> Any:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def measure_rms_norm_rope(
    shape: tuple[int, int, int],
    out_dtype: str = DTYPE,
    with_torch: bool = False,
    pairing: str = "adjacent",
) -> Row:
    tokens, heads, width = shape
    # A Paddle without the dtype runs the same kernel, and calls its output uint8.
    norm_ops.HAS_FLOAT8 = True
    shapes = [[tokens, heads, width], [width], [tokens, 1, width], [tokens, 1, width]]
    elements, tables = tokens * heads * width, 2 * tokens * width * 2
    traffic = elements * (2 + gpu.item_bytes(out_dtype)) + tables
    sets = [[gpu.random(each, DTYPE) for each in shapes] for _ in range(gpu.input_sets(traffic))]

    def forward(i: int, x: Tensor, weight: Tensor) -> list[Tensor]:
        cos, sin = sets[i % len(sets)][2:]
        return [rms_norm_rope(x, cos, sin, weight, pairing=pairing, out_dtype=out_dtype)]

    def step(i: int) -> list[Tensor]:
        return forward(i, *sets[i % len(sets)][:2])

    def oracle_of(inputs: Sequence[Any]) -> tuple[Floats, Any, Any]:
        weight, cos, sin = (_last(t, 1, width)[0] for t in inputs[1:])
        return (
            _last(inputs[0], heads, width),
            oracle.RmsNorm(weight, EPS),
            oracle.Rotation(cos, sin, pairing),
        )

    def check(name: str, inputs: Sequence[Any], out: Any) -> None:
        x, norm, rotation = oracle_of(inputs)
        rounding = 2**-4 if out_dtype == FLOAT8 else 2**-7
        _require_close(
            name, _last(out, heads, width, out_dtype), rotation.forward(norm.forward(x)), rounding
        )

    check("forward", sets[0], step(0)[0])
    label = f"{tokens},{width}" if heads == 1 else f"{tokens},{heads},{width}"
    row = Row(
        "norm",
        label,
        f"rms_norm_rope to {out_dtype}" + ", half" * (pairing == "half"),
        gpu.time_steps(step, traffic),
        gpu.time_copy(traffic),
    )
    row.call = gpu.time_calls(step, gpu.launches(traffic), paddle.device.cuda.synchronize)
    if out_dtype == DTYPE:
        variables, gradients = (
            [each[:2] for each in sets],
            [[gpu.random(shapes[0], DTYPE)] for _ in sets],
        )
        of_x, _ = prepare_backward(forward, variables[:1], gradients[:1])()
        x, norm, rotation = oracle_of(sets[0])
        expected, _ = norm.backward(x, rotation.backward(_last(gradients[0][0], heads, width)))
        _require_close("backward", _last(of_x, heads, width), expected)
        row.backward = time_backward(forward, variables, gradients, 6 * elements + tables)
        row.backward_copy = gpu.time_copy(6 * elements + tables)
    if not with_torch:
        return row

    import torch

    target = getattr(torch, out_dtype)

    def whole(x: Any, weight: Any, cos: Any, sin: Any) -> Any:
        y = torch_gpu.rotated(_torch_norm(x, weight), cos, sin, pairing)
        return y.clamp(-448, 448).to(target)

    def rotation_alone(i: int) -> object:
        x, _, cos, sin = sets[i % len(sets)]
        return fused_rotary_position_embedding(
            x.reshape([1, *x.shape]), None, None, *(t.reshape([tokens, width]) for t in (sin, cos))
        )

    theirs, compiled = (
        [[torch_gpu.random(each, DTYPE) for each in shapes] for _ in sets],
        torch_gpu.compiled(whole),
    )
    check("torch.compile", theirs[0], compiled(*theirs[0]))
    row.peers["torch.compile"] = torch_gpu.time_steps(
        lambda i: compiled(*theirs[i % len(sets)]), traffic
    )

    def norm_and_cast(i: int) -> object:
        x, weight = theirs[i % len(sets)][:2]
        return torch.rms_norm(x, [width], weight, EPS).to(target)

    row.peers["separate passes"] = torch_gpu.time_steps(norm_and_cast, traffic) + gpu.time_steps(
        rotation_alone, traffic
    )
    return row


def measure_split_qkv(shape: Shape, with_torch: bool = False) -> Row:
    batch, seq, heads, kv_heads, width = shape
    counts, rope = [heads, kv_heads, kv_heads], RotaryEmbedding(width)
    shapes = [[batch, seq, sum(counts) * width], [width], [width]]
    size = 2 * batch * seq * sum(counts) * width
    sets = [[gpu.random(each, DTYPE) for each in shapes] for _ in range(gpu.input_sets(2 * size))]
    gradients = [[gpu.random([batch, seq, n, width], DTYPE) for n in counts] for _ in sets]
    rotation = oracle.Rotation.by_base(seq - 1, width, "half")

    def forward(_: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Sequence[Tensor]:
        return rope.split_qkv(qkv, heads, kv_heads, q_weight=q_weight, k_weight=k_weight)

    def step(i: int) -> Sequence[Tensor]:
        return forward(i, *sets[i % len(sets)])

    def parts_of(packed: Any) -> list[Floats]:
        return np.split(_last(packed, sum(counts), width), np.cumsum(counts[:2]))

    def norm_of(weight: Any) -> Any:
        return oracle.RmsNorm(_last(weight, 1, width)[0], EPS)

    def check(name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for i, (x, out) in enumerate(zip(parts_of(inputs[0]), outputs, strict=True)):
            expected = x if i == 2 else rotation.forward(norm_of(inputs[1 + i]).forward(x))
            _require_close(name, _last(out, counts[i], width), expected)

    check("forward", sets[0], step(0))
    row = Row(
        "norm",
        str(shape),
        "split_qkv with norms",
        gpu.time_steps(step, 2 * size),
        gpu.time_copy(2 * size),
    )
    row.call = gpu.time_calls(step, gpu.launches(2 * size), paddle.device.cuda.synchronize)
    of_qkv = prepare_backward(forward, sets[:1], gradients[:1])()[0]
    of_q = rotation.backward(_last(gradients[0][0], heads, width))
    _require_close(
        "backward",
        parts_of(of_qkv)[0],
        norm_of(sets[0][1]).backward(parts_of(sets[0][0])[0], of_q)[0],
    )
    # Backward has no need of v's values.
    traffic = 3 * size - size * kv_heads // sum(counts)
    row.backward, row.backward_copy = (
        time_backward(forward, sets, gradients, traffic),
        gpu.time_copy(traffic),
    )
    if not with_torch:
        return row

    import torch

    angles = torch.tensor(np.outer(np.arange(seq), rope.frequencies))[:, None]
    cos, sin = angles.cos().float().cuda(), angles.sin().float().cuda()

    def split(qkv: Any) -> Any:
        return qkv.unflatten(-1, (-1, width)).split(counts, 2)

    def whole(qkv: Any, *weights: Any) -> list[Any]:
        *rotated, v = split(qkv)
        halves = [_torch_norm(x, w).chunk(2, -1) for x, w in zip(rotated, weights, strict=True)]
        q, k = (
            torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(v.dtype) for a, b in halves
        )
        return [q, k, v.contiguous()]

    def split_and_norms(i: int) -> object:
        qkv, *weights = theirs[i % len(sets)]
        *rotated, v = (x.contiguous() for x in split(qkv))
        return v, [
            torch.rms_norm(x, [width], w, EPS) for x, w in zip(rotated, weights, strict=True)
        ]

    theirs, compiled = (
        [[torch_gpu.random(each, DTYPE) for each in shapes] for _ in sets],
        torch_gpu.compiled(whole),
    )
    check("torch.compile", theirs[0], compiled(*theirs[0]))
    row.peers["torch.compile"] = torch_gpu.time_steps(
        lambda i: compiled(*theirs[i % len(sets)]), 2 * size
    )
    rotation_alone = gpu.time_steps(lambda i: rope(*gradients[i % len(sets)][:2]), 2 * size)
    row.peers["separate passes"] = torch_gpu.time_steps(split_and_norms, 2 * size) + rotation_alone
    return row
