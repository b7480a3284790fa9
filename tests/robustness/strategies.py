"""What the property tests draw: values, and ways for them to lie in memory."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.helpers import assert_close, gradients_of, numpy_dtype, sample, tensor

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
