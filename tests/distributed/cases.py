"""Checks of one sharded call, which the scripts beside this run on each of their ranks."""

import functools
import itertools

import numpy as np
import paddle
import paddle.distributed as dist

from fused_rope_paddle import RotaryEmbedding
from fused_rope_paddle import fused_rotary_position_embedding as rope
from tests.support.helpers import assert_close, in_layout, sample, tensor, values
from tests.support.oracle import Rotation, frequencies

HEAD_DIM = 8
SOURCES = [
    "exact tables",
    "long tables",
    "per-batch tables",
    "tables and ids",
    "base",
    "base and ids",
]


def placements(text, layout):
    """One character per mesh axis: "-" replicates, and a letter of `layout` shards that."""
    return [dist.Replicate() if x == "-" else dist.Shard(layout.index(x)) for x in text]


def shard(x, mesh, where, dtype="float32", grad=False):
    return dist.shard_tensor(tensor(x, dtype, grad=grad), mesh, where)


def assert_shard(actual, expected, mesh, where):
    """Compares this rank's part only, so it needs no other rank."""
    whole = shard(expected, mesh, where, "float64")
    assert actual.placements == whole.placements, (actual.placements, whole.placements)
    assert actual.shape == whole.shape
    assert_close(actual._local_value(), values(whole._local_value()))


def drop_in(rng, source, layout, batch, seq):
    """A function of the operands that calls the drop-in, and the rotation that it must apply."""
    options = {"time_major": layout == "sbhd", "use_neox_rotary_style": False}
    ids = np.arange(seq)
    if "ids" in source:
        ids = rng.integers(0, seq + 5, (batch, seq))
        options["position_ids"] = tensor(ids, "int64")
    if "base" in source:
        rotation = Rotation.by_base(ids, HEAD_DIM, "half")
    else:
        rows = {"exact tables": (seq,), "per-batch tables": (batch, seq, 1)}.get(source, (seq + 5,))
        cos, sin = sample(rng, (2, *rows, HEAD_DIM))
        options |= {"cos": tensor(cos), "sin": tensor(sin)}
        cos, sin = (x[:, :, 0] if x.ndim == 4 else x[ids] for x in (cos, sin))
        rotation = Rotation(cos, sin, "half")

    def call(*operands):
        outputs = rope(*operands, **options)
        assert not any(x.is_dist() for x in options.values() if isinstance(x, paddle.Tensor))
        return outputs[: len(operands)]

    return call, rotation


LAYER_SOURCES = ["offset", "scaled and ids", "several axes", "length-dependent"]


def layer(rng, source, layout, batch, seq, in_place=False):
    """Like `drop_in`, for a RotaryEmbedding with a trailing window."""
    options, positions, per_pair = {}, 5, frequencies(10000.0, 6)
    angles = np.arange(5, 5 + seq)[:, None] * per_pair
    if source == "several axes":
        ids = rng.integers(0, 50, (3, batch, seq))
        options["axes"], positions = [2, 0, 1], tensor(ids, "int64")
        angles = np.moveaxis(ids[[2, 0, 1]], 0, -1) * per_pair
    elif source != "offset":
        ids = rng.integers(0, 50, (batch, seq))
        positions, angles = tensor(ids, "int64"), ids[..., None] * per_pair / 4
        options["scaling"] = {"rope_type": "linear", "factor": 4}
    if source == "length-dependent":
        options["scaling"] = {"rope_type": "longrope", "original_max_position_embeddings": 8}
        options["scaling"] |= {"short_factor": [1] * 3, "long_factor": [4] * 3, "factor": 1}
    embedding = RotaryEmbedding(HEAD_DIM, rotary_start=2, layout=layout, **options)

    def call(q, k=None):
        if not in_place:
            return embedding(q, k, positions)[: 1 if k is None else 2]
        operands = [x.clone() for x in (q, k) if x is not None]
        embedding.rotate_(*operands, positions=positions)
        return operands

    return call, Rotation.by_angles(angles, "half", start=2)


def check(mesh, given, source="base", layout="bshd", *, shape=(4, 16), heads=(8, 4, 4), **options):
    """Checks values, gradients and placements. `given` has each operand's placement.

    Options: `expected`, the outputs' placements if they differ; `used`, the outputs that get a
    gradient; `incoming`, the gradients' placement; `make`, a function like `drop_in`.
    """
    rng = np.random.default_rng(0)  # The same on every rank.
    call, rotation = options.get("make", drop_in)(rng, source, layout, *shape)
    expected = [placements(x, layout) for x in options.get("expected", given)]
    data, incoming = (
        [sample(rng, (*shape, count, HEAD_DIM)) for count in heads[: len(given)]] for _ in range(2)
    )
    inputs = [
        shard(in_layout(x, layout), mesh, placements(where, layout), grad=True)
        for x, where in zip(data, given, strict=True)
    ]
    with paddle.no_grad():
        assert all(out.stop_gradient for out in call(*inputs))
    outputs = call(*inputs)
    for out, x, where in zip(outputs, data, expected, strict=True):
        assert_shard(out, in_layout(rotation.forward(x), layout), mesh, where)

    used = options.get("used", range(len(given)))
    arriving = [placements(x, layout) for x in options.get("incoming", [])] or expected
    paddle.autograd.backward(
        [outputs[i] for i in used],
        [shard(in_layout(incoming[i], layout), mesh, arriving[i]) for i in used],
    )
    for i, (x, g) in enumerate(zip(inputs, incoming, strict=True)):
        where = x.grad.placements if "expected" in options else expected[i]
        assert_shard(x.grad, in_layout(rotation.backward(g) * (i in used), layout), mesh, where)


def check_without_traffic(mesh):
    """Everything that must work with no communication on this mesh. Returns how many calls."""
    calls = 0

    def run(*arguments, **options):
        nonlocal calls
        calls += 1
        try:
            check(mesh, *arguments, **options)
        except Exception as error:
            raise AssertionError(f"{mesh.shape} {arguments} {options}") from error

    every = ["".join(x) for x in itertools.product("-bsh", repeat=mesh.ndim)]
    for where, source, layout in itertools.product(every, SOURCES, ["bshd", "sbhd"]):
        run([where] * 2, source, layout, shape=(8, 16), heads=(16, 8))

    for where, source, in_place in itertools.product(every, LAYER_SOURCES, [False, True]):
        make = functools.partial(layer, in_place=in_place)
        run([where] * 2, source, "bhsd", shape=(8, 16), heads=(16, 8), make=make)
        if "b" not in where:
            run([where.replace("s", "t")], source, "thd", shape=(1, 16), make=make)

    rest = "-" * (mesh.ndim - 1)
    by_sequence, by_heads, nowhere = "s" + rest, "h" + rest, "-" + rest
    ranks = mesh.shape[0]
    for source in SOURCES:
        run([by_sequence] * 3, source, shape=(3, 4 * ranks - 1))
        run(["b" + rest] * 3, source, shape=(2 * ranks - 1, 5))
        run([by_sequence], source)
        run([by_sequence] * 2, source, incoming=[nowhere] * 2)
        run([by_sequence, nowhere], source, expected=[by_sequence] * 2)
        for used in ([0], [1], [2], [0, 2]):
            run([by_sequence] * 3, source, used=used)
    run([by_heads, nowhere, nowhere], heads=(2 * ranks, 1, 3))
    run([by_heads] * 3, heads=(2 * ranks, 2 * ranks - 1, 3 * ranks - 1))
    return calls
