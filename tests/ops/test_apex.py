import numpy as np
import paddle
import pytest

from fused_rope_paddle.apex import fused_apply_rotary_pos_emb, fused_apply_rotary_pos_emb_cached
from tests.support.helpers import assert_close, gradients_of, sample, tensor, transposed_view
from tests.support.oracle import Rotation

SWAP = [1, 0, 2, 3]


def check(rng, apply, rotation, dtype, transpose_output_memory, order=(0, 1, 2, 3)):
    x, g = sample(rng, (2, 3, 5, 4, 48), dtype)
    t = transposed_view(x.transpose(SWAP), list(order), dtype, grad=True)
    # To record a gradient, Paddle copies per-batch tables with a GPU kernel of its own.
    t.stop_gradient = len(rotation.cos) > 1 and t.place.is_gpu_place()
    out = apply(t, transpose_output_memory)
    assert (out.transpose(SWAP) if transpose_output_memory else out).is_contiguous()
    assert_close(out, rotation.forward(x).transpose(SWAP))
    if t.stop_gradient:
        return
    (gradient,) = gradients_of([out], [t], [tensor(g.transpose(SWAP), dtype)])
    assert_close(gradient, rotation.backward(g).transpose(SWAP))


def as_table(x, dtype="float32"):
    return tensor(x.swapaxes(0, 1)[:, :, None], dtype)


@pytest.mark.parametrize("transpose_output_memory", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 0, 3), (3, 0, 1, 2)], ids=str)
@pytest.mark.parametrize(("batch", "width"), [(1, 48), (1, 32), (3, 10)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_from_angles(device, rng, dtype, batch, width, order, transpose_output_memory):
    angles = (1e5 * sample(rng, (batch, 5, width))).astype(np.float32).astype(np.float64)
    angles[:, 0, width // 2 :] = angles[:, 0, : width // 2]  # As a model makes them.

    def apply(t, transposed):
        return fused_apply_rotary_pos_emb(t, as_table(angles), transposed)

    rotation = Rotation(np.cos(angles), np.sin(angles), "half")
    check(rng, apply, rotation, dtype, transpose_output_memory, order)


@pytest.mark.parametrize("transpose_output_memory", [False, True])
@pytest.mark.parametrize(("batch", "rows", "width"), [(1, 5, 48), (1, 7, 32), (3, 5, 16)])
@pytest.mark.parametrize("table_dtype", ["bfloat16", "float32"])
def test_from_cos_and_sin(device, rng, table_dtype, batch, rows, width, transpose_output_memory):
    cos, sin = sample(rng, (2, batch, rows, width), table_dtype)

    def apply(t, transposed):
        tables = (as_table(x, table_dtype) for x in (cos, sin))
        return fused_apply_rotary_pos_emb_cached(t, *tables, transposed)

    check(rng, apply, Rotation(cos[:, :5], sin[:, :5], "half"), "bfloat16", transpose_output_memory)


@pytest.mark.parametrize("transpose_output_memory", [False, True])
def test_float64_data_in_a_static_program(rng, transpose_output_memory):
    x, angles = sample(rng, (3, 5, 4, 8), "float64"), sample(rng, (1, 5, 8))

    @paddle.jit.to_static(full_graph=True)
    def model(t, freqs, transposed):
        return fused_apply_rotary_pos_emb(t, freqs, transposed)

    out = model(tensor(x.transpose(SWAP), "float64"), as_table(angles), transpose_output_memory)
    assert_close(out, Rotation(np.cos(angles), np.sin(angles), "half").forward(x).transpose(SWAP))


@pytest.mark.parametrize(
    ("t", "table", "dtype", "message"),
    [
        ((5, 3, 8), (5, 1, 1, 8), "float32", r"^t must be \[seq, batch, heads, head_dim\]"),
        ((5, 3, 2, 8), (5, 8), "float32", "^(freqs|cos_) must have shape"),
        ((5, 3, 2, 8), (4, 1, 1, 8), "float32", r"^(freqs|cos_) must have shape \[at least 5, "),
        ((5, 3, 2, 8), (5, 2, 1, 8), "float32", "^(freqs|cos_) must have shape"),
        ((5, 3, 2, 8), (5, 1, 1, 10), "float32", "^(freqs|sin_ and cos_) must have a width of at"),
        (
            (5, 3, 2, 8),
            (5, 1, 1, 8),
            "float16",
            "^(freqs must be|cos_ must have t's dtype,) float32",
        ),
    ],
)
def test_bad_arguments_go_by_apexs_names(t, table, dtype, message):
    t, table = tensor(np.ones(t)), tensor(np.ones(table), dtype)
    with pytest.raises((ValueError, TypeError), match=message):
        fused_apply_rotary_pos_emb(t, table)
    with pytest.raises((ValueError, TypeError), match=message):
        fused_apply_rotary_pos_emb_cached(t, table, table)
