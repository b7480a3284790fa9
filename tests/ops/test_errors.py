"""Bad input to the drop-in: the error names the argument, what was expected and what came."""

import numpy as np
import paddle
import pytest

from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import assert_close, sample, tensor, values
from tests.support.oracle import Rotation


class Ones:
    def __init__(self, *shape, dtype="float32"):
        self.make = lambda: tensor(np.ones(shape), dtype)


def tables(*shape, dtype="float32"):
    return {"sin": Ones(*shape, dtype=dtype), "cos": Ones(*shape, dtype=dtype)}


def ids(*shape, dtype="int64"):
    return {"position_ids": Ones(*shape, dtype=dtype)}


# q is float32 [2, 5, 4, 8] unless the case says otherwise.
BAD_SHAPES = [
    ({"q": Ones(5, 4, 8)}, r"q must have 4 dimensions.*got shape \[5, 4, 8\]"),
    ({"q": Ones(2, 5, 4, 7)}, "q must have an even width, got 7"),
    ({"k": Ones(3, 5, 4, 8)}, r"k must have q's shape, \[2, 5, 4, 8\].*got \[3, 5, 4, 8\]"),
    ({"k": Ones(2, 4, 4, 8)}, r"k must have q's shape.*got \[2, 4, 4, 8\]"),
    ({"k": Ones(2, 5, 4)}, "k must have 4 dimensions"),
    ({"v": Ones(2, 5, 4, 16)}, r"v must have q's shape.*got \[2, 5, 4, 16\]"),
    ({"k": Ones(2, 5, 1, 8), "v": Ones(2, 5, 4, 6)}, "v must have q's shape"),
    ({"sin": Ones(5, 8)}, "got sin without cos"),
    ({"cos": Ones(5, 8)}, "got cos without sin"),
    ({"sin": Ones(6, 8), "cos": Ones(5, 8)}, r"sin must have the shape of cos.*got \[6, 8\]"),
    (tables(4, 8), r"sin and cos must have at least 5 rows.*\[4, 8\]"),
    (tables(0, 8), "sin and cos must have at least 5 rows"),
    (tables(5, 10), "sin and cos must have a width of at most 8.*got 10"),
    (tables(5, 3), "sin and cos must have an even width, got 3"),
    (tables(5, 0), "sin and cos must have a width of at least 2, got 0"),
    (tables(1, 5, 8), r"sin and cos must have shape.*got \[1, 5, 8\]"),
    (tables(1, 5, 4, 8), r"sin and cos must have shape.*got \[1, 5, 4, 8\]"),
    (tables(3, 5, 1, 8), "sin and cos must have shape.*batch = 2"),
    (tables(0), r"sin and cos must have shape.*got \[0\]"),
    (ids(2, 4), r"position_ids must have shape \[5\], \[1, 5\] or \[2, 5\], got \[2, 4\]"),
    (ids(3, 5), "position_ids must have shape"),
    (ids(1, 2, 5), "position_ids must have shape"),
    (ids(0), "position_ids must have shape"),
    (ids(), "position_ids must have shape"),
    (ids(5, 2) | {"q": Ones(5, 2, 4, 8), "time_major": True}, "position_ids must have shape"),
    *(
        ({"rotary_emb_base": x}, "rotary_emb_base must be positive")
        for x in (0, -1, np.nan, np.inf)
    ),
]
BAD_TYPES = [
    ({"q": None}, "q must be a paddle.Tensor, got NoneType"),
    ({"k": np.ones((2, 5, 4, 8))}, "k must be a paddle.Tensor, got ndarray"),
    ({"position_ids": [0, 1, 2, 3, 4]}, "position_ids must be a paddle.Tensor, got list"),
    ({"time_major": "no"}, "time_major must be True or False, got 'no'"),
    ({"use_neox_rotary_style": 2}, "use_neox_rotary_style must be True or False"),
    ({"rotary_emb_base": "1e4"}, "rotary_emb_base must be a number, got str"),
    ({"q": Ones(2, 5, 4, 8, dtype="int32")}, "q must be float16, .*got int32"),
    ({"k": Ones(2, 5, 4, 8, dtype="float16")}, "k must have q's dtype, float32, got float16"),
    ({"v": Ones(2, 5, 4, 8, dtype="float64")}, "v must have q's dtype, float32, got float64"),
    (tables(5, 8, dtype="float16"), "cos must have q's dtype, float32, got float16"),
    (tables(5, 8) | {"q": Ones(2, 5, 4, 8, dtype="float64")}, "cos must have q's dtype, float64"),
    ({"cos": Ones(5, 8), "sin": Ones(5, 8, dtype="float64")}, "sin must have the dtype of cos"),
    (ids(5, dtype="float32"), "position_ids must be int32 or int64, got float32"),
]


def arguments_of(case, grad=False):
    case = {"q": Ones(2, 5, 4, 8)} | case
    arguments = {name: x.make() if isinstance(x, Ones) else x for name, x in case.items()}
    if grad and arguments["q"] is not None:
        arguments["q"].stop_gradient = False
    return arguments


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("case", "message"), BAD_SHAPES)
def test_bad_values(device, case, message, grad):
    with pytest.raises(ValueError, match=message):
        rope(**arguments_of(case, grad))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("case", "message"), BAD_TYPES)
def test_bad_types(device, case, message, grad):
    with pytest.raises(TypeError, match=message):
        rope(**arguments_of(case, grad))


@pytest.mark.parametrize(("case", "message"), BAD_SHAPES)
def test_bad_values_while_a_program_is_built(case, message):
    def model(arguments):
        return rope(**arguments)[0]

    with pytest.raises(ValueError, match=message):
        paddle.jit.to_static(model, full_graph=True)(arguments_of(case))


def test_sparse_and_uninitialised_tensors_are_refused():
    q = tensor(np.ones((2, 5, 4, 8)))
    with pytest.raises(TypeError, match="k must be a dense tensor"):
        rope(q, q.to_sparse_coo(4))
    cleared = q.clone()
    cleared._clear_data()
    with pytest.raises(ValueError, match="k must hold data"):
        rope(q, cleared)


@pytest.mark.parametrize("bad_id", [-1, 7, 2**40])
def test_an_id_outside_the_tables_raises_on_the_cpu(bad_id):
    arguments = arguments_of(tables(7, 8))
    with pytest.raises(ValueError, match=rf"position_ids must be in \[0, 7\).*got {bad_id} at"):
        rope(**arguments, position_ids=tensor([0, 1, bad_id, 3, 6], "int64"))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 16), ("float32", 16), ("float64", 6)])
@pytest.mark.parametrize("bad_id", [-1, 7, 2**32 + 1, -(2**63), 2**63 - 1])
def test_an_id_outside_the_tables_gives_nan_on_the_gpu(rng, bad_id, dtype, width):
    x, (cos, sin) = sample(rng, (2, 3, 3, 32), dtype), sample(rng, (2, 7, width), dtype)
    out, _, _ = rope(
        tensor(x, dtype),
        sin=tensor(sin, dtype),
        cos=tensor(cos, dtype),
        position_ids=tensor([6, bad_id, 0], "int64"),
    )
    expected = Rotation(cos[[6, 0, 0]], sin[[6, 0, 0]], "adjacent").forward(x)
    expected[:, 1, :, :width] = np.nan
    assert_close(out, expected)
    assert np.isnan(values(out)).sum() == 2 * 3 * width


def test_the_flags_may_be_none_as_in_paddle(rng):
    x = sample(rng, (2, 5, 3, 8))
    out = rope(tensor(x), use_neox_rotary_style=None, time_major=None)[0]
    assert_close(out, Rotation.by_base(np.arange(5), 8, "half").forward(x))
