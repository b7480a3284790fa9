"""Prints the table in docs/sharding.md, by asking our rule and the built-in's."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed.auto_parallel.static.dist_attribute import DistTensorSpec, TensorDistAttr

import fused_rope_paddle  # noqa: F401  Registers the rule.

DIMS = ("batch", "sequence", "heads", "head_dim")
Q, K = [2, 4096, 32, 128], [2, 4096, 8, 128]
# Table rows, and whether there are ids.
CALLS = {
    "tables, one row per token": (4096, False),
    "longer tables": (8192, False),
    "tables and ids": (8192, True),
    "base": (0, False),
    "base and ids": (0, True),
}


def spec(shape: list[int], sharded: str | None = None) -> Any:
    attr = TensorDistAttr()
    attr.process_mesh = paddle.distributed.ProcessMesh([0, 1])
    attr.dims_mapping = [0 if dim == sharded else -1 for dim in DIMS[: len(shape)]]
    return DistTensorSpec(shape, attr)


def outcome(rule: str, sharded: str, *arguments: Any) -> str:
    try:
        _, outputs = paddle.base.core.get_phi_spmd_rule(rule).infer_forward(*arguments)
    except ValueError:
        return "refuses | "
    mapping = outputs[0].dims_mapping
    placed = DIMS[mapping.index(0)] if 0 in mapping else "replicated"
    return f"{placed} | {'none' if placed == sharded else 'gathers q and k'}"


def row(sharded: str, call: str) -> str:
    rows, has_ids = CALLS[call]
    q, k, ids = spec(Q, sharded), spec(K, sharded), spec(Q[:2])
    table = spec([rows, Q[3]]) if rows else None

    absent = spec([0] * 5)
    positions = ids if has_ids else absent if rows == Q[1] else spec([Q[1]])  # As Python adds them.
    angles = (table or absent, table or absent, absent, absent, positions)
    ours = outcome("fused_rope_qk", sharded, q, k, *angles, "bshd")

    absent = DistTensorSpec()
    others = (absent, table or absent, table or absent, ids if has_ids else absent)
    theirs = outcome("fused_rotary_position_embedding", sharded, q, k, *others, True, False, 1e4)
    return f"| {sharded} | {call} | {ours} | {theirs} |"


def table() -> str:
    lines = [
        "| q and k sharded by | Call | Our output | Traffic | Built-in's output | Traffic |",
        "|---|---|---|---|---|---|",
        *(row("sequence", call) for call in CALLS),
        *(row(dim, "tables and ids") for dim in DIMS if dim != "sequence"),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
