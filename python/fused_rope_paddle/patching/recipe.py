"""How one form of call is served by the fused op."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paddle import Tensor

from .. import functional
from .._compat.amp import without_amp
from . import conventions
from .forms import Form, ListSpec, TensorSpec, is_float
from .parameters import Places


@dataclass(frozen=True, slots=True)
class Recipe:
    # Where these are among the call's arguments.
    q: int
    k: int | None
    cos: int
    sin: int | None  # None if `cos` holds the angles themselves.
    selector: int | None  # What `rows` is given.

    returns_pair: bool
    rows: conventions.Rows | None
    pairs: conventions.Pairs
    unsqueeze_dim: int | None
    data_dtype: str | None = None  # What q and k are cast to first, if anything.
    table_dtype: str | None = None

    def run(self, values: Sequence[Any]) -> Tensor | tuple[Tensor, Tensor | None]:
        q = values[self.q]
        k = None if self.k is None else values[self.k]
        if self.data_dtype:
            q, k = (x if x is None else x.astype(self.data_dtype) for x in (q, k))
        pairing, per_pair, inverse, columns = self.pairs
        if self.sin is None or self.rows or columns or self.table_dtype:
            cos, sin = self._prepared_tables(values)
        else:
            cos, sin = values[self.cos], values[self.sin]
        outputs = functional.apply_rotary_pos_emb(
            q, k, cos, sin, self.unsqueeze_dim, pairing, per_pair, 0, inverse
        )
        return outputs if self.returns_pair else outputs[0]

    def _prepared_tables(self, values: Sequence[Any]) -> tuple[Tensor, Tensor]:
        with without_amp():  # AMP could change their dtype to one that the op refuses.
            cos = self._prepared(values[self.cos], values)
            if self.sin is None:
                return cos.cos(), cos.sin()
            return cos, self._prepared(values[self.sin], values)

    def _prepared(self, table: Tensor, values: Sequence[Any]) -> Tensor:
        if self.rows:
            selector = None if self.selector is None else values[self.selector]
            table = self.rows(table, values[self.q], selector)
        if self.pairs.columns:
            table = self.pairs.columns(table)
        return table.astype(self.table_dtype) if self.table_dtype else table

    def giving(self, dtype: str, form: Form) -> Recipe:
        """With the casts that make the op take this form's dtypes, and return `dtype`."""
        data, tables = _dtypes(form, self.q, self.k), _dtypes(form, self.cos, self.sin)
        wide = "float64" if dtype == "float64" else "float32"
        tables_fit = tables == {wide} or (tables == {dtype} and self.sin is not None)
        return replace(
            self,
            data_dtype=None if data == {dtype} else dtype,
            table_dtype=None if tables_fit else wide,
        )


def recipes_for(form: Form, places: Places, returns_pair: bool) -> Iterator[Recipe]:
    """One for every convention, the cheapest first."""
    selectors: list[int | None] = [
        i
        for i, argument in enumerate(form.arguments)
        if isinstance(argument, (ListSpec, TensorSpec)) and not is_float(argument)
    ]
    choices = conventions.ROWS, selectors or [None], conventions.PAIRS, (1, 2, None, 0)
    for rows, selector, pairs, unsqueeze_dim in itertools.product(*choices):
        yield Recipe(*places, selector, returns_pair, rows, pairs, unsqueeze_dim)


def _dtypes(form: Form, *places: int | None) -> set[str]:
    return {x.dtype for i, x in enumerate(form.arguments) if i in places and is_float(x)}
