"""How the fused op serves one form of call: with the call's tables, or ones it asks for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._arguments import dtype_name
from .._compat.amp import without_amp
from .._compat.constants import from_numpy
from .._ops.apply import apply_op, are_learned
from .._ops.constant import constant
from .._ops.dispatch import Op
from .trials import cast, wide

Tables = list[tuple[Tensor, Tensor]]  # cos and sin for each part.


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float


Norms = Mapping[int, Norm]  # By the index of the tensor that each is for.


@dataclass(frozen=True)
class Part:
    """One result, and the tensor that it is the rotation of."""

    index: int  # Among the call's tensors.
    start: int  # Where in a head the window starts.
    width: int
    dtype: str = ""  # The result's, if it is not the data's.
    strides: tuple[int, ...] = ()  # The result's, if it is not contiguous.


@dataclass
class Recipe:
    parts: list[Part]
    pairing: str
    # If cos and sin are arguments: their indices among the tensors, and the op's other options.
    tables: tuple[int, int] | None = None
    unsqueeze_dim: int | None = None
    per_pair: bool = False
    inverse: bool = False
    prepares_tables: bool = False  # They have more columns, or another dtype, than the op takes.
    # Otherwise, how to ask the function for them: see `probes`.
    heads_dim: int = 0
    asks_in_float32: bool = True
    changes_state: bool = False

    container: Any = None  # tuple or list, unless the function returns a lone tensor.
    gaps: Sequence[int] = ()  # Where that holds None.
    reorders: bool = False  # Some result's order in memory differs from its input's.
    _ops: dict[object, Op] = field(default_factory=dict, init=False)
    _masks: dict[object, list[Tensor]] = field(default_factory=dict, init=False)

    def own_tables(self, tensors: Sequence[Tensor]) -> Tables:
        assert self.tables
        pair = tensors[self.tables[0]], tensors[self.tables[1]]
        if self.prepares_tables:
            part = self.parts[0]
            dtype = part.dtype or dtype_name(tensors[part.index].dtype)
            with without_amp():
                cos, sin = (x[..., : part.width // (1 + self.per_pair)] for x in pair)
                fits = dtype_name(cos.dtype) == dtype_name(sin.dtype) == dtype
                pair = (cos, sin) if fits else (cast(cos, wide(dtype)), cast(sin, wide(dtype)))
        return [pair]

    def probes(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors, with two heads in place of each part's data.

        One has 1 in the first element of each pair, the other in the second. A rotation is linear
        and treats all heads alike, so its results for those hold cos and sin for every token.
        """
        tensors = list(tensors)
        for part in self.parts:
            x = tensors[part.index]
            dtype, x = dtype_name(x.dtype), x.detach() if paddle.in_dynamic_mode() else x
            ones = self._masks_for(part, x, wide(dtype))[0]
            one_head = paddle.slice(x, [self.heads_dim], [0], [1])
            probe = paddle.zeros_like(one_head, ones.dtype) + ones
            tensors[part.index] = probe if self.asks_in_float32 else cast(probe, dtype)
        return tensors

    def tables_in(self, answers: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tables:
        tables = []
        for part, y in zip(self.parts, answers, strict=True):
            x = tensors[part.index]
            dtype = wide(part.dtype or dtype_name(x.dtype))
            y = y if part.width == x.shape[-1] else y[..., part.start : part.start + part.width]
            y, masks = cast(y, dtype), self._masks_for(part, x, dtype)[1:]
            cos, sin = ((y * mask).sum(self.heads_dim, keepdim=True) for mask in masks)
            tables.append((cos, sin))
        return tables

    def _masks_for(self, part: Part, x: Tensor, dtype: str) -> list[Tensor]:
        """The two heads, and the weights by which their results add up to cos and to sin."""
        is_eager = paddle.in_dynamic_mode()
        if (key := (part, dtype, is_eager and str(x.place))) in self._masks:
            return self._masks[key]
        columns = np.arange(part.width)
        low, even = columns < part.width // 2, columns % 2 == 0
        reads = low if self.pairing == "half" else even  # Where a pair's first element is read,
        first = 1.0 * (even if self.pairing == "adjacent" else low)  # and where it is written.
        after = x.shape[-1] - part.start - part.width
        ones = np.pad([reads, ~reads], [(0, 0), (part.start, after)])
        arrays = [np.array(y, np.float64) for y in (ones, [first, 1 - first], [1 - first, -first])]
        shape = [2, *[1] * (x.ndim - 2 - self.heads_dim), -1]
        if not is_eager:
            return [cast(constant(y, x, read_only=False), dtype).reshape(shape) for y in arrays]
        self._masks[key] = [from_numpy(y.astype(dtype).reshape(shape), x.place) for y in arrays]
        return self._masks[key]

    def takes(self, norms: Norms, tensors: Sequence[Tensor], tables: Tables) -> bool:
        """Whether the op can apply these norms too."""
        table, dims = tables[0][0], tensors[self.parts[0].index].ndim - 1
        shares = self.unsqueeze_dim is not None or table.ndim <= dims or 1 in table.shape[:-1]
        return (
            shares
            and norms.keys() <= {part.index for part in self.parts if not part.dtype}
            and len({norm[1:] for norm in norms.values()}) == 1
            and not any(are_learned(*pair) for pair in tables)
        )

    def rotate(
        self, tensors: Sequence[Tensor], tables: Tables, norms: Norms, keeps_order: bool
    ) -> list[Tensor]:
        """Parts that have the same tables are one launch."""
        groups = [self.parts] if len(tables) == 1 else [[part] for part in self.parts]
        outputs: list[Tensor] = []
        for i, (parts, pair) in enumerate(zip(groups, tables, strict=True)):
            inputs = [
                tensors[x.index].astype(x.dtype) if x.dtype else tensors[x.index] for x in parts
            ]
            normalised, eps, offset = "", 0.0, 0.0
            for name, part in zip("qk", parts, strict=False) if norms else ():
                if part.index in norms:
                    weight, eps, offset = norms[part.index]
                    inputs, normalised = [*inputs, weight], normalised + name
            op = self._op(i, are_learned(*pair), keeps_order, normalised, eps, offset)
            outputs += op(*inputs, *pair)
        return outputs

    @functools.cached_property
    def shortcut(self) -> Callable[[list[Tensor]], Any] | None:
        """Serves a call with the least work on the host, if it needs nothing but the op."""
        if not self.tables or self.prepares_tables or self.reorders or self.parts[0].dtype:
            return None
        (cos, sin), data = self.tables, [part.index for part in self.parts]
        pick, ops = itemgetter(*data, cos, sin), [self._op(0, x, False, "", 0, 0) for x in (0, 1)]

        def serve(tensors: list[Tensor]) -> Any:
            if tensors[cos].stop_gradient and tensors[sin].stop_gradient:
                return self.packed(ops[0](*pick(tensors)))
            return self.packed(ops[are_learned(tensors[cos], tensors[sin])](*pick(tensors)))

        return serve

    def _op(self, group: int, learned: int, keeps_order: bool, *norm: object) -> Op:
        """`norm` is the last three arguments of apply_op."""
        if (key := (group, learned, keeps_order, norm)) not in self._ops:
            parts = self.parts if self.tables else self.parts[group : group + 1]
            options = self.unsqueeze_dim, self.pairing, self.per_pair, parts[0].start, self.inverse
            op = apply_op(len(parts) == 2, bool(learned), *options, *norm)
            orders = [part.strides for part in parts]
            self._ops[key] = op if keeps_order else op.with_output_orders(orders)
        return self._ops[key]

    def packed(self, outputs: Any) -> Any:
        """The outputs in the container that the original returns."""
        for i in self.gaps:
            outputs.insert(i, None)
        return self.container(outputs) if self.container else outputs[0]
