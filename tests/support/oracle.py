"""The formulas in float64 NumPy. What rotates is [batch, seq, heads, head_dim]."""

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


class Applied:
    """Tables that broadcast against x as they are, for x of any shape."""

    def __init__(self, cos, sin, pairing="half", per_pair=False, rotary_start=0, inverse=False):
        self.shape, self.per_pair, self.sign = cos.shape, per_pair, -1 if inverse else 1
        self.pairing = pairing.removeprefix("adjacent_to_")
        self.cos, self.sin = (per_element(x, self.pairing) if per_pair else x for x in (cos, sin))
        self.window = rotary_start + np.arange(self.cos.shape[-1])
        evens_first = np.concatenate([self.window[0::2], self.window[1::2]])
        self.sources = evens_first if pairing == "adjacent_to_half" else self.window

    def forward(self, x):
        out, x = x.copy(), x[..., self.sources]
        out[..., self.window] = x * self.cos + self.sign * turn(x, self.pairing) * self.sin
        return out

    def backward(self, g):
        out, g = g.copy(), g[..., self.window]
        out[..., self.sources] = g * self.cos - self.sign * turn(g * self.sin, self.pairing)
        return out

    def table_gradients(self, x, g):
        """Of cos and of sin, stacked."""
        x, g = x[..., self.sources], g[..., self.window]
        terms = np.stack([g * x, self.sign * g * turn(x, self.pairing)])
        if self.per_pair and self.pairing == "half":
            terms = sum(np.split(terms, 2, axis=-1))
        elif self.per_pair:
            terms = terms[..., 0::2] + terms[..., 1::2]
        padded = (2, *[1] * (x.ndim - len(self.shape)), *self.shape)
        shared = tuple(dim for dim, size in enumerate(padded[:-1]) if size == 1)
        return terms.sum(axis=shared).reshape(2, *self.shape)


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


class HeadNorm:
    """Of [..., heads, head_dim]: each head, or for a weight as long as all of them, together."""

    def __init__(self, weight, eps=1e-6, offset=0.0):
        self.norm = RmsNorm(None if weight is None else weight + offset, eps)

    def _rows(self, x):
        return x if self.norm.weight is None else x.reshape(-1, self.norm.weight.size)

    def forward(self, x):
        return self.norm.forward(self._rows(x)).reshape(x.shape)

    def backward(self, x, g):
        """The gradients of x and of the weight."""
        of_x, of_weight = self.norm.backward(self._rows(x), self._rows(g))
        return of_x.reshape(x.shape), of_weight


class MlaSplit:
    """`applied` rotates the one head that all of k's share."""

    def __init__(self, applied, nope):
        self.applied, self.nope = applied, nope

    def forward(self, kv, k_rope):
        shared = np.repeat(self.applied.forward(k_rope), kv.shape[2], axis=2)
        return [np.concatenate([kv[..., : self.nope], shared], axis=-1), kv[..., self.nope :]]

    def backward(self, of_k, of_v):
        summed = of_k[..., self.nope :].sum(axis=2, keepdims=True)
        return [
            np.concatenate([of_k[..., : self.nope], of_v], axis=-1),
            self.applied.backward(summed),
        ]


def pack(q, k, v, packing):
    groups = k.shape[2] if packing == "grouped" else 1
    parts = [x.reshape(*x.shape[:2], groups, x.shape[2] // groups * x.shape[3]) for x in (q, k, v)]
    return np.concatenate(parts, axis=-1).reshape(
        *q.shape[:2], sum(x.shape[2] for x in (q, k, v)) * q.shape[3]
    )


class Softmax:
    """Of scores that are [batch, heads, queries, keys]. Dropout multiplies by `dropout`."""

    def __init__(self, scores, mask=None, scale=1.0, causal=False, dropout=1.0):
        self.mask, self.scale, self.dropout = mask, scale, dropout
        logits = scores * scale
        if mask is not None:
            self.spread = mask[:, None, None] if mask.ndim == 2 else mask
            is_boolean = mask.dtype == bool
            logits = np.where(self.spread, logits, -np.inf) if is_boolean else logits + self.spread
        if causal:
            queries, keys = scores.shape[2:]
            logits = np.where(np.tri(queries, keys, keys - queries, bool), logits, -np.inf)
        highest = logits.max(axis=-1, keepdims=True, initial=np.finfo(np.float64).min)
        weights = np.exp(logits - highest)
        total = weights.sum(axis=-1, keepdims=True)
        self.probabilities = weights / np.where(total == 0, 1, total)

    def forward(self):
        return self.probabilities * self.dropout

    def backward(self, g):
        """The gradients of the scores and of the mask."""
        g, p = g * self.dropout, self.probabilities
        of_logits = p * (g - (p * g).sum(axis=-1, keepdims=True))
        if self.mask is None:
            return of_logits * self.scale, None
        shared = tuple(dim for dim, size in enumerate(self.spread.shape) if size == 1)
        return of_logits * self.scale, of_logits.sum(axis=shared).reshape(self.mask.shape)


def philox(counter, key):
    """Philox4x32-10. `counter` is four arrays of words, and `key` two words."""
    x, y, z, w = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for i in range(10):
        low_key = np.uint64((int(key[0]) + i * 0x9E3779B9) % 2**32)
        high_key = np.uint64((int(key[1]) + i * 0xBB67AE85) % 2**32)
        x_high, x_low = np.divmod(x * np.uint64(0xD2511F53), np.uint64(2**32))
        z_high, z_low = np.divmod(z * np.uint64(0xCD9E8D57), np.uint64(2**32))
        x, y, z, w = z_high ^ y ^ low_key, z_low, x_high ^ w ^ high_key, x_low
    return np.stack([x, y, z, w], axis=-1).astype(np.int64)


def dropout(shape, p, seed, call=0, rows=None):
    """What the `call`-th dropout since paddle.seed(seed) multiplies by, as docs/softmax.md says.

    `rows` picks batch, head and query indices, as three arrays that broadcast.
    """
    key = philox([call, 0, 0, 0], [seed % 2**32, seed >> 32])[:2]
    batch, head, query = (x[..., None] for x in rows or np.ix_(*map(range, shape[:3])))
    words = philox([np.arange(-(-shape[3] // 8)), shape[2] - 1 - query, head, batch], key)
    draws = np.stack([words, words % 2**16 * 2**16 + words // 2**16], axis=-1)
    draws = draws.reshape(*draws.shape[:-3], draws.shape[-3] * 8)[..., : shape[3]]
    return (draws >= p * 2**32) * (1 / (1 - p) if p < 1 else 0)
