"""The drop-in in static programs, saved programs and recomputation."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

from fused_rope_paddle import RotaryEmbedding, masked_softmax_dropout, rms_norm_rope
from fused_rope_paddle import fused_rotary_position_embedding as rope
from fused_rope_paddle._compat.to_static import untranslated
from tests.support.helpers import (
    assert_close,
    needs_paddle_3,
    predictor_of,
    sample,
    static_mode,
    tensor,
)
from tests.support.oracle import RmsNorm, Rotation, Softmax

BASE = 1000000.1  # float32 cannot hold it.
DYNAMIC = [
    InputSpec([None, None, 4, 16], "float64"),
    InputSpec([None, None, 2, 16], "float64"),
    InputSpec([None], "int64"),
]


class Model(paddle.nn.Layer):
    def forward(self, q, k, ids):
        return rope(q, k, position_ids=ids, rotary_emb_base=BASE)[:2]


def draw(rng, batch, seq):
    ids = rng.integers(0, 1000, seq)
    data = [sample(rng, (batch, seq, heads, 16), "float64") for heads in (4, 2)]
    return data, ids, Rotation.by_base(ids, 16, "adjacent", BASE)


def check(rng, model, batch, seq):
    data, ids, rotation = draw(rng, batch, seq)
    inputs = [tensor(x, "float64", grad=True) for x in data]
    outputs = model(*inputs, tensor(ids, "int64"))
    paddle.autograd.backward(list(outputs), [tensor(x, "float64") for x in data])
    for x, given, out in zip(data, inputs, outputs, strict=True):
        assert_close(out, rotation.forward(x), noise=2000)
        assert_close(given.grad, rotation.backward(x), noise=2000)


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_with_changing_shapes(rng, full_graph):
    model = paddle.jit.to_static(Model(), DYNAMIC if full_graph else None, full_graph=full_graph)
    for batch, seq in [(2, 5), (3, 7), (4, 9), (1, 1), (5, 3)]:
        check(rng, model, batch, seq)


@needs_paddle_3
def test_bytecode_translation_does_not_break_the_graph(rng):
    from paddle.jit.sot.utils import min_graph_size_guard, strict_mode_guard

    traced = []

    @untranslated
    def note_mode(x):
        traced.append(not paddle.in_dynamic_mode())
        return x

    def model(q, k, ids):
        return [note_mode(x) for x in rope(q, k, position_ids=ids, rotary_emb_base=BASE)[:2]]

    with strict_mode_guard(True), min_graph_size_guard(0):
        check(rng, paddle.jit.to_static(model, full_graph=False), 2, 5)
    assert traced
    assert all(traced)


class InComprehensions(paddle.nn.Layer):
    """Each reads `self` from its closure, which Paddle 3.0 garbles at a graph break."""

    def __init__(self):
        super().__init__()
        self.rope = RotaryEmbedding(8, pairing="adjacent", base=BASE)

    def forward(self, q, k):
        data = q, k
        return [
            [rope(x, rotary_emb_base=self.rope.base)[0] for x in data],
            [self.rope(x)[0] for x in data],
            [self.rope.split_qkv(x.tile([1, 1, 3, 1]).flatten(2), 3, 3)[0] for x in data],
        ]


@needs_paddle_3
@pytest.mark.parametrize("full_graph", [True, False])
def test_calls_inside_comprehensions(rng, full_graph):
    data, rotation = (
        sample(rng, (2, 2, 5, 3, 8)),
        Rotation.by_base(np.arange(5), 8, "adjacent", BASE),
    )
    model = paddle.jit.to_static(InComprehensions(), full_graph=full_graph)
    for outputs in model(*map(tensor, data)):
        for out, x in zip(outputs, data, strict=True):
            assert_close(out, rotation.forward(x))


@pytest.mark.parametrize("operands", [(0,), (0, 1), (0, 2), (0, 1, 2)], ids=str)
def test_absent_operands_and_unused_outputs(rng, operands):
    cos, sin = sample(rng, (2, 9, 8))
    tables = {"cos": tensor(cos), "sin": tensor(sin)}
    data = {i: sample(rng, (2, 5, 3 - i, 16)) for i in operands}
    inputs = {i: tensor(x, grad=True) for i, x in data.items()}
    used = operands[-1]

    @paddle.jit.to_static(full_graph=True)
    def model(q, k, v, tables, used):
        return rope(q, k, v, **tables)[used]

    model(*map(inputs.get, range(3)), tables, used).backward(tensor(data[used]))
    for i, x in data.items():
        expected = Rotation(cos[:5], sin[:5], "adjacent").backward(x) * (i == used)
        assert_close(inputs[i].grad, expected)


def test_a_shape_that_is_wrong_only_at_run_time_raises(rng):
    model = paddle.jit.to_static(Model(), DYNAMIC, full_graph=True)
    data, ids, _ = draw(rng, 2, 5)
    with pytest.raises(ValueError, match="position_ids must have shape"):
        model(*(tensor(x, "float64") for x in data), tensor(ids[:4], "int64"))


@pytest.fixture
def saved(tmp_path):
    paddle.jit.save(paddle.jit.to_static(Model(), DYNAMIC, full_graph=True), f"{tmp_path}/model")
    return f"{tmp_path}/model"


def test_save_and_load(rng, saved):
    loaded = paddle.jit.load(saved)
    for batch, seq in [(2, 5), (1, 8)]:
        data, ids, rotation = draw(rng, batch, seq)
        outputs = loaded(*(tensor(x, "float64") for x in data), tensor(ids, "int64"))
        for out, x in zip(outputs, data, strict=True):
            assert_close(out, rotation.forward(x), noise=2000)


@needs_paddle_3
def test_inference(rng, saved):
    data, ids, rotation = draw(rng, 3, 6)
    outputs = predictor_of(saved)(*(tensor(x, "float64") for x in data), tensor(ids, "int64"))
    for out, x in zip(outputs, data, strict=True):
        np.testing.assert_allclose(out.numpy(), rotation.forward(x), atol=1e-11)


@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=needs_paddle_3)])
def test_recompute(rng, reentrant):
    check(rng, lambda *inputs: recompute(Model(), *inputs, use_reentrant=reentrant), 2, 5)


@pytest.mark.parametrize("op", ["rotation", "rms_norm_rope", "softmax"])
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_of_two_inputs_is_frozen(rng, op, wanted):
    x, g = sample(rng, (2, 1, 5, 2, 8))
    other, (cos, sin) = sample(rng, 8 if op == "rms_norm_rope" else x.shape), sample(rng, (2, 8))
    rotation = Rotation(cos, sin, "adjacent")
    expected = {
        "rotation": lambda: [Rotation.by_base(np.arange(5), 8, "adjacent").backward(g)] * 2,
        "rms_norm_rope": lambda: RmsNorm(other, 1e-6).backward(x, rotation.backward(g)),
        "softmax": lambda: Softmax(x, other).backward(g),
    }[op]()[wanted]
    feed = {"x": x.astype(np.float32), "other": other.astype(np.float32)}
    with static_mode(), paddle.static.program_guard(paddle.static.Program()):
        inputs = [paddle.static.data(name, array.shape) for name, array in feed.items()]
        inputs[wanted].stop_gradient = False
        out = {
            "rotation": lambda: rope(*inputs)[wanted],
            "rms_norm_rope": lambda: rms_norm_rope(inputs[0], tensor(cos), tensor(sin), inputs[1]),
            "softmax": lambda: masked_softmax_dropout(*inputs),
        }[op]()
        gradients = paddle.static.gradients([out * tensor(g)], [inputs[wanted]])
        (actual,) = paddle.static.Executor().run(None, feed, gradients)
    assert_close(tensor(actual), expected, noise=64)
