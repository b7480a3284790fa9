"""The formulas in float64 NumPy. Tensors are [batch, seq, heads, head_dim]."""

import numpy as np


def turn(x, pairing):
    """Maps each pair (a, b) to (-b, a)."""
    if pairing == "half":
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([-b, a], axis=-1)
    return np.stack([-x[..., 1::2], x[..., 0::2]], axis=-1).reshape(x.shape)


def per_element(per_pair, pairing):
    if pairing == "half":
        return np.concatenate([per_pair, per_pair], axis=-1)
    return np.repeat(per_pair, 2, axis=-1)


def frequencies(base, width):
    return base ** (-np.arange(0, width, 2, dtype=np.float64) / width)


class Rotation:
    """cos and sin are [seq, width] or [batch, seq, width]."""

    def __init__(self, cos, sin, pairing, start=0):
        self.cos, self.sin = cos[..., None, :], sin[..., None, :]
        self.pairing = pairing
        self.window = np.s_[..., start : start + cos.shape[-1]]

    @classmethod
    def by_angles(cls, per_pair, pairing, start=0, amplitude=1.0):
        angles = per_element(per_pair, pairing)
        return cls(amplitude * np.cos(angles), amplitude * np.sin(angles), pairing, start)

    @classmethod
    def by_base(cls, positions, width, pairing, base=10000.0, start=0):
        angles = np.asarray(positions)[..., None] * frequencies(base, width)
        return cls.by_angles(angles, pairing, start)

    def forward(self, x):
        out, x = x.copy(), x[self.window]
        out[self.window] = x * self.cos + turn(x, self.pairing) * self.sin
        return out

    def backward(self, g):
        out, g = g.copy(), g[self.window]
        out[self.window] = g * self.cos - turn(g * self.sin, self.pairing)
        return out
