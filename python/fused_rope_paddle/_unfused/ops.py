"""Hands each op's inputs and attributes to the formulas, as custom_ops/ops/ does to the kernels.

Inputs and attributes have the names that saved programs hold, which never change.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._compat.amp import without_amp
from .._compat.registry import native
from .._compat.to_static import extent
from . import angles, checks, formulas
from .tensors import (
    Extent,
    as_declared,
    count,
    cut,
    nan_unless,
    numbers,
    shape_of,
    times,
    widened,
    without_gradient,
)

_FLOAT8_MAX = 448.0
_TRAILING = -1  # As rotary_start: the window ends with the head.


class Call(SimpleNamespace):
    """An op's inputs and attributes, by name. `operands` are the inputs that have an output."""

    def normalised_operands(self, heads_dim: int) -> list[Tensor]:
        results = list(self.operands)
        for i, part in enumerate(getattr(self, "normalised", "")):
            weight = getattr(self, f"weight{i}") + getattr(self, "weight_offset", 0.0)
            at = "qk".index(part)
            results[at] = formulas.rms_norm(results[at], weight, self.eps, heads_dim)
        return results


def run(
    schema: native.Schema, inputs: Sequence[Tensor | None], stored: dict[str, Any]
) -> list[Tensor]:
    """The outputs of an op whose inputs have been checked. `stored` are its attributes."""
    formula, first, variables = formula_of(schema.name), inputs[0], len(schema.variables)
    assert first is not None
    with without_amp():
        given = [x if x is None else widened(x) for x in inputs]
        given[:variables] = [x if x is None else as_declared(x) for x in given[:variables]]
        given[variables:] = [x if x is None else without_gradient(x) for x in given[variables:]]
        names = [name.removesuffix("@OPTIONAL") for name in schema.variables + schema.constants]
        call = Call(**dict(zip(names, given, strict=True)), operands=given[: len(schema.outputs)])
        for name, value in stored.items():
            is_double = name.endswith("_bits")
            value = float(np.int64(value).view(np.float64)) if is_double else value
            setattr(call, name.removesuffix("_bits"), value)
        outputs = formula(call)
        if stored.get("out_dtype"):
            return [x.clip(-_FLOAT8_MAX, _FLOAT8_MAX).astype(call.out_dtype) for x in outputs]
        return [x.astype(first.dtype) for x in outputs] if variables else outputs


def _by_positions(op: Call) -> list[Tensor]:
    """rotate.cc"""
    q = op.operands[0]
    start = op.rotary_start
    if head_dim := getattr(op, "head_dim", 0):  # A layer's input may be its window alone.
        is_whole, is_window = extent(q, -1) == head_dim, extent(q, -1) == op.rotary_dim
        start = extent(q, -1) // head_dim * start  # 0 for the window, which is narrower.
        fits = is_whole | is_window if op.rotary_start else is_whole
        op.operands = [nan_unless(fits, x) for x in op.operands]
    return _rotated(op, op.normalised_operands(op.layout.index("h")), start)


def _rotated(op: Call, operands: list[Tensor], start: Extent) -> list[Tensor]:
    q = operands[0]
    seq = extent(q, op.layout.replace("t", "s").index("s"))
    ids = count(seq, q) if op.position_ids is None else op.position_ids
    ids = ids.reshape([*[1] * (3 - ids.ndim), *shape_of(ids)[:-1], seq])  # [axes, batch, seq]
    given = [x for name in ("cos", "sin", "radians") if (x := vars(op).get(name)) is not None]
    if given:
        ids = ids.astype("int64")  # No caller gives tables an offset.
        checks.require_rows(ids, given[0])
        tables = [angles.looked_up(x, angles.in_layout(ids, op.layout), op.layout) for x in given]
        cos, sin = tables if len(tables) == 2 else angles.cos_and_sin(tables[0], q)
    else:
        frequencies = op.frequencies
        if frequencies is None:
            frequencies = angles.of_base(op.base, op.rotary_dim or extent(q, -1) - start, q)
        radians = angles.radians_at(angles.in_layout(ids, op.layout), op.offset, frequencies)
        cos, sin = angles.cos_and_sin(radians, q)
        sign = -1 if getattr(op, "transposed", False) else 1
        cos, sin = times(cos, op.amplitude), times(sin, sign * op.amplitude)
    return [formulas.rotate(x, cos, sin, op.pairing, start, per_pair=not given) for x in operands]


def _by_tables(op: Call) -> list[Tensor]:
    """apply.cc"""
    q, k, cos, sin = op.operands[0], op.operands[-1], op.cos, times(op.sin, -1 if op.inverse else 1)
    pairing, _, refuses_ambiguity = op.pairing.partition(",")
    start = extent(q, -1) - extent(cos, -1) if op.rotary_start == _TRAILING else op.rotary_start
    if refuses_ambiguity:
        cos = nan_unless(2 * extent(cos, -1) != extent(q, -1) - start, cos)
    if op.unsqueezes:  # Not unsqueeze, which the predictor loses after a float64 product.
        shape = shape_of(cos)
        shape.insert(op.unsqueeze_dim % (cos.ndim + 1), 1)
        cos, sin = cos.reshape(shape), sin.reshape(shape)

    # The heads are where q and k differ, else where the tables were unsqueezed, else in the last
    # dimension that shares the tables.
    dims, rows = range(q.ndim - 1), [1] * (q.ndim - cos.ndim) + list(cos.shape)
    heads = [i for i in dims if 0 <= q.shape[i] != k.shape[i] >= 0]
    heads += [op.unsqueeze_dim % cos.ndim + q.ndim - cos.ndim] * op.unsqueezes
    heads += [i for i in reversed(dims) if rows[i] == 1 and q.shape[i] != 1]
    heads += [i for i in dims if rows[i] == 1]
    operands = op.normalised_operands(heads[0]) if heads else op.operands
    return [formulas.rotate(x, cos, sin, pairing, start, op.per_pair) for x in operands]


def _rms_norm_rope(op: Call) -> list[Tensor]:
    x = formulas.rms_norm(op.x, getattr(op, "weight0", None), op.eps)
    pairing, _, refuses_ambiguity = op.pairing.partition(",")
    cos = nan_unless(extent(op.cos, -1) == extent(x, -1), op.cos)
    if refuses_ambiguity and x.ndim >= 4 and cos.ndim == 2:
        cos = nan_unless(extent(cos, 0) <= 1, cos)
    return [formulas.rotate(x, cos, op.sin, pairing) * op.scale]


def _split_qkv(op: Call) -> list[Tensor]:
    tokens, heads = shape_of(op.qkv)[:-1], (op.num_heads, op.num_kv_heads, op.num_kv_heads)
    groups = 1 if op.packing == "concat" else op.num_kv_heads
    qkv = op.qkv.reshape([*tokens, groups, sum(heads) // groups * op.head_dim])
    parts = paddle.split(qkv, [n // groups * op.head_dim for n in heads], -1)
    parts = [x.reshape([*tokens, n, op.head_dim]) for x, n in zip(parts, heads, strict=True)]
    op.operands = [x.transpose([0, 2, 1, 3]) if op.layout == "bhsd" else x for x in parts]
    q, k, v = op.normalised_operands(op.layout.index("h"))
    return [x * op.scale for x in (*_rotated(op, [q, k], op.rotary_start), v)]


def _split_mla_kv(op: Call) -> list[Tensor]:
    batch, seq, heads, width = shape_of(op.kv)
    k_rope = op.k_rope.reshape([batch, seq, 1, extent(op.k_rope, -1)])
    rows = [1 if op.cos.ndim == 2 else extent(op.cos, 0), seq, 1, extent(k_rope, -1)]
    k_rope = formulas.rotate(k_rope, op.cos.reshape(rows), op.sin.reshape(rows), op.pairing)
    k_rope = k_rope.expand([batch, seq, heads, extent(k_rope, -1)])
    k = paddle.concat([cut(op.kv, 0, op.nope_dim), k_rope], -1) if op.nope_dim else k_rope
    return [k, cut(op.kv, op.nope_dim, width) * 1.0]  # A copy, not a view of kv.


def _softmax(op: Call) -> list[Tensor]:
    mask = op.mask.unsqueeze([1, 2]) if op.mask is not None and op.mask.ndim == 2 else op.mask
    out = formulas.softmax(op.scores, mask, op.scale, op.causal)
    return [out if op.is_test or op.p == 0 else paddle.nn.functional.dropout(out, op.p)]


def _packed_positions(op: Call) -> list[Tensor]:
    checks.require_bounds(op.cu_seqlens, op.tokens.shape[0])
    return [formulas.packed_positions(op.cu_seqlens.astype("int64"), extent(op.tokens, 0))]


def _constant(op: Call) -> list[Tensor]:
    values = np.frombuffer(bytes.fromhex(op.hex), ">f8").reshape(op.rows, -1)
    return [numbers(values, op.operands[0])]


_FORMULAS: dict[str, Callable[[Call], list[Tensor]]] = {
    r"fused_rope_(layer_)?(q|qk|qkv)(_norm_\d)?": _by_positions,
    r"fused_rope_apply_(q|qk)(_learned|_norm_\d)?": _by_tables,
    r"fused_rms_norm_rope_\d": _rms_norm_rope,
    r"fused_rope_split_qkv_(offset_)?\d": _split_qkv,
    r"fused_rope_split_mla_kv": _split_mla_kv,
    r"fused_(masked|biased)_softmax_dropout": _softmax,
    r"fused_rope_packed_positions": _packed_positions,
    r"fused_rope_constant": _constant,
}


def formula_of(op: str) -> Callable[[Call], list[Tensor]]:
    for pattern, formula in _FORMULAS.items():
        if re.fullmatch(pattern, op):
            return formula
    if not op.endswith("_inplace") and "append_kv" not in op:
        raise KeyError(f"{op} has no entry in _FORMULAS")
    name = "rotate_" if op.endswith("_inplace") else op.removeprefix("fused_rope_")
    raise NotImplementedError(
        f"{name} cannot run inside unfused(), which has no ops that write in place. "
        "Call the layer instead, and store its results yourself."
    )
