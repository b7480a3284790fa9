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


class RmsNorm:
    """Along the last dimension. With a weight of None it does nothing."""

    def __init__(self, weight, eps):
        self.weight, self.eps = weight, eps

    def _rms(self, x):
        return np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.eps)

    def forward(self, x):
        return x if self.weight is None else x / self._rms(x) * self.weight

    def backward(self, x, g):
        """The gradients of x and of the weight."""
        if self.weight is None:
            return g, None
        n, weighted = x / self._rms(x), g * self.weight
        of_x = (weighted - n * (weighted * n).mean(axis=-1, keepdims=True)) / self._rms(x)
        return of_x, (g * n).reshape(-1, x.shape[-1]).sum(axis=0)


def pack(q, k, v, packing):
    groups = k.shape[2] if packing == "grouped" else 1
    parts = [x.reshape(*x.shape[:2], groups, x.shape[2] // groups * x.shape[3]) for x in (q, k, v)]
    return np.concatenate(parts, axis=-1).reshape(
        *q.shape[:2], sum(x.shape[2] for x in (q, k, v)) * q.shape[3]
    )
