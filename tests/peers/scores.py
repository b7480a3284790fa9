"""Compares a layer with a peer's rotation by the scores, which no order of elements changes."""

import dataclasses

import numpy as np

from tests.support.helpers import tensor, values

REASON = "run `make test-peers` for the tests against other libraries"


@dataclasses.dataclass
class Rotated:
    """A head's rotary window before and after, as [tokens, width], and its place in the head."""

    before: np.ndarray
    after: np.ndarray
    start: int
    head_dim: int
    positions: np.ndarray  # [tokens] or [axes, tokens]


def gives_the_same_scores(rope, peer):
    """Each token serves as q and as k. `rope` has the default layout."""
    axes = len(peer.positions) if peer.positions.ndim == 2 else 1
    if rope.head_dim != peer.head_dim or max(rope.axes or [0]) + 1 != axes:
        return False
    window = np.s_[:, peer.start : peer.start + peer.before.shape[1]]
    x = np.random.default_rng(1).standard_normal((len(peer.before), peer.head_dim))
    x[window] = peer.before
    theirs = x.copy()
    theirs[window] = peer.after
    positions = tensor(peer.positions[..., None, :], peer.positions.dtype.name)
    ours = values(rope(tensor(x[None, :, None], "float64"), positions=positions)[0])[0, :, 0]
    # The peers round their angles to float32.
    tolerance = 2e-5 * np.mean(np.sum(theirs**2, axis=1))
    return np.allclose(ours @ ours.T, theirs @ theirs.T, rtol=0, atol=tolerance)
