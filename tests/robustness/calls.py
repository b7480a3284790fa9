"""Valid calls of every function and registered op, and the ways to make each argument invalid."""

import dataclasses
import functools
import re

import numpy as np
import paddle

import fused_rope_paddle as library
from fused_rope_paddle._compat.registry import call_by_name

NOT_FLOATS = ("int32", "int64", "bool", "uint8", "complex64")
NOT_INTEGERS = ("float32", "float64", "float16", "bool", "int16")
NOT_NUMBERS = (None, "1", [1.0], 1j, True)
NOT_FINITE = (np.nan, np.inf, -np.inf)
NOT_FLAGS = (None, "yes", 2, 0.5, [True])
NOT_COUNTS = (None, "2", 2.5, True, -1, -(2**40), 2**31, 2**70)


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple
    dtype: str = "float32"
    bad_dtypes: tuple = (*NOT_FLOATS, "float64", "float16")
    bad_ranks: tuple = (0, 6, 7)
    fixed: tuple = (-1,)  # The dimensions that must not grow.
    required: bool = False
    is_distinct: bool = False  # No value may repeat, as in slots.


@dataclasses.dataclass(frozen=True)
class Value:
    good: object
    bad: tuple = ()


def lead(*shape, bad_dtypes=NOT_FLOATS, fixed=(-1,)):
    ranks = tuple(rank for rank in range(8) if rank != len(shape))
    return Array(shape, "float32", bad_dtypes, ranks, fixed, required=True)


def operand(*shape):
    return Array(shape, bad_ranks=(0, 1, 2, 3, 5, 6), fixed=(0, 1, 3))


def ids(*shape):
    return Array(shape, "int64", NOT_INTEGERS, (0, 3, 4, 6), tuple(range(len(shape))))


def positions(*shape):
    return dataclasses.replace(ids(*shape), bad_dtypes=NOT_INTEGERS[2:])


def choice(good):
    return Value(good, ("neox", good.upper(), good + " ", ""))


def float_bits(value):
    return int(np.float64(value).view(np.int64))


def bits(good, *bad):
    return Value(float_bits(good), tuple(map(float_bits, (*bad, *NOT_FINITE))))


def registered(op, inputs, attributes):
    def call(**arguments):
        return call_by_name(op, [arguments.pop(name) for name in inputs], arguments)

    return call, inputs | attributes


def cached(b, s, h, d):
    """The tensors of append_kv."""
    k = dataclasses.replace(operand(b, s, 1, d), required=True)
    cache = Array((2, 3, 1, d), bad_ranks=(0, 1, 3, 5), fixed=(0, 1, 2, 3), required=True)
    slots = dataclasses.replace(ids(b, s), required=True, is_distinct=True)
    q = lead(b, s, h, d, bad_dtypes=(*NOT_FLOATS, "float64"))
    v = dataclasses.replace(k, fixed=(0, 1))
    return {"q": q, "k": k, "v": v, "k_cache": cache, "v_cache": cache, "slots": slots}


def latent(b, s, h, d):
    """The tensors of split_mla_kv."""
    table = Array((s, d), bad_ranks=(0, 1, 5), fixed=(0, 1), required=True)
    kv = lead(b, s, h, d, bad_dtypes=(*NOT_FLOATS, "float64"), fixed=())
    k_rope = dataclasses.replace(operand(b, s, 1, d), fixed=(0, 1, 2), required=True)
    return {"kv": kv, "k_rope": k_rope, "cos": table, "sin": table}


def public_calls(b, s, h, d):
    """By name: a function, and its arguments."""
    q, k, layer = lead(b, s, h, d), operand(b, s, 1, d), library.RotaryEmbedding(d)
    narrow, flag = (*NOT_FLOATS, "float64"), Value(False, NOT_FLAGS)
    table, weight = Array((s, d), bad_ranks=(0, 1, 3, 5)), Array((d,), bad_ranks=(0, 2, 6))
    scale = Value(1.0, (*NOT_NUMBERS, *NOT_FINITE, 1e39))
    norm = {"eps": Value(1e-6, (*NOT_NUMBERS, *NOT_FINITE, -1e-9)), "scale": scale}
    norm["out_dtype"] = Value(None, ("int8", "float64", 3, ""))
    qk_norm = {"q_weight": weight, "k_weight": weight, "eps": norm["eps"], "weight_offset": scale}
    by_layer = {"q": q, "k": k, "positions": ids(b, s)}
    by_layer["positions"] = dataclasses.replace(positions(b, s), bad_ranks=(3, 4, 6))
    by_layer["seq_len"] = Value(None, ("2", 2.5, True, -1, 2**70))
    broadcast = Array((b, s, d), bad_ranks=(0, 4, 6), fixed=(0, 1, 2), required=True)
    trailing = Array((1, s, 1, d), bad_ranks=(0, 1, 2, 3, 5), fixed=(1, 3), required=True)
    t = {"t": lead(s, b, h, d, fixed=()), "transpose_output_memory": flag}
    angles = Array((s, 1, 1, d), bad_ranks=(0, 1, 2, 3, 5), fixed=(2, 3), required=True)

    def count(good, *bad):
        return Value(good, (*NOT_COUNTS, *bad))

    return {
        "drop-in": (
            library.fused_rotary_position_embedding,
            {"q": q, "k": k, "v": k, "sin": table, "cos": table, "position_ids": ids(b, s)}
            | dict.fromkeys(["use_neox_rotary_style", "time_major"], Value(False, NOT_FLAGS[1:]))
            | {"rotary_emb_base": Value(1e4, (*NOT_NUMBERS, *NOT_FINITE, 0, -2.0))},
        ),
        "apply_rotary_pos_emb": (
            library.apply_rotary_pos_emb,
            {"q": dataclasses.replace(q, bad_ranks=(0, 1, 2, 5, 7)), "k": k}
            | {"cos": broadcast, "sin": broadcast, "pairing": choice("adjacent_to_half")}
            | {"unsqueeze_dim": Value(2, ("2", 2.5, True, 3, -1, -5, 2**70))}
            | {"per_pair": Value(None, NOT_FLAGS[1:]), "inverse": flag}
            | {"rotary_start": count(0, 2, d + 1)},
        ),
        "fused_partial_rope": (
            library.fused_partial_rope,
            {"x": lead(b, s, h, d, fixed=(1,)), "cos": trailing, "sin": trailing},
        ),
        "layer": (layer, by_layer | {"inverse": flag}),
        "layer with weights": (layer, by_layer | qk_norm),
        "append_kv": (
            paddle.no_grad()(layer.append_kv),
            by_layer | cached(b, s, h, d) | qk_norm | {"k_scale": scale, "v_scale": scale},
        ),
        "split_mla_kv": (
            library.split_mla_kv,
            latent(b, s, h, d) | {"nope_dim": count(1, d + 1), "pairing": choice("half")},
        ),
        "rotate_": (layer.rotate_, by_layer | {"inverse": flag}),
        "split_qkv": (
            layer.split_qkv,
            {"qkv": lead(b, s, (h + 2) * d, bad_dtypes=narrow), "positions": by_layer["positions"]}
            | {"num_heads": count(h, 0, h + 1), "num_kv_heads": count(1, 0, 2), **norm}
            | {"q_weight": weight, "k_weight": weight, "packing": choice("grouped")}
            | {"weight_offset": scale},
        ),
        "rms_norm_rope": (
            library.rms_norm_rope,
            {"x": Array((b, s, d), bad_dtypes=narrow, required=True), "weight": weight, **norm}
            | dict.fromkeys(["cos", "sin"], Array((s, d), fixed=(0, 1), required=True))
            | {"pairing": choice("half")},
        ),
        "masked_softmax_dropout": (
            library.masked_softmax_dropout,
            {"scores": lead(b, h, s, d, bad_dtypes=narrow), "causal": flag, "training": flag}
            | {"mask": Array((b, h, s, d), "bool", ("int32", "uint8", "float64"), (0, 1, 3, 5))}
            | {"p": Value(0.1, (*NOT_NUMBERS, *NOT_FINITE, -0.1, 1.01)), "scale": scale},
        ),
        "apex": (library.apex.fused_apply_rotary_pos_emb, t | {"freqs": angles}),
        "apex cached": (
            library.apex.fused_apply_rotary_pos_emb_cached,
            t | {"cos_": angles, "sin_": angles},
        ),
        "packed_positions": (
            library.packed_positions,
            {"cu_seqlens": Array((b,), "int32", NOT_INTEGERS, (0, 2, 5), (), required=True)}
            | {"num_tokens": count(s)},
        ),
        "zigzag_positions": (
            library.zigzag_positions,
            {"seq_len": count(2 * h * s, 2 * h * s + 1), "world_size": count(h, 0)}
            | {"rank": Value(0, (*NOT_COUNTS[1:], h))},
        ),
    }


def op_calls(b, s, h, d):
    """Like public_calls, for the ops themselves, with the arguments in each op's order."""
    q, absent, one = lead(b, s, h, d), Value(None), Value(False)
    k = dataclasses.replace(operand(b, s, 1, d), required=True)
    narrow, table = (*NOT_FLOATS, "float64"), Array((s, d), bad_ranks=(0, 1, 3, 5))
    frequencies = Array((1, d // 2), "float64", (*NOT_FLOATS, "float32"), (0, 1, 3, 6))
    rotation = {
        "layout": choice("bshd"),
        "pairing": choice("half"),
        "rotary_start": Value(0, (-1, -(2**31), d + 1, 2**31 - 1)),
        "rotary_dim": Value(d, (-2, -(2**31), 1, d + 2, 2**31 - 2)),
        "offset": Value(0, (2**53 + 1, 2**63 - 1, -(2**63))),
        "base_bits": bits(1e4, 0.0, -1.0),
        "amplitude_bits": bits(1.0),
    }
    norm = {"eps": Value(0.5, (*NOT_FINITE, -1.0)), "scale": Value(1.0, NOT_FINITE)}
    norm["out_dtype"] = Value("", ("int8", "float32"))
    weight = Array((d,), bad_ranks=(0, 2, 6), required=True)
    angles = dict.fromkeys(["cos", "sin", "radians", "frequencies"], absent)
    calls = {}
    for op, source in [
        ("q", {"radians": table}),
        ("qk", {"cos": table, "sin": table}),
        ("qkv", {"frequencies": frequencies}),
        ("layer_q", {"frequencies": frequencies}),
        ("layer_qk", {}),
        ("layer_q_inplace", {}),
        ("layer_qk_inplace", {}),
    ]:
        operands = dict(zip(re.search("qk?v?", op)[0], (q, k, k), strict=False))
        if op == "q":  # With no k to differ from, a wider head is valid.
            operands["q"] = lead(b, s, h, d, fixed=())
        inputs = (
            operands
            | angles
            | source
            | {"position_ids": (positions if "layer" in op else ids)(b, s)}
        )
        last = {"transposed": one}
        last |= (
            {"head_dim": Value(d, (-2, d - 2, d + 2))} if "layer" in op else {"heads": Value([0])}
        )
        calls[f"fused_rope_{op}"] = inputs, rotation | last

    broadcast = Array((b, s, d), bad_ranks=(0, 4, 6), fixed=(0, 1, 2), required=True)
    for op in ("q", "qk", "q_learned", "qk_learned"):
        operands = {"q": dataclasses.replace(q, bad_ranks=(0, 1, 2, 5, 7), fixed=(0, 1))}
        calls[f"fused_rope_apply_{op}"] = (
            operands | ({"k": k} if "k" in op else {}) | {"cos": broadcast, "sin": broadcast},
            {"unsqueezes": Value(True), "unsqueeze_dim": Value(2, (3, -1, -5, -(2**31)))}
            | {"pairing": choice("half"), "per_pair": one}
            | {"rotary_start": Value(0, (-2, 2, 2**31 - 1)), "inverse": one, "transposed": one},
        )

    offset = {"weight_offset": norm["scale"]}
    for family in ("layer", "apply"):
        for operands, normalised in [("q", "q"), ("qk", "k"), ("qk", "qk")]:
            inputs, attributes = calls[f"fused_rope_{family}_{operands}"]
            calls[f"fused_rope_{family}_{operands}_norm_{len(normalised)}"] = (
                {part: inputs[part] for part in operands}
                | {f"{part}_weight": weight for part in normalised}
                | inputs,
                {"normalised": Value(normalised, ("v", "kq", "qkv")), "eps": norm["eps"]}
                | offset
                | attributes,
            )
    calls["fused_rope_split_mla_kv"] = (
        latent(b, s, h, d),
        {"nope_dim": Value(1, (-1, d + 1)), "pairing": choice("half"), "transposed": one},
    )
    calls["fused_rope_append_kv"] = (
        cached(b, s, h, d)
        | {"q_weight": dataclasses.replace(weight, required=False), "k_weight": absent}
        | {"frequencies": frequencies, "position_ids": positions(b, s)},
        rotation
        | {"head_dim": Value(d, (-2, d + 2)), "eps": norm["eps"], **offset}
        | {"k_scale": norm["scale"], "v_scale": norm["scale"], "float8": Value("")},
    )

    def count(good):
        return Value(good, (0, -1, -(2**31), 2**31 - 1, good + 2))

    for normalised in ("", "k", "qk"):
        calls[f"fused_rope_split_qkv_{len(normalised)}"] = (
            {"qkv": lead(b, s, (h + 2) * d, bad_dtypes=narrow)}
            | {f"{part}_weight": weight for part in normalised}
            | {"frequencies": frequencies, "position_ids": positions(b, s)},
            norm
            | {"packing": choice("concat"), "normalised": Value(normalised, ("v", "kq", "qkv"))}
            | {"num_heads": count(h), "num_kv_heads": count(1), "head_dim": count(d), **rotation},
        )
    for weights in (1, 2):
        inputs, attributes = calls[f"fused_rope_split_qkv_{weights}"]
        calls[f"fused_rope_split_qkv_offset_{weights}"] = inputs, attributes | offset
    for weights in ({}, {"weight": weight}):
        calls[f"fused_rms_norm_rope_{len(weights)}"] = (
            {"x": Array((b, s, d), bad_dtypes=narrow, required=True), **weights}
            | dict.fromkeys(["cos", "sin"], Array((s, d), fixed=(0, 1), required=True)),
            norm | {"pairing": choice("half")},
        )
    vector = functools.partial(Array, dtype="int64", bad_dtypes=NOT_INTEGERS, bad_ranks=(0, 2, 6))
    for kind in ("masked", "biased"):
        mask = Array((b, d), "float32", ("int32", "float64"), (0, 1, 3, 6), (0, 1))
        calls[f"fused_{kind}_softmax_dropout"] = (
            {"scores": lead(b, h, s, d, bad_dtypes=narrow), "mask": mask}
            | {"batch_ids": vector((b,)), "head_ids": vector((h,)), "later_queries": vector((s,))},
            {"p_bits": bits(0.1, -0.1, 1.5), "scale": norm["scale"], "causal": one}
            | {"is_test": one, "site": Value(0)},
        )
    bounds = Array((b,), "int32", NOT_INTEGERS, (0, 2, 6), (), required=True)
    carrier = Array((s, 0), bad_dtypes=(), bad_ranks=(0,), fixed=())
    calls["fused_rope_packed_positions"] = {"cu_seqlens": bounds, "tokens": carrier}, {}
    calls["fused_rope_constant"] = (
        {"beside": Array((b, s, h, d), bad_dtypes=(), bad_ranks=(), fixed=(), required=True)},
        {"rows": Value(b, (0, -1, b + 7)), "hex": Value("3f" * 8 * b, ("", "3f", "x" * 16 * b))}
        | {"read_only": one},
    )
    return {op: registered(op, *arguments) for op, arguments in calls.items()}
