import ml_dtypes
import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.support.cache_step import BLOCKS, PAGE, Step
from tests.support.helpers import (
    PAIRINGS,
    assert_close,
    in_layout,
    sample,
    static_mode,
    tensor,
    values,
)
from tests.support.oracle import HeadNorm, Rotation


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(
    ("heads", "dim", "width", "sizes"),
    [
        ((32, 8), 128, 128, (0, 0)),
        ((8, 4), 256, 64, (256, 256)),
        ((4, 2), 64, 64, (256, 128)),
        ((3, 1), 7, 4, (0, 7)),
    ],
)
def test_q_and_the_caches(device, rng, dtype, pairing, order, heads, dim, width, sizes):
    step = Step(rng, heads, dim, dtype, order=order)
    step.slots[0, 1] = -1
    weights = [sample(rng, size) if size else None for size in sizes]
    q_weight, k_weight = (None if w is None else tensor(w) for w in weights)
    q = RotaryEmbedding(dim, pairing=pairing, rotary_dim=width).append_kv(
        *step.inputs("int32" if pairing == "half" else "int64"),
        q_weight=q_weight,
        k_weight=k_weight,
        weight_offset=1.0,
        k_scale=0.5,
        v_scale=3.0,
    )
    step.check(q, Rotation.by_base(step.ids, width, pairing), weights, 1.0, (0.5, 3.0))


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd", "thd"])
def test_layouts_with_flat_slots_and_a_narrower_v(device, rng, layout):
    step = Step(rng, tokens=(1, 6) if layout == "thd" else (2, 3))
    q, k, v = step.split(step.qkv)
    step.before = [step.before[0], step.before[1][..., :24]]
    step.memory = [*map(tensor, step.before)]
    operands = [tensor(in_layout(x, layout)) for x in (q, k, v[..., :24])]
    layer = RotaryEmbedding(32, layout=layout)
    out = layer.append_kv(*operands, *step.memory, tensor(step.slots.ravel(), "int32"), 7)
    rotation = Rotation.by_base(7 + np.arange(q.shape[1]), 32, "half")
    assert_close(out, in_layout(rotation.forward(q), layout), noise=64)
    step.check_caches(rotation.forward(k), v[..., :24])


@pytest.mark.parametrize(
    ("heads", "dim", "v_dim"), [(8, 520, 1026), (2, 1024, 1537), (2, 128, 12304)]
)
def test_a_norm_across_heads_beside_a_v_that_takes_several_passes(device, rng, heads, dim, v_dim):
    step, weight = Step(rng, (heads, 1), dim, "bfloat16"), sample(rng, heads * dim)
    (q, k, _), v = step.split(step.qkv), sample(rng, (2, 3, 1, v_dim), "bfloat16")
    step.before = [step.before[0], sample(rng, (BLOCKS, PAGE, 1, v_dim), "bfloat16")]
    step.memory = [tensor(x, "bfloat16") for x in step.before]
    inputs = *(tensor(x, "bfloat16") for x in (q, k, v)), *step.memory, tensor(step.slots, "int32")
    out = RotaryEmbedding(dim).append_kv(*inputs, 0, q_weight=tensor(weight))
    rotation = Rotation.by_base(np.arange(3), dim, "half")
    assert_close(out, rotation.forward(HeadNorm(weight).forward(q)), noise=64)
    step.check_caches(rotation.forward(k), v)


def test_both_caches_in_one_tensor(device, rng):
    step = Step(rng)
    both = tensor(step.before.swapaxes(0, 1))
    step.caches = [both[:, 0], both[:, 1]]
    q = RotaryEmbedding(32).append_kv(*step.inputs())
    step.memory = [*map(tensor, values(both).swapaxes(0, 1))]
    step.check(q)


@pytest.mark.parametrize("dim", [128, 6])
def test_float8_caches(device, rng, float8_values, dim):
    step = Step(rng, dim=dim, dtype="bfloat16")
    bits = rng.integers(0, 127, step.before.shape)
    step.caches = [tensor(x, "uint8") for x in bits]
    if hasattr(paddle, "float8_e4m3fn"):
        step.caches = [x.view("float8_e4m3fn") for x in step.caches]
    q = RotaryEmbedding(dim).append_kv(*step.inputs(), k_scale=8.0, v_scale=300.0)
    rotation, (q_in, k, v) = Rotation.by_base(step.ids, dim, "half"), step.split(step.qkv)
    assert_close(q, rotation.forward(q_in), noise=64)
    before = bits.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    for cache, old, x in zip(step.caches, before, (rotation.forward(k) * 8, v * 300), strict=True):
        expected = step.stored(old, x.clip(-448, 448))
        np.testing.assert_allclose(float8_values(cache), expected, rtol=2**-4, atol=2**-9)


@pytest.mark.parametrize("slot", [BLOCKS * PAGE, 2**32 + 1])
def test_a_slot_past_the_end(device, rng, slot):
    step = Step(rng)
    step.slots[1, 2] = slot
    if device == "gpu":
        step.check(RotaryEmbedding(32).append_kv(*step.inputs()))
        return
    with pytest.raises(ValueError, match=f"slots must be below 20.*got {slot} at batch 1, token 2"):
        RotaryEmbedding(32).append_kv(*step.inputs())
    np.testing.assert_array_equal([*map(values, step.memory)], step.before)


def test_the_cpu_refuses_a_slot_that_is_given_twice(rng):
    step = Step(rng)
    step.slots[1, 2] = step.slots[0, 1] = 7
    with pytest.raises(ValueError, match=r"slots must all differ.*got 7 twice"):
        RotaryEmbedding(32).append_kv(*step.inputs())
    np.testing.assert_array_equal([*map(values, step.memory)], step.before)


def test_a_scaling_that_follows_the_length_needs_seq_len(device, rng):
    scaling = {"rope_type": "dynamic", "factor": 2.0, "original_max_position_embeddings": 64}
    layer, step = RotaryEmbedding(32, scaling=scaling), Step(rng)
    with pytest.raises(ValueError, match="seq_len must be given"):
        layer.append_kv(*step.inputs())
    base = 10000 * (2 * 128 / 64 - 1) ** (32 / 30)
    step.check(
        layer.append_kv(*step.inputs(), seq_len=128), Rotation.by_base(step.ids, 32, "half", base)
    )


def test_caches_that_overlap_are_refused(rng):
    step, layer = Step(rng, tokens=(BLOCKS, PAGE)), RotaryEmbedding(32)
    q, k, v, k_cache, v_cache, slots, _ = step.inputs()
    with pytest.raises(ValueError, match="k_cache must not overlap v_cache"):
        layer.append_kv(q, k, v, k_cache, k_cache, slots, 0)
    with pytest.raises(ValueError, match="v_cache must not overlap k,"):
        layer.append_kv(q, v_cache, v, k_cache, v_cache, slots, 0)
    with pytest.raises(ValueError, match="k_cache must not overlap itself"):
        layer.append_kv(
            q, k, v, k_cache.as_strided(k_cache.shape, [0, 64, 32, 1]), v_cache, slots, 0
        )
    np.testing.assert_array_equal([*map(values, step.memory)], step.before)


def test_it_is_for_eager_inference(rng):
    step, layer, weight = Step(rng), RotaryEmbedding(32), sample(rng, 32)
    inputs, parameter = step.inputs(), tensor(weight, grad=True)
    with pytest.raises(ValueError, match="k_weight must not want a gradient"):
        layer.append_kv(*inputs, k_weight=parameter)
    with static_mode(), pytest.raises(NotImplementedError, match="append_kv needs eager mode"):
        layer.append_kv(*inputs)
    with paddle.no_grad():
        step.check(layer.append_kv(*inputs, k_weight=parameter), weights=(None, weight))


def test_an_op_that_saved_a_cache_notices_the_write(rng):
    step = Step(rng)
    product = step.caches[0] * tensor(sample(rng, 32), grad=True)
    RotaryEmbedding(32).append_kv(*step.inputs())
    with pytest.raises(RuntimeError, match="inplace"):
        product.sum().backward()


@pytest.mark.parametrize("positions", [(), (None,)])
def test_positions_are_required(rng, positions):
    step = Step(rng)
    with pytest.raises(TypeError, match="positions"):
        RotaryEmbedding(32).append_kv(*step.inputs()[:-1], *positions)
    np.testing.assert_array_equal([*map(values, step.memory)], step.before)
