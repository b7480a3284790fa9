"""A public call for each registered op, and its formula. Tests that must hold for all ops use it.

tests/saved/ holds each call as a program, so an entry never changes.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest

import fused_rope_paddle as library
from fused_rope_paddle import RotaryEmbedding
from fused_rope_paddle import fused_rotary_position_embedding as drop_in
from tests.support.helpers import assert_close, sample, tensor, values
from tests.support.oracle import Applied, HeadNorm, MlaSplit, RmsNorm, Rotation, Softmax

X, TABLE, VECTOR, PACKED = (2, 8, 6, 8), (8, 8), (8,), (2, 8, 48)
SEQ = np.arange(8)


@dataclasses.dataclass(frozen=True)
class Entry:
    """`call` and `formula` take the variables and then the tables, and return a list."""

    variables: tuple
    tables: tuple
    call: Callable
    formula: Callable

    def draw(self, rng, dtype="float32"):
        return [sample(rng, shape, dtype) for shape in self.variables + self.tables]

    def tensors(self, arrays, dtype="float32", grad=False):
        count = len(self.variables)
        return [tensor(x, dtype, grad=grad and i < count) for i, x in enumerate(arrays)]

    def check(self, outputs, arrays):
        for out, expected in zip(outputs, self.formula(*arrays), strict=True):
            assert_close(out, expected, noise=64)

    def check_gradients(self, rng, gradients, arrays, incoming):
        """Against the formula's slope in a random direction, for each variable."""
        assert len(gradients) == len(self.variables)
        for i, gradient in enumerate(gradients):
            step = 1e-5 * rng.standard_normal(arrays[i].shape)
            above, below = (
                self.formula(*arrays[:i], arrays[i] + x, *arrays[i + 1 :]) for x in (step, -step)
            )
            rise = sum(((a - b) * g).sum() for a, b, g in zip(above, below, incoming, strict=True))
            assert list(gradient.shape) == list(step.shape)
            assert 2 * (values(gradient) * step).sum() == pytest.approx(rise, rel=1e-4, abs=1e-8)


def rotated(rotation, *operands):
    return [rotation.forward(x) for x in operands]


def by_drop_in(count):
    def call(*inputs):
        operands = (*inputs[:count], None, None)[:3]
        return drop_in(*operands, cos=inputs[-2], sin=inputs[-1])[:count]

    def formula(*inputs):
        return rotated(Rotation(*inputs[count:], "adjacent"), *inputs[:count])

    return Entry((X,) * count, (TABLE, TABLE), call, formula)


def by_layer(count, in_place):
    layer = RotaryEmbedding(8, base=500.5, rotary_start=2)

    def call(*operands):
        if in_place:  # On copies, which are no leaves. Unlike clone, this needs no GPU kernel.
            return layer.rotate_(*layer(*operands, positions=1), positions=2)[:count]
        return layer(*operands, positions=3)[:count]

    rotation = Rotation.by_base((1 + in_place) * SEQ + 3, 6, "half", 500.5, start=2)
    return Entry((X,) * count, (), call, lambda *operands: rotated(rotation, *operands))


def by_apply(count, learned):
    options = {"pairing": "adjacent_to_half", "per_pair": True, "rotary_start": 2, "inverse": True}

    def call(*inputs):
        q, k = (*inputs[:count], None)[:2]
        return library.apply_rotary_pos_emb(q, k, *inputs[count:], 2, **options)[:count]

    def formula(*inputs):
        return rotated(
            Applied(*(x[:, :, None] for x in inputs[count:]), **options), *inputs[:count]
        )

    operands, tables = (X,) * count, ((2, 8, 3),) * 2
    if learned:
        return Entry(operands + tables, (), call, formula)
    return Entry(operands, tables, call, formula)


def with_norm(count, normalised, by_tables):
    layer, names = RotaryEmbedding(8, base=500.5), [f"{part}_weight" for part in normalised]

    def call(*inputs):
        q, k = (*inputs[:count], None)[:2]
        norm = dict(zip(names, inputs[count:], strict=False), eps=0.25, weight_offset=1.0)
        if by_tables:
            return library.apply_rotary_pos_emb(q, k, *inputs[-2:], 2, **norm)[:count]
        return layer(q, k, 3, **norm)[:count]

    def formula(*inputs):
        weights = dict(zip(normalised, inputs[count:], strict=False))
        rotation = Rotation.by_base(SEQ + 3, 8, "half", 500.5)
        norms = [HeadNorm(weights.get(part), 0.25, 1.0) for part in "qk"[:count]]
        operands = [norm.forward(x) for norm, x in zip(norms, inputs, strict=False)]
        return rotated(Rotation(*inputs[-2:], "half") if by_tables else rotation, *operands)

    variables = (X,) * count + (VECTOR,) * len(normalised)
    return Entry(variables, ((2, 8, 8),) * 2 * by_tables, call, formula)


def by_split_mla_kv():
    def call(*inputs):
        return list(library.split_mla_kv(*inputs, nope_dim=2))

    def formula(kv, k_rope, *tables):
        applied = Applied(*(x[:, None] for x in tables), "adjacent_to_half")
        return MlaSplit(applied, 2).forward(kv, k_rope)

    return Entry((X, (2, 8, 1, 8)), (TABLE, TABLE), call, formula)


def by_rms_norm_rope(weights):
    def formula(x, *rest):
        norm = RmsNorm(rest[0] if weights else 1, 1e-6)
        return rotated(Rotation(rest[-2][:, 0], rest[-1][:, 0], "adjacent"), norm.forward(x))

    def call(x, *rest):
        return [library.rms_norm_rope(x, *rest[-2:], *rest[:-2])]

    return Entry((X, *[VECTOR] * weights), ((8, 1, 8),) * 2, call, formula)


def by_split_qkv(weights, offset=0.0):
    layer = RotaryEmbedding(8)

    def call(qkv, q_weight=None, k_weight=None):
        return layer.split_qkv(
            qkv, 2, 2, q_weight=q_weight, k_weight=k_weight, weight_offset=offset
        )

    def formula(qkv, q_weight=None, k_weight=None):
        q, k, v = np.split(qkv.reshape(X), 3, axis=2)
        q, k = (
            HeadNorm(q_weight, offset=offset).forward(q),
            HeadNorm(k_weight, offset=offset).forward(k),
        )
        return [*rotated(Rotation.by_base(SEQ, 8, "half"), q, k), v]

    return Entry((PACKED, *[VECTOR] * weights), (), call, formula)


def by_softmax(biased):
    def call(scores, bias=None):
        return [library.masked_softmax_dropout(scores, bias, scale=0.5, causal=True)]

    def formula(scores, bias=None):
        return [Softmax(scores, bias, scale=0.5, causal=True).forward()]

    return Entry((X, X)[: 1 + biased], (), call, formula)


CATALOGUE = {
    **{f"fused_rope_{'qkv'[:n]}": by_drop_in(n) for n in (1, 2, 3)},
    **{f"fused_rope_layer_{'qk'[:n]}": by_layer(n, False) for n in (1, 2)},
    **{f"fused_rope_layer_{'qk'[:n]}_inplace": by_layer(n, True) for n in (1, 2)},
    **{f"fused_rope_apply_{'qk'[:n]}": by_apply(n, False) for n in (1, 2)},
    **{f"fused_rope_apply_{'qk'[:n]}_learned": by_apply(n, True) for n in (1, 2)},
    **{f"fused_rms_norm_rope_{n}": by_rms_norm_rope(n) for n in (0, 1)},
    **{f"fused_rope_split_qkv_{n}": by_split_qkv(n) for n in (0, 1, 2)},
    **{f"fused_rope_split_qkv_offset_{n}": by_split_qkv(n, 1.0) for n in (1, 2)},
    **{
        f"fused_rope_{family}_{'qk'[:n]}_norm_{len(normalised)}": with_norm(
            n, normalised, family == "apply"
        )
        for family in ("layer", "apply")
        for n, normalised in [(1, "q"), (2, "k"), (2, "qk")]
    },
    "fused_rope_split_mla_kv": by_split_mla_kv(),
    "fused_masked_softmax_dropout": by_softmax(False),
    "fused_biased_softmax_dropout": by_softmax(True),
}
IN_PROGRAMS = [name for name in CATALOGUE if not name.endswith("_inplace")]

each_op = pytest.mark.parametrize("name", CATALOGUE)
