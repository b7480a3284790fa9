"""Checks and times one rotation, through the public API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from benchmarks import gpu
from benchmarks.backward import prepare_backward, time_backward
from benchmarks.results import Row
from benchmarks.rope_cases import DROP_IN_SOURCES, Case
from fused_rope_paddle import RotaryEmbedding, fused_rotary_position_embedding, packed_positions
from tests.support import oracle

Floats = NDArray[np.float64]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
OFFSET = 1000
TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}
FAST_TRIGONOMETRY = 1e-2  # What peers lose who compute far angles in float32.


class Problem:
    """A case's inputs, several sets of them, and what must come out."""

    def __init__(self, case: Case) -> None:
        self.case, self.sets = case, gpu.input_sets(case.traffic)
        self.batch, self.seq = case.shape[:2]
        if case.layout == "thd":
            self.batch, self.seq = 1, self.batch * self.seq
        start, width = case.start_and_width
        self.layer = RotaryEmbedding(
            case.shape.head_dim,
            pairing=case.pairing,
            rotary_start=start,
            rotary_dim=width,
            scaling=YARN if case.source == "yarn" else None,
            axes=[i % 3 for i in range(width // 2)] if case.source == "axes" else None,
            layout=case.layout,
        )
        self.ids, self.positions = self._make_positions()
        self.tables = [(None, None)] * self.sets
        if "tables" in case.source:
            angles = oracle.per_element(self.pair_angles(np.arange(self.seq)), case.pairing)
            tables = [f(angles).astype(gpu.DTYPES[case.table_dtype]) for f in (np.cos, np.sin)]
            self.tables = [
                (gpu.upload(tables[0], case.table_dtype), gpu.upload(tables[1], case.table_dtype))
                for _ in range(self.sets)
            ]
        self.operands = [self._make_operands() for _ in range(self.sets)]

    def pair_angles(self, positions: NDArray[Any]) -> Floats:
        return np.outer(positions, self.layer.frequencies)

    def rotate(self, i: int, q: Tensor, k: Tensor) -> Sequence[Tensor]:
        case = self.case
        if case.source not in DROP_IN_SOURCES:
            return (self.layer.rotate_ if case.in_place else self.layer)(q, k, self.positions)
        cos, sin = self.tables[i % self.sets]
        adjacent = case.pairing == "adjacent"
        return fused_rotary_position_embedding(q, k, None, sin, cos, self.positions, adjacent)[:2]

    def step(self, i: int) -> Sequence[Tensor]:
        return self.rotate(i, *self.operands[i % self.sets])

    def check(
        self,
        name: str,
        inputs: Sequence[Any],
        run: Callable[[], Sequence[Any]],
        backward: bool = False,
    ) -> None:
        """Compares some tokens of what `run` makes of `inputs`, be they Paddle's or PyTorch's."""
        rng = np.random.default_rng(0)
        tokens = [(int(rng.integers(self.batch)), int(rng.integers(self.seq))) for _ in range(6)]
        tokens.append((self.batch - 1, self.seq - 1))
        before = [self._read(x, tokens) for x in inputs]
        ids = np.array([self.ids[:, b, s] for b, s in tokens])
        angles = ids[:, list(self.layer.axes or [0])] * self.layer.frequencies
        start = self.case.start_and_width[0]
        rotation = oracle.Rotation.by_angles(angles, self.case.pairing, start, self.layer.amplitude)
        is_peer = name not in ("forward", "backward")
        for x, out in zip(before, run(), strict=True):
            expected = rotation.backward(x) if backward else rotation.forward(x)
            error = np.abs(self._read(out, tokens) - expected).max()
            if not error <= TOLERANCE[self.case.dtype] + FAST_TRIGONOMETRY * is_peer:
                raise AssertionError(f"{name} is off by {error} on {self.case}")

    def _read(self, x: Any, tokens: Sequence[tuple[int, int]]) -> Floats:
        layout = self.case.layout.replace("t", "s")
        strides = dict(zip(layout, x.strides if isinstance(x, Tensor) else x.stride(), strict=True))
        heads, dtype = x.shape[layout.index("h")], self.case.dtype
        offsets = [b * strides.get("b", 0) + s * strides["s"] for b, s in tokens]
        addresses = [x.data_ptr() + offset * gpu.item_bytes(dtype) for offset in offsets]
        return np.stack(
            [gpu.read_rows(at, heads, x.shape[-1], strides["h"], dtype) for at in addresses]
        )

    def _make_positions(self) -> tuple[NDArray[np.int64], int | Tensor | None]:
        """Every token's ids as [axes, batch, seq], and the argument that says so."""
        source, rng = self.case.source, np.random.default_rng(0)
        ids = np.broadcast_to(np.arange(self.seq), (1, self.batch, self.seq))
        if source == "offset":
            return ids + OFFSET, OFFSET
        if source == "axes":
            ids = rng.integers(0, self.seq, (3, self.batch, self.seq))
            return ids, paddle.to_tensor(ids)
        if source.endswith("ids"):
            return ids, paddle.to_tensor(np.array(ids[0]))
        if "sequence" in source:
            starts = rng.choice(np.arange(1, self.seq), int(source.split()[0]) - 1, replace=False)
            bounds = np.r_[0, np.sort(starts), self.seq]
            ids = ids - np.repeat(bounds[:-1], np.diff(bounds))
            return ids, packed_positions(paddle.to_tensor(bounds), self.seq)
        return ids, None

    def _make_operands(self) -> list[Tensor]:
        case = self.case
        _, _, q_heads, k_heads, head_dim = case.shape

        def make(layout: str, heads: int) -> Tensor:
            extents = {"b": self.batch, "s": self.seq, "t": self.seq, "h": heads, "d": head_dim}
            return gpu.random([extents[dim] for dim in layout], case.dtype)

        if case.view == "packed":
            packed = make("bshd", q_heads + 2 * k_heads)
            return [packed[:, :, :q_heads], packed[:, :, q_heads : q_heads + k_heads]]
        if case.view == "transposed":
            return [make("bshd", heads).transpose([0, 2, 1, 3]) for heads in (q_heads, k_heads)]
        return [make(case.layout, heads) for heads in (q_heads, k_heads)]


def measure(problem: Problem) -> Row:
    case = problem.case
    count = gpu.launches(case.traffic)
    problem.check("forward", problem.operands[0], lambda: problem.step(0))
    forward = gpu.time_steps(problem.step, case.traffic)
    row = Row(case.group, str(case.shape), case.variant, forward, gpu.time_copy(case.traffic))
    row.call = gpu.time_calls(problem.step, count, paddle.device.cuda.synchronize)
    if case.traffic != case.operand_traffic:
        row.bare_copy = gpu.time_copy(case.operand_traffic)
    if not case.in_place:
        # The operands serve as the gradients too.
        sets = problem.operands
        once = prepare_backward(problem.rotate, sets[:1], sets[:1])
        problem.check("backward", sets[0], once, backward=True)
        row.backward = time_backward(problem.rotate, sets, sets, case.traffic)
    return row
