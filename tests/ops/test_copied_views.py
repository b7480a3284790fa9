"""Where Paddle makes a view as a copy, append_kv and rotate_ must not write to it in silence."""

import contextlib

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.support.cache_step import Step
from tests.support.helpers import assert_close, sample, tensor, values
from tests.support.oracle import Rotation

ROPE = RotaryEmbedding(32)
ROTATION = Rotation.by_base(np.arange(5), 32, "half")
# How the memory is made from a cache, and the cache from the memory.
VIEWS = {
    "transpose": (lambda x: x.swapaxes(1, 2), lambda x: x.transpose([0, 2, 1, 3])),
    "keywords": (lambda x: x.swapaxes(1, 2), lambda x: paddle.transpose(perm=[0, 2, 1, 3], x=x)),
    "index": (lambda x: np.stack([x, x]), lambda x: x[1]),
    "split": (lambda x: np.concatenate([x, x]), lambda x: paddle.split(x, 2)[1]),
    "a chain": (lambda x: x.reshape(1, 20, 64), lambda x: x[0].reshape([5, 4, 2, 32]).detach()),
}


def busy(x):
    """The default to_static runs a subgraph of a few ops eagerly, where views are views."""
    for _ in range(6):
        x = x * 2 / 2
    return x


def static(function):
    """to_static would leave a function with a closure untranslated after a graph break."""
    assert not function.__closure__
    return paddle.jit.to_static(function, full_graph=False)


def refused(name):
    return pytest.raises(ValueError, match=f"{name} must not be a view that was taken inside")


@contextlib.contextmanager
def without_views():
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        yield
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_of_a_cache_taken_inside_to_static(rng, kind):
    step, (stored, view) = Step(rng), VIEWS[kind]
    q, k, v, k_cache, _, slots, ids = step.inputs()
    memory = tensor(stored(step.before[1]))

    @static
    def decode(q, inputs, view, memory, ids):
        return ROPE.append_kv(busy(q), *inputs, view(memory), *ids)

    for _ in range(2):  # The second call reuses the subgraph.
        with refused("v_cache"):
            decode(q, (k, v, k_cache), view, memory, (slots, ids))
    np.testing.assert_array_equal(values(k_cache), step.before[0])


@pytest.mark.parametrize("owner", ["input", "parameter", "subgraph"])
def test_or_before_an_earlier_break_in_the_graph(rng, owner):
    q, k, v, _, _, slots, ids = (step := Step(rng)).inputs()
    pool = tensor(step.before[None])
    if owner == "parameter":
        pool = paddle.create_parameter(pool.shape, "float32")
        pool.stop_gradient = True

    def decode(q, k, v, pool, slots, ids, anew):
        pool = pool * 0 if anew else pool
        q, both = busy(q), pool[0]
        print(end="")
        return ROPE.append_kv(q, k, v, both[0], both[1], slots, ids), pool

    with refused("k_cache"):
        static(decode)(q, k, v, pool, slots, ids, owner == "subgraph")


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_caches_from_outside_are_written_even_if_subgraphs_read_them(rng, order):
    def decode(q, k, v, k_cache, v_cache, slots, ids):
        before = busy(k_cache)[:1], v_cache[:1]
        q = ROPE.append_kv(busy(q), k, v, k_cache, v_cache, slots, ids)
        return q, busy(v_cache), before

    decode = static(decode)
    for _ in range(2):
        step = Step(rng, order=order)
        q, read, _ = decode(*step.inputs())
        step.check(q)
        assert_close(read, step.stored(step.before[1], step.split(step.qkv)[2]))


def test_and_so_are_caches_that_the_function_makes(rng):
    def prefill(q, k, v, k_cache, v_cache, slots, ids):
        caches = k_cache * 1, (v_cache[None] * 1)[0]
        return ROPE.append_kv(busy(q), k, v, caches[0], caches[1], slots, ids), caches

    step = Step(rng)
    q, step.memory = static(prefill)(*step.inputs())
    step.check(q)


@pytest.mark.parametrize("kind", ["transpose", "index"])
def test_without_stride_kernels_a_cache_must_be_vouched_for(rng, kind):
    step, (stored, view) = Step(rng), VIEWS[kind]
    q, k, v = map(tensor, step.split(step.qkv))
    k_cache, v_cache, *ids = step.inputs()[3:]
    memory = tensor(stored(step.before[1]))
    memory.persistable = k_cache.persistable = v_cache.persistable = True
    with without_views():
        with pytest.raises(ValueError, match=r"v_cache must .* FLAGS_use_stride_kernel=0"):
            ROPE.append_kv(q, k, v, k_cache, view(memory), *ids)
        np.testing.assert_array_equal(values(k_cache), step.before[0])
        out = ROPE.append_kv(q, k, v, k_cache, v_cache, *ids)
    step.check(out)


@pytest.mark.parametrize("is_input", [True, False])
def test_rotating_slices_of_what_is_read_afterwards(rng, is_input):
    def rotate(x, other, is_input):
        packed, other = x if is_input else x + x, busy(other)
        ROPE.rotate_(other, packed[:, :, 2:])
        return packed

    x, other = sample(rng, (2, 2, 5, 4, 32))
    with refused("k"):
        static(rotate)(tensor(x), tensor(other), is_input)


def test_rotating_slices_of_what_nothing_reads_again(rng):
    def rotate(x):
        packed = busy(x)
        q, k, v = packed[:, :, :2], packed[:, :, 2:3], packed[:, :, 3:]
        ROPE.rotate_(q, k)
        return paddle.concat([q, k, v], axis=2)

    x = sample(rng, (2, 5, 4, 32))
    out = static(rotate)(tensor(x))
    x[:, :, :3] = ROTATION.forward(x[:, :, :3])
    assert_close(out, x)


def test_rotating_without_stride_kernels(rng):
    packed = tensor(sample(rng, (2, 5, 4, 32)))
    with without_views(), pytest.raises(ValueError, match=r"q must .* FLAGS_use_stride_kernel=0"):
        ROPE.rotate_(packed[:, :, :2])
