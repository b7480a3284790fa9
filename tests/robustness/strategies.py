"""What the property tests draw: values, ways for them to lie in memory, and layers."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fused_rope_paddle as library
from tests.support import oracle
from tests.support.helpers import PAIRINGS, assert_close, gradients_of, numpy_dtype, sample, tensor

LAYOUTS = ["bshd", "sbhd", "bhsd", "thd"]
SIZES = st.integers(1, 5)
PAIRS = st.integers(1, 12) | st.sampled_from([16, 20, 32, 64, 72, 132])


def holds_for_any_draw(test):
    """The same draws on every run."""
    chosen = settings(
        max_examples=150,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return chosen(given(draw=st.composite(lambda draw: Draw(draw(st.data())))())(test))


class Draw:
    def __init__(self, data):
        self._data = data
        self.rng = np.random.default_rng(self(st.integers(0, 99)))

    def __call__(self, strategy):
        return self._data.draw(strategy)

    def one_of(self, *choices):
        return self(st.sampled_from(choices))

    def flag(self):
        return self(st.booleans())

    def sizes(self, count):
        return [self(SIZES) for _ in range(count)]

    def values(self, shape, dtype):
        return sample(self.rng, shape, dtype)

    def store(self, array, dtype, *, grad=False, strided=True):
        """Perhaps at an unaligned address, and if `strided` perhaps transposed and with gaps.

        NaN surrounds the elements, so that a kernel which reads beside them is found out.
        """
        order, window = list(range(array.ndim)), [np.s_[:]] * array.ndim
        room = list(array.shape)
        if strided and self.flag():
            order = self(st.permutations(order))
            for i, dim in enumerate(order):
                start, step = self.one_of((0, 1), (0, 1), (1, 1), (8, 1), (0, 2))
                room[i] = start + step * array.shape[dim]
                window[i] = np.s_[start::step]
        shift = self.one_of(0, 0, 1, 4)
        filler = 1 if numpy_dtype(dtype).kind in "bi" else np.nan
        memory = np.full(shift + np.prod(room), filler)
        memory[shift:].reshape(room)[tuple(window)] = array.transpose(order)
        view = tensor(memory, dtype)[shift:].reshape(room)[tuple(window)]
        view = view.transpose(np.argsort(order).tolist())
        view.stop_gradient = not grad
        return view

    def check(self, outputs, expected, inputs, backward, dtype, *, strided=True):
        """Values and, of the inputs that want one, gradients. `backward` gives them for all."""
        for out, value in zip(outputs, expected, strict=True):
            assert_close(out, value, noise=256)
        if inputs[0].stop_gradient:
            return
        incoming = [self.values(value.shape, dtype) for value in expected]
        stored = [self.store(g, dtype, strided=strided) for g in incoming]
        gradients = gradients_of(outputs, inputs, stored)
        for gradient, value in zip(gradients, backward(*incoming), strict=False):
            assert_close(gradient, value, noise=256)


def wider(draw, dtype):
    """The dtype of tables, weights or a mask."""
    return dtype if dtype == "float64" else draw.one_of(dtype, "float32")


def draw_ids(draw, shapes, rows, strided):
    ids = draw.rng.integers(0, rows, draw.one_of(*shapes))
    return ids, draw.store(ids, draw.one_of("int32", "int64"), strided=strided)


def draw_route(draw, device):
    """Whether a gradient is wanted, and whether tables and ids may then be views."""
    grad = draw.flag()
    return grad, device == "cpu" or not grad


def draw_layer(draw, batch, seq, layout, strided=True):
    """A layer, its `positions`, and the rotation that they make."""
    pairs, start, rest = draw(PAIRS), draw.one_of(0, 0, 2, 3, 8, 64), draw.one_of(0, 0, 1, 8, 32)
    base, pairing = draw.one_of(10.0, 1e4, 1000000.1), draw.one_of(*PAIRINGS)
    factor = draw.one_of(None, 2.5)
    axes = draw(st.none() | st.lists(st.integers(0, 4), min_size=pairs, max_size=pairs))
    layer = library.RotaryEmbedding(
        start + 2 * pairs + rest,
        base=base,
        pairing=pairing,
        rotary_dim=2 * pairs,
        rotary_start=start,
        scaling=factor and {"rope_type": "linear", "factor": factor},
        axes=axes,
        layout=layout,
    )
    positions = draw(st.none() | st.integers(-20, 20))
    ids = np.arange(seq) + (positions or 0)
    if draw.flag():
        shapes = [(seq,), (1, seq), (batch, seq)]
        shapes += [(max(axes) + 1, batch, seq)] if axes and max(axes) else []
        ids, positions = draw_ids(draw, shapes, 30, strided)
    per_pair = np.moveaxis(ids[axes], 0, -1) if ids.ndim == 3 else ids[..., None]
    angles = per_pair * oracle.frequencies(base, 2 * pairs) / (factor or 1)
    return layer, positions, oracle.Rotation.by_angles(angles, pairing, start)
