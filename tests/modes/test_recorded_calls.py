"""What must hold for every op while a gradient is recorded."""

import warnings

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from fused_rope_paddle import RotaryEmbedding, apex, rms_norm_rope
from tests.support.catalogue import CATALOGUE, each_op
from tests.support.helpers import (
    assert_close,
    gradients_of,
    needs_paddle_3,
    sample,
    static_mode,
    tensor,
)
from tests.support.oracle import Rotation


@each_op
def test_a_gradient_of_none_counts_as_zeros(device, rng, name):
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    for used in range(-1, len(entry.formula(*arrays))):
        inputs = entry.tensors(arrays, grad=True)
        outputs = entry.call(*inputs)
        incoming = [sample(rng, out.shape) * (i == used) for i, out in enumerate(outputs)]
        arriving = [tensor(g) if i == used else None for i, g in enumerate(incoming)]
        gradients = gradients_of(outputs, inputs[: len(entry.variables)], arriving)
        entry.check_gradients(rng, gradients, arrays, incoming)


@needs_paddle_3
def test_an_empty_batch_under_recompute(rng):
    x, table = tensor(np.ones((0, 3, 8)), grad=True), tensor(sample(rng, (3, 8)))
    weight = tensor(sample(rng, 8), grad=True)
    out = recompute(
        lambda x: rms_norm_rope(x, table, table, weight) * 1,
        x * 1,
        use_reentrant=False,
        preserve_rng_state=False,
    )
    out.sum().backward()
    assert_close(weight.grad, np.zeros(8))


def test_as_recompute_gives_for_an_input_that_it_detaches(rng):
    x = sample(rng, (2, 5, 3, 8))
    leaf = tensor(x, grad=True)
    recompute(lambda q, k: q * k.detach(), *RotaryEmbedding(8)(leaf, leaf * 2)).sum().backward()
    assert_close(leaf.grad, 2 * x)  # The rotation's transpose undoes it.


def test_likewise_after_apexs_transposed_result(rng):
    t, freqs = tensor(sample(rng, (5, 2, 3, 8)), grad=True), tensor(sample(rng, (5, 1, 1, 8)))
    out = apex.fused_apply_rotary_pos_emb(t, freqs, transpose_output_memory=True)
    (gradient,) = gradients_of([out], [t], [None])
    assert_close(gradient, np.zeros(t.shape))


@pytest.mark.parametrize("form", ["q and k", "q alone"])
def test_the_layer_under_recompute_as_the_manual_has_it(rng, form):
    x, g = sample(rng, (2, 2, 5, 3, 8))
    rope, q, k = RotaryEmbedding(8), tensor(x, grad=True), tensor(x, grad=True)
    out = recompute(rope, q, k)[0] if form == "q and k" else recompute(lambda q: rope(q)[0], q)
    out.backward(tensor(g))
    assert_close(q.grad, Rotation.by_base(np.arange(5), 8, "half").backward(g))


def as_view(array, grad):
    """A view of the same values that starts inside its memory and has gaps."""
    padded = np.pad(array, [(1, 0)] * (array.ndim - 1) + [(2, 2)], constant_values=7)
    view = tensor(padded)[(np.s_[1:],) * (array.ndim - 1) + (np.s_[2:-2],)]
    view.stop_gradient = not grad
    return view


@each_op
def test_saved_views_survive_a_hook_that_copies_them(rng, name):
    entry = CATALOGUE[name]
    arrays, count = entry.draw(rng), len(entry.variables)
    inputs = [as_view(x, grad=i < count) for i, x in enumerate(arrays)]
    with paddle.autograd.saved_tensors_hooks(lambda x: x.numpy(), paddle.to_tensor):
        outputs = entry.call(*inputs)
    incoming = [sample(rng, out.shape) for out in outputs]
    gradients = gradients_of(outputs, inputs[:count], map(tensor, incoming))
    entry.check_gradients(rng, gradients, arrays, incoming)


@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if entry.tables])
def test_a_saved_view_that_is_overwritten_is_an_error(rng, name):
    entry = CATALOGUE[name]
    inputs = [as_view(x, grad=i == 0) for i, x in enumerate(entry.draw(rng))]
    out = entry.call(*inputs)[0]
    inputs[-1]._bump_inplace_version()
    with pytest.raises(RuntimeError, match="inplace"):
        out.backward()


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore")
        warnings.filterwarnings("always", ".*no gradient")
        yield caught


@pytest.mark.parametrize("name", ["fused_rope_qk", "fused_rms_norm_rope_1"])
@pytest.mark.parametrize("operands_want_one", [False, True])
def test_a_table_that_wants_a_gradient_is_named_once(rng, warned, name, operands_want_one):
    entry = CATALOGUE[name]
    inputs = entry.tensors(entry.draw(rng), grad=operands_want_one)
    entry.call(*inputs)
    inputs[-1].stop_gradient = False
    with paddle.no_grad():
        entry.call(*inputs)
    assert not warned
    for _ in range(3):
        entry.call(*inputs)
    (warning,) = warned
    assert str(warning.message).startswith("sin will get no gradient")
    assert warning.filename.endswith("catalogue.py")


def test_by_the_callers_name_and_in_a_program_too(warned):
    with static_mode(), paddle.static.program_guard(paddle.static.Program()):
        t, freqs = paddle.static.data("t", [5, 2, 3, 8]), paddle.static.data("f", [5, 1, 1, 8])
        freqs.stop_gradient = False
        apex.fused_apply_rotary_pos_emb(t, freqs)
    (warning,) = warned
    assert str(warning.message).startswith("freqs will get no gradient")
    assert warning.filename == __file__
