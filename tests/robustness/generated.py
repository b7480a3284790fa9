"""Valid calls of every public function, drawn from a seed, each with its formula."""

import dataclasses
import functools
import random
import zlib
from collections.abc import Callable

import numpy as np
import paddle

import fused_rope_paddle as library
from tests.support import oracle
from tests.support.helpers import PAIRINGS, in_layout, sample, tensor
from tests.support.softmax_cases import expect

# Before 3.3, a program on the CPU may lack even the shape of a 16-bit tensor.
IS_OLD = paddle.version.full_version.startswith(("3.0.", "3.1.", "3.2."))
UP_TO_FLOAT32 = ["float32"] if IS_OLD else ["float16", "bfloat16", "float32"]
DTYPES = [*UP_TO_FLOAT32, "float64"]
LAYOUTS = ["bshd", "sbhd", "bhsd", "thd"]
ALL_PAIRINGS = [*PAIRINGS, "adjacent_to_half"]
LIMIT = 6  # The length above which dynamic NTK and LongRoPE change their frequencies.
TWO_AXES = library.RotaryEmbedding(4, axes=[0, 1])
GENERATORS = {}


@dataclasses.dataclass
class Input:
    array: np.ndarray
    dtype: str
    is_variable: bool  # Whether it gets a gradient if it wants one.


@dataclasses.dataclass
class Call:
    """`function` takes the inputs and the options by name, and `formula` the inputs' arrays."""

    function: Callable
    options: dict
    inputs: dict
    formula: Callable
    saved_formula: Callable | None = None  # Where saving changes the result.
    needs_eager_mode: bool = False
    roundings: int = 1

    @property
    def dtype(self):
        """Of the data, and so of the outputs."""
        names = ("q", "x", "t", "qkv", "kv", "scores")
        return next(self.inputs[name].dtype for name in names if name in self.inputs)


class Source:
    """One seed gives the same choices for any `seq`, and the same values for the same shape."""

    def __init__(self, seed, seq):
        self._choices, self._seed, self.seq = random.Random(seed), seed, seq
        self.batch, self.inputs = self.one_of(1, 2, 3), {}

    def one_of(self, *choices):
        return self._choices.choice(choices)

    def flag(self):
        return self.one_of(False, True)

    def rng(self, name):
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])

    def wider(self, dtype):
        return dtype if dtype == "float64" else self.one_of(dtype, "float32")

    def add(self, name, shape, dtype, is_variable=True):
        self.inputs[name] = Input(sample(self.rng(name), shape, dtype), dtype, is_variable)

    def add_constant(self, name, array, dtype):
        self.inputs[name] = Input(np.asarray(array), dtype, False)

    def add_operand(self, name, heads, head_dim, layout, dtype):
        shape = in_layout(np.empty((self.batch, self.seq, heads, head_dim)), layout).shape
        self.add(name, shape, dtype)

    def add_weights(self, heads, head_dim, dtype):
        """For some of the operands in `heads`, and returns the norm's options."""
        for name, count in heads.items():
            if dtype != "float64" and (size := self.one_of(None, None, head_dim, count * head_dim)):
                self.add(f"{name}_weight", size, self.wider(dtype))
        return {"eps": self.one_of(1e-2, 0.5), "weight_offset": self.one_of(0, 1)}


def generator(draw):
    GENERATORS[draw.__name__] = lambda seed, seq: draw(Source(seed, seq))
    return draw


def from_layout(x, layout):
    return x[None] if layout == "thd" else x.transpose([layout.index(dim) for dim in "bshd"])


def rotated(rotation, arrays, names, layout, options):
    """Each operand of these names that is given, after its norm."""
    results = []
    for name in filter(arrays.__contains__, names):
        weight = arrays.get(f"{name}_weight")
        norm = oracle.HeadNorm(weight, options.get("eps"), options.get("weight_offset"))
        x = rotation.forward(norm.forward(from_layout(arrays[name], layout)))
        results.append(in_layout(x, layout))
    return results


@generator
def drop_in(source):
    batch, seq, width = source.batch, source.seq, source.one_of(2, 8, 12)
    dtype, pairing, layout = (source.one_of(*x) for x in (DTYPES, PAIRINGS, LAYOUTS[:2]))
    rows, head_dim, ids = seq + source.one_of(0, 3), width, np.arange(seq)
    if source.flag():
        shape = (*source.one_of((rows,), (1, rows, 1), (batch, rows, 1)), width)
        head_dim, of_tables = width + source.one_of(0, 1, width), source.wider(dtype)
        for name in ("cos", "sin"):
            source.add(name, shape, of_tables, is_variable=False)
    if source.flag():
        ids = source.rng("ids").integers(0, rows, source.one_of((seq,), (1, seq), (batch, seq)))
        source.add_constant("position_ids", ids, source.one_of("int32", "int64"))
    for name in source.one_of("q", "qk", "qv", "qkv"):
        source.add_operand(name, source.one_of(1, 2, 3), head_dim, layout, dtype)

    def formula(arrays):
        rotation = oracle.Rotation.by_base(ids, width, pairing, 500.5)
        if "cos" in arrays:
            tables = np.stack([arrays["cos"], arrays["sin"]]).reshape(2, -1, rows, width)
            tables = np.broadcast_to(tables, (2, batch, rows, width))
            rotation = oracle.Rotation(*tables[:, np.arange(batch)[:, None], ids], pairing)
        return rotated(rotation, arrays, "qkv", layout, {})

    options = {"use_neox_rotary_style": pairing == "adjacent", "time_major": layout == "sbhd"}
    options["rotary_emb_base"] = 500.5
    return Call(library.fused_rotary_position_embedding, options, source.inputs, formula)


@generator
def apply_rotary_pos_emb(source):
    dtype, layout = source.one_of(*DTYPES), source.one_of("bshd", "bhsd", "thd")
    pairs, start, rest = source.one_of(1, 4, 6), source.one_of(0, 0, 3), source.one_of(0, 0, 1, 8)
    per_pair = source.one_of(True, False, False if rest == 2 * pairs else None)
    of_rotation = {"pairing": source.one_of(*ALL_PAIRINGS), "per_pair": per_pair}
    of_rotation |= {"rotary_start": start, "inverse": source.flag()}
    heads = {name: source.one_of(1, 2, 3) for name in source.one_of("q", "qk", "qk")}
    for name, count in heads.items():
        source.add_operand(name, count, start + 2 * pairs + rest, layout, dtype)
    norm = source.add_weights(heads, start + 2 * pairs + rest, dtype)
    has_weights, columns = len(source.inputs) > len(heads), pairs if per_pair else 2 * pairs
    batch, of_tables = 1 if layout == "thd" else source.one_of(1, source.batch), source.wider(dtype)
    shape = list(in_layout(np.empty((batch, source.seq, 1, columns)), layout).shape)
    dim = layout.index("h")
    # From the tables of a single token, the norm could not tell which dimension is the heads.
    unsqueeze_dim = source.one_of(dim, dim - len(layout), dim if has_weights else None)
    if unsqueeze_dim is not None:
        del shape[dim]
    for name in ("cos", "sin"):
        source.add(name, shape, of_tables)

    def formula(arrays):
        tables = (arrays[x].reshape(batch, source.seq, 1, columns) for x in ("cos", "sin"))
        return rotated(oracle.Applied(*tables, **of_rotation), arrays, "qk", layout, norm)

    options = of_rotation | norm | {"unsqueeze_dim": unsqueeze_dim}
    options |= {} if "k" in heads else {"k": None}
    return Call(
        library.apply_rotary_pos_emb, options, source.inputs, formula, roundings=1 + has_weights
    )


@generator
def fused_partial_rope(source):
    dtype, width, start = source.one_of(*DTYPES), source.one_of(2, 8), source.one_of(0, 3, 8)
    source.add_operand("x", source.one_of(1, 3), start + width, "bshd", dtype)
    shape, of_tables = (source.one_of(1, source.batch), source.seq, 1, width), source.wider(dtype)
    for name in ("cos", "sin"):
        source.add(name, shape, of_tables)

    def formula(arrays):
        applied = oracle.Applied(arrays["cos"], arrays["sin"], "adjacent_to_half", False, start)
        return [applied.forward(arrays["x"])]

    return Call(library.fused_partial_rope, {}, source.inputs, formula)


@generator
def apex(source):
    dtype, width, cached = source.one_of(*DTYPES), source.one_of(2, 8), source.flag()
    source.add_operand("t", source.one_of(1, 3), width + source.one_of(0, 1, 8), "sbhd", dtype)
    shape = (source.seq + source.one_of(0, 2), source.one_of(1, source.batch), 1, width)
    of_tables = source.one_of(dtype, "float32") if cached else "float32"
    for name in ("cos_", "sin_") if cached else ("freqs",):
        source.add(name, shape, of_tables, is_variable=False)

    def formula(arrays):
        if cached:
            tables = arrays["cos_"], arrays["sin_"]
        else:
            tables = np.cos(arrays["freqs"]), np.sin(arrays["freqs"])
        rotation = oracle.Rotation(*(x[: source.seq, :, 0].swapaxes(0, 1) for x in tables), "half")
        return rotated(rotation, arrays, "t", "sbhd", {})

    function = getattr(library.apex, "fused_apply_rotary_pos_emb" + "_cached" * cached)
    return Call(function, {"transpose_output_memory": source.flag()}, source.inputs, formula)


def draw_positions(source, axes):
    """The ids, and the options that stand for them if no input does."""
    batch, seq, start = source.batch, source.seq, source.one_of(0, 2, 9)
    kind, dtype = (
        source.one_of("int", "0-D", "ids"),
        source.one_of("int32", "int64", "float32", "float64"),
    )
    if kind == "int":
        return start + np.arange(seq), {"positions": start}
    if kind == "0-D":
        source.add_constant("positions", start, dtype)
        return start + np.arange(seq), {}
    shape = source.one_of((seq,), (1, seq), (batch, seq), (2, batch, seq) if axes else (seq,))
    ids = source.rng("ids").integers(0, 12, shape)
    source.add_constant("positions", ids, dtype)
    return ids, {}


def draw_layer(source, layouts=LAYOUTS, needs_length=False):
    """A layer, the options of its call, and the rotation that they make."""
    layout, pairing = source.one_of(*layouts), source.one_of(*PAIRINGS)
    source.batch = 1 if layout == "thd" else source.batch
    pairs, start, rest = source.one_of(2, 4, 6), source.one_of(0, 0, 3), source.one_of(0, 0, 5)
    axes = source.one_of(None, None, [1, 0] * (pairs // 2))
    ids, options = draw_positions(source, axes)
    kind = source.one_of("default", "linear", "dynamic", "longrope")
    length = source.one_of(3, 20, None, None, 3 if kind in ("default", "linear") else "input")
    if length == "input" or (length is None and needs_length):
        length = source.seq + 2
        source.add_constant("seq_len", source.one_of(length, [length]), "int64")
    else:
        options["seq_len"] = length
    length = length or ids.max() + 1

    short, long = np.arange(1.0, pairs + 1), np.arange(3.0, pairs + 3)
    growth = (2 * max(length, LIMIT) / LIMIT - 1) ** (pairs / (pairs - 1))
    keys, base, divisor = {
        "default": ({}, 100, 1),
        "linear": ({"factor": 2.5}, 100, 2.5),
        "dynamic": ({"factor": 2, "max_position_embeddings": LIMIT}, 100 * growth, 1),
        "longrope": (
            {"short_factor": list(short), "long_factor": list(long), "attention_factor": 1.5}
            | {"original_max_position_embeddings": LIMIT, "factor": 2},
            100,
            long if length > LIMIT else short,
        ),
    }[kind]
    layer = library.RotaryEmbedding(
        start + 2 * pairs + rest,
        base=100,
        pairing=pairing,
        rotary_dim=2 * pairs,
        rotary_start=start,
        scaling={"rope_type": kind} | keys,
        axes=axes,
        layout=layout,
    )
    per_pair = np.moveaxis(ids[axes], 0, -1) if ids.ndim == 3 else ids[..., None]
    angles = per_pair * oracle.frequencies(base, 2 * pairs) / divisor
    rotate = functools.partial(
        oracle.Rotation.by_angles,
        pairing=pairing,
        start=start,
        amplitude=keys.get("attention_factor", 1),
    )
    return layer, options, lambda inverse=False: rotate(-angles if inverse else angles)


def draw_call_of_layer(source, in_place):
    (rope, options, rotation), dtype = draw_layer(source), source.one_of(*DTYPES)
    heads = {name: source.one_of(1, 2, 3) for name in source.one_of("q", "qk", "qk")}
    for name, count in heads.items():
        source.add_operand(name, count, rope.head_dim, rope.layout, dtype)
    options |= {} if in_place else source.add_weights(heads, rope.head_dim, dtype)
    options["inverse"] = source.flag()

    def formula(arrays):
        return rotated(rotation(options["inverse"]), arrays, "qk", rope.layout, options)

    def on_copies(**arguments):
        for name in heads:
            arguments[name] = arguments[name].clone()
        return rope.rotate_(**arguments)

    function = on_copies if in_place else rope
    return Call(function, options, source.inputs, formula, needs_eager_mode=in_place)


@generator
def layer(source):
    return draw_call_of_layer(source, False)


@generator
def rotate_(source):
    return draw_call_of_layer(source, True)


@generator
def split_qkv(source):
    (rope, options, rotation), dtype = draw_layer(source), source.one_of(*UP_TO_FLOAT32)
    kv_heads, group, packing = (source.one_of(*x) for x in ((1, 2), (1, 3), ("concat", "grouped")))
    tokens = {"sbhd": (source.seq, source.batch), "thd": (source.seq,)}
    tokens = tokens.get(rope.layout, (source.batch, source.seq))
    source.add("qkv", (*tokens, (group + 2) * kv_heads * rope.head_dim), dtype)
    options |= source.add_weights({"q": group * kv_heads, "k": kv_heads}, rope.head_dim, dtype)
    options |= {"num_heads": group * kv_heads, "num_kv_heads": kv_heads, "packing": packing}
    options["scale"] = source.one_of(1, -0.5)

    def formula(arrays):
        qkv = arrays["qkv"].swapaxes(0, 1) if rope.layout == "sbhd" else arrays["qkv"]
        groups = qkv.reshape(source.batch, source.seq, kv_heads if packing == "grouped" else 1, -1)
        share = groups.shape[-1] // (group + 2)
        q, k, v = (
            x.reshape(source.batch, source.seq, -1, rope.head_dim)
            for x in np.split(groups, [group * share, (group + 1) * share], axis=-1)
        )
        parts = [*rotated(rotation(), arrays | {"q": q, "k": k}, "qk", "bshd", options), v]
        return [in_layout(options["scale"] * x, rope.layout) for x in parts]

    def split(**arguments):  # The default to_static binds a stored method to its holder.
        return rope.split_qkv(**arguments)

    return Call(split, options, source.inputs, formula)


@generator
def append_kv(source):
    rope, options, rotation = draw_layer(source, needs_length=True)
    dtype, heads = source.one_of(*UP_TO_FLOAT32), {"q": source.one_of(1, 4), "k": 2}
    for name, count in (heads | {"v": 2}).items():
        source.add_operand(name, count, rope.head_dim, rope.layout, dtype)
    options |= source.add_weights(heads, rope.head_dim, dtype)
    for given in source.inputs.values():
        given.is_variable = False
    slots, shape = source.rng("slots").permutation(32)[: source.batch * source.seq], (8, 4, 2, -1)
    source.add_constant("slots", slots, "int64")
    for name in ("k_cache", "v_cache"):
        source.add(name, (8, 4, 2, rope.head_dim), dtype, is_variable=False)

    def formula(arrays):
        results = rotated(rotation(), arrays, "qk", rope.layout, options)
        for name, x in (("k_cache", results.pop()), ("v_cache", arrays["v"])):
            cache = arrays[name].reshape(32, -1).copy()
            cache[slots] = from_layout(x, rope.layout).reshape(len(slots), -1)
            results.append(cache.reshape(shape))
        return results

    def with_caches(k_cache, v_cache, **others):
        return rope.append_kv(k_cache=k_cache, v_cache=v_cache, **others), k_cache, v_cache

    return Call(with_caches, options, source.inputs, formula, needs_eager_mode=True)


def packed(q, bounds):
    return TWO_AXES(q, positions=library.packed_positions(bounds, q.shape[1]))


def zigzag(q):
    return TWO_AXES(q, positions=library.zigzag_positions(q.shape[1], 2))


def grid(q):
    return TWO_AXES(q, positions=library.grid_positions(q.shape[1] // 2, 2))


@generator
def positions(source):
    """They are made inside the model, from lengths that a program may leave open."""
    kind = source.one_of("packed", "zigzag", "grid")
    seq = source.seq = 4 * source.seq
    source.add_operand("q", 2, 4, "bshd", source.one_of(*DTYPES))
    if kind == "packed":
        source.add_constant("bounds", [0, 3, 3, seq], source.one_of("int32", "int64"))
    ids = {
        "packed": np.r_[0:3, 0 : seq - 3][:, None],
        "zigzag": np.arange(seq).reshape(4, -1)[[0, 3, 1, 2]].reshape(seq, 1),
        "grid": np.stack(np.divmod(np.arange(seq), 2), axis=-1),
    }[kind]

    def formula(arrays):
        angles = ids * oracle.frequencies(1e4, 4)
        return [oracle.Rotation.by_angles(angles, "half").forward(arrays["q"])]

    function = {"packed": packed, "zigzag": zigzag, "grid": grid}[kind]
    return Call(function, {}, source.inputs, formula)


@generator
def rms_norm_rope(source):
    dtype, width = source.one_of(*UP_TO_FLOAT32), source.one_of(2, 8, 12)
    leading = [2, source.batch, source.seq, 3][source.one_of(0, 1, 1, 2, 3, 4) :]
    rows = [source.one_of(1, n) for n in leading][source.one_of(0, 0, 1, 2, 4) :]
    if len(rows) == 1 and len(leading) >= 3:  # 2-D tables of several rows are refused.
        rows = [1, *rows] if source.flag() else [1]
    source.add("x", (*leading, width), dtype)
    of_tables = source.wider(dtype)
    for name in ("cos", "sin"):
        source.add(name, (*rows, width), of_tables, is_variable=False)
    if source.flag():
        source.add("weight", width, source.wider(dtype))
    options = {"eps": 0.01, "scale": source.one_of(1, -0.75), "pairing": source.one_of(*PAIRINGS)}

    def formula(arrays):
        x = oracle.RmsNorm(arrays.get("weight", 1), 0.01).forward(arrays["x"])
        applied = oracle.Applied(arrays["cos"], arrays["sin"], options["pairing"])
        return [options["scale"] * applied.forward(x)]

    return Call(library.rms_norm_rope, options, source.inputs, formula)


@generator
def split_mla_kv(source):
    dtype, width, nope = source.one_of(*UP_TO_FLOAT32), source.one_of(2, 8), source.one_of(0, 5)
    source.add_operand("kv", source.one_of(1, 3), nope + source.one_of(3, 8), "bshd", dtype)
    source.add_operand("k_rope", 1, width, "bshd", dtype)
    batch, seq, of_tables = source.one_of(1, source.batch), source.seq, source.wider(dtype)
    shape = (*source.one_of((seq,), (batch, seq), (batch, seq, 1)), width)
    for name in ("cos", "sin"):
        source.add(name, shape, of_tables, is_variable=False)
    options = {"nope_dim": nope, "pairing": source.one_of(*ALL_PAIRINGS)}

    def formula(arrays):
        tables = (arrays[name].reshape(-1, seq, 1, width) for name in ("cos", "sin"))
        split = oracle.MlaSplit(oracle.Applied(*tables, options["pairing"]), nope)
        return split.forward(arrays["kv"], arrays["k_rope"])

    return Call(library.split_mla_kv, options, source.inputs, formula)


def add_mask(source, shape, dtype):
    of_mask = source.one_of(None, "bool", dtype, "float32")
    shape = [source.one_of(n, n, 1) for n in shape[:3]] + shape[3:]
    shape = source.one_of(shape, shape[::3])
    if of_mask == "bool":
        source.add_constant("mask", source.rng("mask").random(shape) > 0.3, "bool")
    elif of_mask:
        source.add("mask", shape, of_mask)


@generator
def masked_softmax_dropout(source):
    dtype, keys = source.one_of(*UP_TO_FLOAT32), source.seq + source.one_of(0, 11)
    source.add("scores", shape := [source.batch, 2, source.seq, keys], dtype)
    add_mask(source, shape, dtype)
    options = {"p": source.one_of(0, 0.3), "scale": source.one_of(1, -0.5)}
    options |= {"causal": source.flag(), "training": source.one_of(True, True, False)}

    def formula(arrays, **changes):
        return [expect(arrays["scores"], arrays.get("mask"), **options | changes).forward()]

    saved = functools.partial(formula, training=False)
    return Call(library.masked_softmax_dropout, options, source.inputs, formula, saved)


@generator
def attention(source):
    heads, layout, p = source.one_of(1, 2), source.one_of("bshd", "bhsd"), source.one_of(0, 0.3)
    rope = source.one_of(None, library.RotaryEmbedding(4, layout=layout))
    ids, options = draw_positions(source, None) if rope else (np.zeros(source.seq), {})
    module = library.SelfMultiheadAttention(4 * heads, heads, dropout=p, bias=False, rope=rope)
    w_in, w_out = (sample(source.rng("weight"), x.shape) / 2 for x in module.parameters())
    for parameter, value in zip(module.parameters(), (w_in, w_out), strict=True):
        parameter.set_value(tensor(value))
    source.add("x", (source.batch, source.seq, 4 * heads), "float32")
    add_mask(source, [source.batch, heads, source.seq, source.seq], "float32")
    options["causal"] = source.flag()

    def formula(arrays, p=p):
        x, rotation = arrays["x"], oracle.Rotation.by_base(ids, 4, "half")
        q, k, v = np.split((x @ w_in).reshape(*x.shape[:2], 3 * heads, 4), 3, axis=2)
        scores = np.einsum("bqhd,bkhd->bhqk", rotation.forward(q), rotation.forward(k))
        softmax = expect(scores, arrays.get("mask"), p=p, scale=0.5, causal=options["causal"])
        return [np.einsum("bhqk,bkhd->bqhd", softmax.forward(), v).reshape(x.shape) @ w_out]

    return Call(module, options, source.inputs, formula, functools.partial(formula, p=0))
