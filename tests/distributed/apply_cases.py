"""Sharded calls of apply_rotary_pos_emb and fused_partial_rope."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist

from fused_rope_paddle import apply_rotary_pos_emb, fused_partial_rope
from tests.distributed.cases import assert_shard, placements, shard
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import Applied

# The dimensions of q and of the tables, and the call's options. "w" is 4 wide, and a head 8.
FORMS = {
    "bhsd": ("bhsd", "bsd", {"unsqueeze_dim": 1}),
    "shared": ("bhsd", "1sw", {"unsqueeze_dim": 1, "per_pair": True, "inverse": True}),
    "bshd": ("bshd", "bsw", {"unsqueeze_dim": 2, "pairing": "adjacent", "rotary_start": 2}),
    "sbhd": ("sbhd", "s11d", {"unsqueeze_dim": None, "pairing": "adjacent_to_half"}),
    "tower": ("shd", "sd", {"unsqueeze_dim": -2}),
    "per head": ("bshd", "shd", {"unsqueeze_dim": None}),
    "partial": ("bshd", "1s1w", {"pairing": "adjacent_to_half", "rotary_start": 4}),
}


class Apply:
    """One call and what must come of it. The form "partial" is fused_partial_rope's."""

    def __init__(self, form, heads=(16, 8), batch=8, seq=16):
        self._form = form
        self.dims, self.table_dims, self._options = FORMS[form]
        rng = np.random.default_rng(0)  # The same on every rank.

        def draw(dims, count):
            extents = {"b": batch, "s": seq, "h": count, "d": 8, "w": 4, "1": 1}
            return sample(rng, [extents[dim] for dim in dims])

        if "h" in self.table_dims:
            heads = [heads[0]] * len(heads)
        self.data, self.incoming = ([draw(self.dims, n) for n in heads] for _ in "xg")
        self.tables = np.stack([draw(self.table_dims, heads[0]) for _ in range(2)])
        options = dict(self._options)
        dim = options.pop("unsqueeze_dim", None)
        spread = self.tables if dim is None else [np.expand_dims(x, dim) for x in self.tables]
        self.oracle = Applied(*spread, **options)

    def __call__(self, operands, cos, sin):
        if self._form == "partial":
            return [fused_partial_rope(*operands, cos, sin)]
        q, k = (*operands, None)[:2]
        return apply_rotary_pos_emb(q, k, cos, sin, **self._options)[: len(operands)]

    def table_gradients(self, data, incoming):
        return sum(map(self.oracle.table_gradients, data, incoming)).reshape(self.tables.shape)

    def of_tables(self, where):
        """The tables' placements, given q's."""
        return "".join(x if x in self.table_dims else "-" for x in where)


def check_apply(mesh, given, form="bhsd", *, has_peers, expected=None, learned=(), **options):
    """`given` has each operand's placement, and `learned` the tables that want a gradient.

    Options: `used`, the outputs that get a gradient; `views`, whether the operands are transposed
    views; `frozen`, whether they want no gradient; and Apply's.
    """
    used = options.pop("used", range(len(given)))
    views, frozen = options.pop("views", False), options.pop("frozen", False)
    case = Apply(form, options.pop("heads", (16, 8))[: len(given)], **options)
    expected = expected or given
    placed = [placements(where, case.dims) for where in expected]
    order = [0, 2, 1, 3] if views else range(len(case.dims))
    stored = [case.dims[i] for i in order]
    leaves = [
        shard(x.transpose(order), mesh, placements(where, stored), grad=not frozen)
        for x, where in zip(case.data, given, strict=True)
    ]
    following = case.of_tables(expected[0])
    of_tables = placements(following, case.table_dims)
    tables = [
        shard(x, mesh, of_tables, grad=True) if name in learned else tensor(x)
        for name, x in zip(("cos", "sin"), case.tables, strict=True)
    ]
    outputs = case([x.transpose(order) for x in leaves] if views else leaves, *tables)
    assert sum(table.is_dist() for table in tables) == len(learned)
    for out, x, where in zip(outputs, case.data, placed, strict=True):
        assert_shard(out, case.oracle.forward(x), mesh, where)

    paddle.autograd.backward(
        [outputs[i] for i in used], [shard(case.incoming[i], mesh, placed[i]) for i in used]
    )
    incoming = [g * (i in used) for i, g in enumerate(case.incoming)]
    for leaf, g, before, after in zip(leaves, incoming, given, expected, strict=True):
        if frozen:
            assert leaf.grad is None
        else:
            where = placements(after, stored) if before == after else leaf.grad.placements
            assert_shard(leaf.grad, case.oracle.backward(g).transpose(order), mesh, where)

    for table, gradient in zip(tables, case.table_gradients(case.data, incoming), strict=True):
        if table.stop_gradient:
            assert table.grad is None
        elif following == expected[0]:
            assert table.grad.placements == table.placements
            local = shard(gradient, mesh, of_tables, "float64")._local_value().numpy()
            assert_close(table.grad._local_value(), local, noise=64)
        else:
            shared = [a != b for a, b in zip(expected[0], following, strict=True)]
            assert [p.is_partial() for p in table.grad.placements] == shared
            if has_peers:
                assert_close(dist.unshard_dtensor(table.grad), gradient, noise=64)


BOTH = ("cos", "sin")


def check_apply_without_traffic(mesh, has_peers):
    def run(*arguments, **options):
        try:
            check_apply(mesh, *arguments, has_peers=has_peers, **options)
        except Exception as error:
            raise AssertionError(f"{mesh.shape} {arguments} {options}") from error

    ranks, rest = mesh.shape[0], "-" * (mesh.ndim - 1)
    by_sequence, by_heads, nowhere = "s" + rest, "h" + rest, "-" + rest
    odd = 2 * ranks - 1
    uneven = {"heads": (odd, odd), "batch": odd, "seq": odd}
    for learned in ((), BOTH):
        for form, (dims, _, _) in FORMS.items():
            count = 1 if form == "partial" else 2
            for where in map("".join, itertools.product("-" + dims[:-1], repeat=mesh.ndim)):
                run([where] * count, form, learned=learned)
            for dim in dims[:-1]:
                run([dim + rest] * count, form, learned=learned, **uneven)
        for dim in "bsh":
            run([dim + rest], learned=learned)
            run([dim + rest] * 2, learned=learned, views=True)
        run([by_sequence, nowhere], learned=learned, expected=[by_sequence] * 2)
        run([by_heads, nowhere], learned=learned, expected=[by_heads] * 2, heads=(8, 8))
        for used in ([0], [1]):
            run([by_heads] * 2, learned=learned, used=used)
        if ranks > 2 and not has_peers:  # The last shard is empty, and Paddle cannot gather one.
            short = {"heads": (ranks - 1, ranks - 1), "batch": ranks - 1, "seq": ranks - 1}
            for dim in "bsh":
                run([dim + rest] * 2, "shared", learned=learned, **short)
    for learned in (["cos"], ["sin"]):
        run([by_heads] * 2, learned=learned)
    run([by_heads] * 2, learned=BOTH, frozen=True)
    run([by_heads, nowhere], heads=(2 * ranks, 1))
    run([by_heads] * 2, heads=(2 * ranks, odd))
    run([by_heads, nowhere], learned=BOTH, expected=[by_heads] * 2)


def check_learned_frequencies(mesh, where):
    """From a plain parameter, through plain tables that two calls share, as layers do."""
    case, rng = Apply("tower"), np.random.default_rng(1)
    per_element, positions = sample(rng, 8), np.arange(16.0)[:, None] / 16
    cos, sin = (f(positions * per_element) for f in (np.cos, np.sin))
    oracle = Applied(cos[:, None], sin[:, None])
    of_cos, of_sin = sum(map(oracle.table_gradients, case.data, case.incoming))[:, :, 0]

    leaf, placed = tensor(per_element, grad=True), placements(where, case.dims)
    angles = tensor(positions) * leaf
    tables = angles.cos(), angles.sin()
    outputs = [case([shard(x, mesh, placed)], *tables)[0] for x in case.data]
    paddle.autograd.backward(outputs, [shard(g, mesh, placed) for g in case.incoming])
    gradient = dist.unshard_dtensor(leaf.grad) if leaf.grad.is_dist() else leaf.grad
    assert_close(gradient, (positions * (of_sin * cos - of_cos * sin)).sum(axis=0), noise=64)
