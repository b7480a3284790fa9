"""RotaryEmbedding.split_qkv."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding
from tests.support.helpers import (
    PAIRINGS,
    assert_close,
    gradients_of,
    needs_paddle_3,
    sample,
    tensor,
)
from tests.support.oracle import Rotation, frequencies
from tests.support.split_cases import Split


def check(
    rng,
    rope,
    rotation,
    shape,
    dtype="float32",
    positions=None,
    used=(0, 1, 2),
    call=None,
    **options,
):
    case = Split(rng, rope, rotation, shape, dtype, **options)
    for grad in (False, True):
        qkv = tensor(case.qkv, dtype, grad=grad)
        weights = {name: tensor(x, dtype, grad=grad) for name, x in case.weights.items()}
        if call:
            outputs = call(qkv, *weights.values())
        else:
            outputs = rope.split_qkv(qkv, positions=positions, **weights, **case.options)
        for out, expected in zip(outputs, case.outputs, strict=True):
            assert out.is_contiguous()
            assert_close(out, expected)
    incoming = [tensor(case.incoming[i], dtype) for i in used]
    gradients = gradients_of([outputs[i] for i in used], [qkv, *weights.values()], incoming)
    for gradient, expected in zip(gradients, case.gradients(used), strict=True):
        assert_close(gradient, expected, noise=64)


def counting(rope, seq):
    return Rotation.by_base(np.arange(seq), rope.rotary_dim, rope.pairing, start=rope.rotary_start)


@pytest.mark.parametrize("normalised", ["", "q", "k", "qk"])
@pytest.mark.parametrize("packing", ["concat", "grouped"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd", "thd"])
def test_layouts_packings_and_weights(device, rng, layout, packing, normalised):
    rope, shape = RotaryEmbedding(64, layout=layout), (1 if layout == "thd" else 3, 5, 6, 2)
    check(
        rng,
        rope,
        counting(rope, 5),
        shape,
        "bfloat16",
        packing=packing,
        normalised=normalised,
        scale=1.5,
    )


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("head_dim", "start", "width"),
    [
        (128, 0, 128),
        (80, 0, 80),
        (256, 0, 64),
        (88, 24, 64),
        (11, 3, 6),
        (2050, 2, 1500),
        (8200, 0, 8192),
    ],
)
def test_the_norm_covers_the_head_and_the_rotation_its_window(
    device, rng, head_dim, start, width, dtype, pairing
):
    rope = RotaryEmbedding(head_dim, rotary_start=start, rotary_dim=width, pairing=pairing)
    check(rng, rope, counting(rope, 3), (2, 3, 3, 1), dtype)


@pytest.mark.parametrize("shape", [(2, 1500, 8, 1), (1, 300, 32, 8), (1, 2, 70, 35)], ids=str)
def test_many_tokens_and_heads(device, rng, shape):
    rope = RotaryEmbedding(128)
    check(rng, rope, counting(rope, shape[1]), shape, "float16", packing="grouped")


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2)], ids=str)
def test_unused_outputs(device, rng, used):
    rope = RotaryEmbedding(32)
    check(rng, rope, counting(rope, 5), (2, 5, 4, 2), used=used)


def test_positions_and_scaling(device, rng):
    ids, axes = rng.integers(0, 9000, (3, 2, 5)), np.arange(16) % 3
    by_ids = Rotation.by_base(ids[0], 32, "half")
    check(rng, RotaryEmbedding(32), by_ids, (2, 5, 4, 2), positions=tensor(ids[0], "int32"))

    by_axes = Rotation.by_angles(np.moveaxis(ids[axes], 0, -1) * frequencies(1e4, 32), "half")
    check(
        rng, RotaryEmbedding(32, axes=axes), by_axes, (2, 5, 4, 2), positions=tensor(ids, "int64")
    )

    scaling = {"type": "longrope", "original_max_position_embeddings": 104, "attention_factor": 1.2}
    rope = RotaryEmbedding(
        32, scaling=scaling | {"short_factor": [1] * 16, "long_factor": [4] * 16}
    )
    angles = np.outer(np.arange(100, 105), frequencies(1e4, 32) / 4)
    check(rng, rope, Rotation.by_angles(angles, "half", amplitude=1.2), (2, 5, 4, 2), positions=100)


def test_float8(device, rng, float8_values):
    rope = RotaryEmbedding(64)
    case = Split(rng, rope, counting(rope, 5), (2, 5, 4, 2), "bfloat16", scale=200.0)
    weights = {name: tensor(x) for name, x in case.weights.items()}
    outputs = rope.split_qkv(
        tensor(case.qkv, "bfloat16"), **weights, **case.options, out_dtype="float8_e4m3fn"
    )
    rounding = float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).eps) / 2
    for out, expected in zip(outputs, case.outputs, strict=True):
        assert np.abs(expected).max() > 448
        np.testing.assert_allclose(float8_values(out), expected.clip(-448, 448), rounding, 2e-3)


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.rope = RotaryEmbedding(16, layout="bhsd")

    def forward(self, qkv, k_weight):
        return self.rope.split_qkv(qkv, 4, 2, k_weight=k_weight, eps=0.01, packing="grouped")


@pytest.mark.parametrize("full_graph", [True, pytest.param(False, marks=needs_paddle_3)])
def test_static_programs(rng, full_graph):
    specs = [InputSpec([None, None, 128]), InputSpec([16])] if full_graph else None
    model = paddle.jit.to_static(Model(), specs, full_graph=full_graph)
    for seq in (3, 6, 7):
        rotation = counting(model.rope, seq)
        check(
            rng,
            model.rope,
            rotation,
            (2, seq, 4, 2),
            used=(0, 1),
            call=model,
            normalised="k",
            packing="grouped",
        )


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 5, 8, 16), {}, "qkv must have 3 dimensions"),
        ((2, 5, 112), {}, r"qkv must have .* = 128, got shape \[2, 5, 112\]"),
        ((2, 5, 64), {"packing": "grouped"}, "qkv must have .* = 128"),
        ((2, 5, 128), {"packing": "mixed"}, "packing must be one of"),
        ((2, 5, 112), {"num_heads": 3, "packing": "grouped"}, "num_heads must be a multiple"),
        ((2, 5, 128), {"num_kv_heads": 0}, "num_kv_heads must be at least 1"),
        ((2, 5, 128), {"k_weight": (24,)}, r"k_weight must have shape \[16\], or \[32\]"),
        ((2, 5, 128), {"positions": (4,)}, "^positions must have shape"),
    ],
)
def test_bad_values(rng, shape, options, message):
    options = {k: tensor(np.ones(v)) if isinstance(v, tuple) else v for k, v in options.items()}
    with pytest.raises(ValueError, match=message):
        RotaryEmbedding(16).split_qkv(
            tensor(sample(rng, shape)), **{"num_heads": 4, "num_kv_heads": 2} | options
        )
