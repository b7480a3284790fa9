"""SelfMultiheadAttention. It needs Paddle's matrix products, so it is tested on the CPU alone."""

import copy

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding, SelfMultiheadAttention
from tests.support.helpers import assert_close, sample, tensor, values
from tests.support.oracle import Rotation
from tests.support.softmax_cases import SEED, expect

BATCH, SEQ, HEADS, HEAD_DIM, EMBED = 2, 7, 3, 8, 24


def make(rng, **options):
    layer = SelfMultiheadAttention(EMBED, HEADS, **options)
    for parameter in layer.parameters():
        parameter.set_value(tensor(sample(rng, parameter.shape) / 4))
    return layer


def attend(layer, x, rotation, **options):
    def project(linear, x):
        return x @ values(linear.weight) + values(linear.bias)

    q, k, v = np.split(project(layer.qkv_proj, x).reshape(*x.shape[:2], -1, HEAD_DIM), 3, axis=2)
    scores = np.einsum("bqhd,bkhd->bhqk", rotation.forward(q), rotation.forward(k))
    weights = expect(scores, scale=HEAD_DIM**-0.5, **options).forward()
    return project(layer.out_proj, np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("masking", ["none", "padding", "causal", "learned"])
def test_it_matches_paddles_layer_in_outputs_and_gradients(rng, masking, bias):
    ours = make(rng, bias=bias)
    theirs = paddle.nn.MultiHeadAttention(EMBED, HEADS, bias_attr=None if bias else False)
    assert len(ours.parameters()) == 2 + 2 * bias
    pairs = [(ours.out_proj, [theirs.out_proj])]
    pairs.append((ours.qkv_proj, [theirs.q_proj, theirs.k_proj, theirs.v_proj]))
    parameters = [
        (whole, [getattr(part, name) for part in parts])
        for packed, parts in pairs
        for name, whole in packed.named_parameters()
    ]
    for whole, parts in parameters:
        for part, value in zip(parts, np.split(values(whole), len(parts), -1), strict=True):
            part.set_value(tensor(value))

    x, g = sample(rng, (2, BATCH, SEQ, EMBED))
    inputs, masks = [tensor(x, grad=True) for _ in range(2)], [None, None]
    if masking == "padding":
        keeps = np.arange(SEQ) < [[SEQ], [4]]
        masks = [tensor(keeps, "bool"), tensor(keeps[:, None, None], "bool")]
    elif masking == "causal":
        masks[1] = tensor(np.tri(SEQ), "bool")
    elif masking == "learned":
        mask = sample(rng, (1, HEADS, SEQ, SEQ))
        masks = [tensor(mask, grad=True) for _ in range(2)]
    out = ours(inputs[0], masks[0], causal=masking == "causal")
    expected = theirs(inputs[1], attn_mask=masks[1])
    assert_close(out, values(expected), noise=64)
    paddle.autograd.backward([out, expected], [tensor(g)] * 2)
    parameters += [(x, [y]) for x, y in (inputs, masks) if x is not None and not x.stop_gradient]
    for whole, parts in parameters:
        assert_close(whole.grad, np.concatenate([values(x.grad) for x in parts], -1), noise=64)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_rope_and_dropout(rng, layout, training):
    layer = make(rng, dropout=0.25, rope=RotaryEmbedding(HEAD_DIM, layout=layout))
    layer.train() if training else layer.eval()
    x, ids = sample(rng, (BATCH, SEQ, EMBED)), rng.integers(0, 99, (BATCH, SEQ))
    leaf, rotation = tensor(x, grad=True), Rotation.by_base(ids, HEAD_DIM, "half")
    paddle.seed(SEED)
    out = layer(leaf, causal=True, positions=tensor(ids, "int64"))

    def expected(x):
        return attend(layer, x, rotation, p=0.25, causal=True, training=training)

    assert_close(out, expected(x), noise=64)
    g, step = sample(rng, (2, *x.shape))
    out.backward(tensor(g))
    slope = ((expected(x + 1e-6 * step) - expected(x - 1e-6 * step)) * g).sum() / 2e-6
    assert (values(leaf.grad) * step).sum() == pytest.approx(slope, abs=1e-3)


def test_it_saves_and_loads_with_open_shapes(rng, tmp_path):
    layer = make(rng, rope=RotaryEmbedding(HEAD_DIM))
    specs = [InputSpec([None, None, EMBED]), InputSpec([None, None], "bool")]
    paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), f"{tmp_path}/layer")
    loaded = paddle.jit.load(f"{tmp_path}/layer")
    for batch, seq in [(2, 5), (1, 9)]:
        x, mask = sample(rng, (batch, seq, EMBED)), rng.random((batch, seq)) > 0.3
        expected = attend(layer, x, Rotation.by_base(np.arange(seq), HEAD_DIM, "half"), mask=mask)
        assert_close(loaded(tensor(x), tensor(mask, "bool")), expected, noise=64)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_heads": 5}, ValueError, "num_heads must divide embed_dim, 24, got 5"),
        ({"embed_dim": 0}, ValueError, "embed_dim must be at least 1"),
        ({"dropout": 2}, ValueError, "dropout must be from 0 to 1"),
        ({"bias": None}, TypeError, "bias must be True or False"),
        ({"rope": True}, TypeError, "rope must be None or a RotaryEmbedding"),
        ({"rope": RotaryEmbedding(4)}, ValueError, "rope must have a head_dim of 8"),
        ({"rope": RotaryEmbedding(8, layout="thd")}, ValueError, "the layout bshd or bhsd"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        SelfMultiheadAttention(**{"embed_dim": EMBED, "num_heads": HEADS} | options)


def test_bad_calls(rng):
    layer, x = make(rng), tensor(sample(rng, (BATCH, SEQ, EMBED)))
    with pytest.raises(ValueError, match=r"x must be \[batch, seq, 24\], got shape \[7, 24\]"):
        layer(x[0])
    with pytest.raises(ValueError, match="positions must be None in a layer without rope"):
        layer(x, positions=3)


def test_under_recompute_and_the_default_to_static(rng):
    layer = make(rng, dropout=0.25, rope=RotaryEmbedding(HEAD_DIM))
    (x, g), results = sample(rng, (2, BATCH, SEQ, EMBED)), []
    for run in (layer, lambda x: recompute(layer, x), paddle.jit.to_static(copy.deepcopy(layer))):
        leaf = tensor(x, grad=True)
        paddle.seed(SEED)
        run(leaf).backward(tensor(g))
        results.append(leaf.grad)
    for gradient in results[1:]:
        assert_close(gradient, values(results[0]), noise=64)


def test_a_layout_that_was_set_afterwards_is_checked_too(rng):
    layer, x = make(rng, rope=RotaryEmbedding(HEAD_DIM)), sample(rng, (BATCH, SEQ, EMBED))
    layer.rope.layout = "sbhd"
    with pytest.raises(ValueError, match="the layout bshd or bhsd"):
        layer(tensor(x))
    layer.rope.layout = "bhsd"
    expected = attend(layer, x, Rotation.by_base(np.arange(SEQ), HEAD_DIM, "half"))
    assert_close(layer(tensor(x)), expected, noise=100)
