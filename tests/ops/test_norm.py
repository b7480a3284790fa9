"""rms_norm_rope."""

import itertools

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from fused_rope_paddle import rms_norm_rope
from fused_rope_paddle._ops import norm as norm_ops
from tests.support.helpers import PAIRINGS, assert_close, gradients_of, sample, tensor, values
from tests.support.oracle import RmsNorm, Rotation

DTYPES = ["float16", "bfloat16", "float32"]


def check(
    rng,
    shape,
    table_shape,
    dtype="float32",
    *,
    others=None,
    weighted=True,
    call=rms_norm_rope,
    **options,
):
    """`others` is the dtype of the tables and the weight."""
    others = others or dtype
    (x, g), (cos, sin) = sample(rng, (2, *shape), dtype), sample(rng, (2, *table_shape), others)
    weight = sample(rng, shape[-1], others) if weighted else np.ones(shape[-1])
    norm, scale = RmsNorm(weight, options.get("eps", 1e-6)), options.get("scale", 1)
    rotation = Rotation(cos, sin, options.get("pairing", "adjacent"))
    expected = scale * rotation.forward(norm.forward(x)[..., None, :])[..., 0, :]
    for grad in (False, True):
        inputs = [tensor(x, dtype, grad=grad), tensor(weight, others, grad=grad)][: 1 + weighted]
        out = call(inputs[0], tensor(cos, others), tensor(sin, others), *inputs[1:], **options)
        assert out.dtype == inputs[0].dtype
        assert_close(out, expected)
    wanted = norm.backward(x, scale * rotation.backward(g[..., None, :])[..., 0, :])
    gradients = gradients_of([out], inputs, [tensor(g, dtype)])
    for gradient, given, value in zip(gradients, inputs, wanted, strict=False):
        assert gradient.dtype == given.dtype
        assert_close(gradient, value, noise=64)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 10, 24, 80, 128, 520, 1026, 1536, 4096, 8208, 32766, 32768])
def test_any_even_width(device, rng, width, dtype, pairing):
    check(rng, (5, 3, width), (5, 1, width), dtype, pairing=pairing, scale=0.75)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("width", [6, 128, 12288])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_float32_tables_and_weight_and_no_eps(device, rng, dtype, width, weighted):
    check(rng, (7, width), (7, width), dtype, others="float32", weighted=weighted, eps=0)


@pytest.mark.parametrize("wide_tables", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [12, 24, 1640, 3068, 6136, 6152, 8184, 8200])
def test_rows_of_one_head_whose_halves_end_within_a_vector(device, rng, width, dtype, wide_tables):
    others = "float32" if wide_tables else dtype
    check(rng, (37, width), (37, width), dtype, others=others, pairing="half")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1500, 1640), (300, 7400), (300, 14200)], ids=str)
def test_a_block_takes_several_such_rows_in_turn(rng, shape):
    check(rng, shape, shape, "bfloat16", pairing="half")


@pytest.mark.parametrize("shared", list(itertools.product([False, True], repeat=4)), ids=str)
def test_every_way_to_broadcast(device, rng, shared):
    shape = (2, 3, 4, 5)
    check(rng, (*shape, 16), (*np.where(shared, 1, shape), 16), eps=0.5)


@pytest.mark.parametrize(
    ("shape", "table_shape"),
    [
        ((16,), (16,)),
        ((2, 3, 16), (3, 16)),
        ((9001, 16), (16,)),
        ((300, 2, 300, 8), (2, 1, 8)),
        ((3000, 9, 128), (3000, 1, 128)),
        ((700, 8320), (700, 8320)),
    ],
    ids=str,
)
def test_fewer_dimensions_and_many_rows(device, rng, shape, table_shape):
    check(rng, shape, table_shape)


def test_no_rows(rng):
    x, table, weight = (tensor(np.ones(shape), grad=True) for shape in [(0, 8), (1, 8), 8])
    out = rms_norm_rope(x, table, table, weight)
    assert out.shape == [0, 8]
    out.backward(out.detach())
    assert_close(weight.grad, np.zeros(8))


def test_views(rng):
    x, (cos, sin) = sample(rng, (8, 5)), sample(rng, (2, 8, 5))
    views = (tensor(t).transpose([1, 0]) for t in (x, cos, sin))
    expected = Rotation(cos.T, sin.T, "adjacent").forward(RmsNorm(1, 1e-6).forward(x.T)[:, None])
    assert_close(rms_norm_rope(*views), expected[:, 0])


def test_the_weights_gradient_is_the_same_every_time(device, rng):
    x, table = tensor(sample(rng, (5000, 8, 64))), tensor(sample(rng, (5000, 1, 64)))
    weight, results = tensor(sample(rng, 64), grad=True), set()
    for _ in range(4):
        (gradient,) = gradients_of([rms_norm_rope(x, table, table, weight)], [weight], [x])
        results.add(gradient.numpy().tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("width", [2, 4, 64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_float8_rounds_to_nearest_and_saturates(device, float8_values, dtype, width):
    """With x of ones and a sin of zero, the output is cos: every tie, and both sides of it."""
    every = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    ties = (every[1:] + every[:-1]) / 2
    cos = np.concatenate([every, ties, ties * 1.001, ties * 0.999, [464, 1e9, np.inf, np.nan]])
    cos = np.resize(np.concatenate([cos, -cos]), (1024 // width, width))
    x, sin = tensor(np.ones_like(cos), dtype), tensor(np.zeros_like(cos))
    out = rms_norm_rope(x, tensor(cos / 4), sin, eps=0, scale=4, out_dtype="float8_e4m3fn")
    expected = np.clip(cos, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(float8_values(out), expected.astype(np.float64))


def test_float8_has_no_gradient(float8_values):
    x, table = tensor(np.ones((2, 8)), grad=True), tensor(np.ones(8))
    with pytest.raises(ValueError, match=r"out_dtype must not be float8_e4m3fn.*inference"):
        rms_norm_rope(x, table, table, out_dtype="float8_e4m3fn")
    with paddle.no_grad():
        out = rms_norm_rope(
            x, table, table, out_dtype=getattr(paddle, "float8_e4m3fn", "float8_e4m3fn")
        )
    assert float8_values(out)[0, :2].tolist() == [0, 2]


def test_float8_needs_a_paddle_that_has_it(monkeypatch):
    monkeypatch.setattr(norm_ops, "HAS_FLOAT8", False)
    with pytest.raises(ValueError, match="which has no float8_e4m3fn"):
        rms_norm_rope(*[tensor(np.ones(8))] * 3, out_dtype="float8_e4m3fn")


def test_a_second_derivative_raises(rng):
    x, table = tensor(sample(rng, (2, 8)), grad=True), tensor(sample(rng, 8))
    (first,) = paddle.grad(rms_norm_rope(x, table, table).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (first * x).sum().backward()


@pytest.mark.parametrize("weighted", [False, True])
def test_a_static_program(rng, weighted):
    def model(x, cos, sin, weight=None):
        return rms_norm_rope(x, cos, sin, weight, out_dtype=x.dtype)

    specs = [InputSpec([None, 3, 16]), *[InputSpec([None, 1, 16], stop_gradient=True)] * 2]
    static = paddle.jit.to_static(model, specs + [InputSpec([16])] * weighted, full_graph=True)
    for rows in (2, 5):
        check(rng, (rows, 3, 16), (rows, 1, 16), weighted=weighted, call=static)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": (4, 7), "cos": (7,), "sin": (7,)}, r"x must have an even width.*\[4, 7\]"),
        (
            dict.fromkeys(["x", "cos", "sin"], (32770,)),
            "x must have an even width of at most 32768",
        ),
        ({"x": (1, 1, 1, 1, 4, 8)}, "x must have 1 to 5 dimensions"),
        ({"cos": (3, 8)}, r"cos must broadcast against x, \[4, 8\].*got \[3, 8\]"),
        ({"cos": (4, 4)}, "cos must broadcast"),
        ({"cos": (1, 4, 8)}, "cos must broadcast"),
        ({"sin": (8,)}, "sin must have the shape of cos"),
        ({"weight": (4,)}, r"weight must have shape \[8\], got \[4\]"),
        ({"weight": (0,)}, "weight must have shape"),
        ({"eps": -1e-6}, "eps must be finite and not negative"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"scale": 1e39}, "scale must be finite"),
        ({"pairing": "neox"}, "pairing must be one of"),
        ({"out_dtype": "float16"}, "out_dtype must be None, float32 or float8_e4m3fn"),
    ],
)
def test_bad_values(changes, message, grad):
    arguments = dict.fromkeys(["x", "cos", "sin"], (4, 8)) | changes
    for name, value in arguments.items():
        arguments[name] = tensor(np.ones(value), grad=grad) if isinstance(value, tuple) else value
    with pytest.raises(ValueError, match=message):
        rms_norm_rope(**arguments)
    assert (values(arguments["x"]) == 1).all()


@pytest.mark.parametrize("name", ["x", "cos", "weight"])
def test_bad_dtypes(name):
    arguments = {
        x: tensor(np.ones(8), "float64" if x == name else "float32")
        for x in ("x", "cos", "sin", "weight")
    }
    with pytest.raises(TypeError, match=f"^{name} must .*got float64"):
        rms_norm_rope(**arguments)
