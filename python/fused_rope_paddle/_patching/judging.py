"""Finds the recipe for a form of call, by trying the function on that call with noise for data.

Only values are compared, and trials.py stops whatever could give other gradients than they imply.
This runs inside the model's forward, where recompute may be counting each tensor that is saved.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._arguments import dtype_name, is_tensor
from .._compat.amp import without_amp
from .._compat.constants import from_numpy
from .._compat.to_static import eager_on_cpu
from . import trials
from .linearity import Variables
from .reads import Call, Reads, order_of
from .recipes import Part, Recipe, Tables
from .report import Refusal, Undecided
from .trials import are_close, cast, is_float, noise, wide

_NO_ROTATION = "it does not turn every head alike in one of the kernel's pairings"
_MOST_MADE_UP = 2**24  # Elements of a tensor.


def tensors_in(result: Any) -> list[Tensor]:
    items = result if type(result) in (tuple, list) else [result]
    if not all(x is None or is_tensor(x) for x in items) or all(x is None for x in items):
        raise Refusal("it does not return tensors")
    return [x for x in items if x is not None]


class Judge:
    def __init__(self, reads: Reads, call: Call) -> None:
        self._reads, self._call = reads, call
        self._given = call.tensors[: call.given]
        self._dtypes = [dtype_name(x.dtype) for x in self._given]
        self._shapes = reads.shapes_of(call)
        # A few roundings. Many functions compute float64 in float32.
        is_narrow = any(is_float(x) and "16" in dtype_name(x.dtype) for x in call.tensors)
        self._tolerance = 3e-2 if is_narrow else 1e-5

    def recipe(self, last: Recipe | None) -> Recipe:
        """Raises a Refusal if there is none. `last` is tried first."""
        reads, call = self._reads, self._call
        is_eager = paddle.in_dynamic_mode()
        is_real = is_eager and not any(x.is_dist() for x in self._given)
        has_state = len(call.tensors) > call.given
        sizes = [n for shape in self._shapes for n in (*shape, _MOST_MADE_UP - math.prod(shape))]
        if not is_real and (has_state or min(sizes, default=0) < 0):
            raise Refusal("it depends on tensors or sizes that are not known while tracing")
        # Sizes that a program leaves open may turn out to differ, and the function may mend that.
        is_open = reads.reads_lengths and any(-1 in x.shape for x in self._given)
        is_plain = not (has_state or is_open or reads.has_thresholds or reads.has_steps)
        with trials.trial(), paddle.no_grad(), reads.restored(call):
            result = self._result(is_real)
            settled = Call(reads, call.args, call.kwargs)
            self._changes_state = settled.state() != call.state()
            with (
                contextlib.nullcontext() if is_eager else eager_on_cpu(),
                without_amp(),
                paddle.no_grad(),
            ):
                recipe = None
                if is_plain and not self._changes_state:
                    recipe = self._with_own_tables(tensors_in(result))
                if not recipe and is_eager and not is_real:
                    raise Refusal(
                        "on distributed tensors, only a function that is given its tables is fused"
                    )
                recipe = recipe or self._by_asking(
                    self._given if is_real else self._made_up(), last
                )
            if Call(reads, call.args, call.kwargs).state() != settled.state():
                raise Refusal("it changes the model's state in every call")
        return self._returning(recipe, result, is_real)

    def _run(self, tensors: Sequence[Any], watch: Any = None) -> Any:
        return trials.run(self._reads, self._call, tensors, watch)

    def _made_up(self, largest: float = 1.0) -> list[Tensor]:
        """Small tensors on the CPU. Zeros are valid as ids."""
        return [
            noise(shape, dtype, paddle.CPUPlace(), i, largest)
            if "float" in dtype or "complex" in dtype
            else from_numpy(np.zeros(shape, dtype), paddle.CPUPlace())
            for i, (shape, dtype) in enumerate(zip(self._shapes, self._dtypes, strict=True))
        ]

    def _result(self, is_real: bool) -> Any:
        """For its dtypes, and if the call is real its strides."""
        if not paddle.in_dynamic_mode():
            self._programs = [paddle.static.Program() for _ in range(2)]  # They own the result.
            with paddle.static.program_guard(*self._programs):
                specs = enumerate(zip(self._shapes, self._dtypes, strict=True))
                return self._run([paddle.static.data(f"x{i}", *spec) for i, spec in specs])
        with without_amp():
            tensors = [*map(trials.copy_of, self._given)] if is_real else self._made_up()
        try:
            return self._run(tensors)
        except Refusal as refusal:
            floats = {x for x in self._dtypes if "float" in x}
            if not trials.lacks_a_kernel(refusal) or floats not in ({"float16"}, {"bfloat16"}):
                raise
        # float64 stands for the 16 bits, which tells them from a float32 that the function chooses.
        result = self._run([cast(x, "float64") if is_float(x) else x for x in tensors])
        return paddle.utils.map_structure(
            lambda x: cast(x, *floats) if is_tensor(x) and x.dtype == paddle.float64 else x, result
        )

    def _trials(
        self, tensors: Sequence[Any], largest: float
    ) -> Iterator[tuple[list[Part], list[Any], list[Tensor]]]:
        """For each choice of the data: its parts, the tensors with noise in them, and the results.

        Tables are noise too, since real ones can hide the pairing, as at position 0. Large data
        shows a function that clips.
        """
        floats = [
            i for i, x in enumerate(tensors) if is_tensor(x) and (is_float(x) or x.is_complex())
        ]
        shapes = [x.shape for x in self._values(tensors)]
        choices = [
            [i for i in floats if tensors[i].shape == x and is_float(tensors[i])] for x in shapes
        ]
        if not all(choices) or not all(len(x) in (3, 4) and 0 not in x for x in shapes):
            raise Refusal(
                "it does not return tensors like those that it is given, in 3 or 4 dimensions"
            )
        for data in itertools.islice(
            (x for x in itertools.product(*choices) if len({*x}) == len(x)), 6
        ):
            noisy = list(tensors)
            for i in floats:
                x, dtype = tensors[i], dtype_name(tensors[i].dtype)
                scale = largest if i not in data else 2**13 if dtype == "float16" else 2**40
                noisy[i] = noise(x.shape, dtype, x.place, i, scale)
            results = self._values(noisy)
            yield (
                [_changed_part(i, noisy[i], y) for i, y in zip(data, results, strict=True)],
                noisy,
                results,
            )

    def _values(self, tensors: Sequence[Any], watch: Any = None) -> list[Tensor]:
        try:
            return tensors_in(self._run(tensors, watch))
        except Refusal as refusal:
            if not trials.lacks_a_kernel(refusal):
                raise
        return tensors_in(self._run(_widened(tensors), watch))

    def _with_own_tables(self, results: list[Tensor]) -> Recipe | None:
        """If two arguments are the tables, whatever their values, and no other tensor is used."""
        made_up = [x if is_float(x) else object() for x in self._made_up()]
        if len(results) > 2 or len({str(x.dtype) for x in results}) > 1:
            return None
        exact = _widened(made_up, "float64")
        with contextlib.suppress(Refusal):
            for parts, tensors, expected in self._trials(exact, 2**20):
                for recipe in _with_any_tables(parts, tensors):
                    if _gives(recipe, tensors, None, expected, 1e-6):
                        narrow = self._values(made_up)  # It may differ in its real dtypes.
                        is_alike = _gives(recipe, exact, None, narrow, self._tolerance)
                        return replace(recipe) if is_alike else None
        return None

    def _by_asking(self, given: Sequence[Tensor], last: Recipe | None) -> Recipe:
        refusal = Refusal(_NO_ROTATION)
        for parts, tensors, expected in self._trials(given, 1.0):
            shapes = [tensors[x.index].shape for x in parts]
            whole = [Part(x.index, 0, shape[-1]) for x, shape in zip(parts, shapes, strict=True)]
            windows = [(parts, "half"), (whole, "adjacent"), (parts, "adjacent_to_half")]
            windows += [(whole, "half"), (whole, "adjacent_to_half")] * (whole != parts)
            windows.sort(key=lambda x: not last or x[1] != last.pairing)
            # Heads have a size that q and k may not share, and that the tables lack.
            sizes = {n for x in self._call.tensors if x.shape not in shapes for n in x.shape[:-1]}
            dims = sorted(
                range(min(map(len, shapes)) - 1),
                key=lambda dim: (
                    len({x[dim] for x in shapes}) == 1,
                    shapes[0][dim] in {1, *sizes},
                    -dim,
                ),
            )
            for in_float32, dim in itertools.product((True, False)[self._changes_state :], dims):
                for own, pairing in (
                    x for x in windows if all(y.width % 2 == 0 < y.width for y in x[0])
                ):
                    recipe = Recipe(own, pairing, heads_dim=dim, asks_in_float32=in_float32)
                    try:
                        tables = recipe.tables_in(self._values(recipe.probes(tensors)), tensors)
                    except (Refusal, ValueError):  # That dimension cannot have two elements.
                        break
                    if _gives(
                        recipe, tensors, tables, expected, self._tolerance
                    ) and self._takes_three(recipe, tensors, tables):
                        if all(sin.abs().max() > 0.1 * cos.abs().max() for cos, sin in tables):
                            self._require_linear(parts, tensors)
                            return replace(recipe, changes_state=self._changes_state)
                        refusal = Undecided("it has not turned anything yet")
        raise refusal

    def _require_linear(self, parts: list[Part], tensors: Sequence[Tensor]) -> None:
        data, variables = {part.index for part in parts}, Variables()
        marked = [paddle.full_like(x, math.nan) if i in data else x for i, x in enumerate(tensors)]
        self._values(marked, variables.note)
        state = self._call.tensors[self._call.given :]
        if any(map(_may_be_idle, state)):
            raise Refusal("it reads a weight, which may come to do more than it does now")
        if objection := variables.objection(bool(state) or self._reads.has_thresholds):
            raise Refusal(objection)

    def _takes_three(self, recipe: Recipe, tensors: Sequence[Tensor], tables: Tables) -> bool:
        """Else the two probes may have met two rows of the tables that happened to be equal."""
        tensors = list(tensors)
        for part in recipe.parts:
            x = tensors[part.index]
            shape = [3 if dim == recipe.heads_dim else n for dim, n in enumerate(x.shape)]
            tensors[part.index] = noise(shape, dtype_name(x.dtype), x.place, part.index, 1.0)
        with contextlib.suppress(Refusal):
            return _gives(recipe, tensors, tables, self._values(tensors), self._tolerance)
        return False

    def _returning(self, recipe: Recipe, result: Any, has_strides: bool) -> Recipe:
        """With the dtypes, the strides and the container of the function's own result."""
        parts = []
        for part, y in zip(recipe.parts, tensors_in(result), strict=True):
            x, dtype = self._given[part.index], dtype_name(y.dtype)
            if not is_float(y) or (has_strides and y.strides[-1] != 1):
                raise Refusal("its results have a dtype or strides that the kernel cannot give")
            parts.append(replace(part, dtype="" if dtype == self._dtypes[part.index] else dtype))
            if has_strides:
                parts[-1] = replace(parts[-1], strides=() if _is_in_order(y) else tuple(y.strides))
                orders = [
                    [dim for dim in order_of(z.shape, z.strides) if x.shape[dim] > 1]
                    for z in (x, y)
                ]
                recipe.reorders |= orders[0] != orders[1]
        if recipe.tables:
            cos, sin = (self._given[i] for i in recipe.tables)
            dtype = parts[0].dtype or self._dtypes[parts[0].index]
            fits = cos.dtype == sin.dtype and dtype_name(cos.dtype) in (dtype, wide(dtype))
            recipe.prepares_tables = not fits or {cos.shape[-1], sin.shape[-1]} != {
                parts[0].width // (1 + recipe.per_pair)
            }
        if not is_tensor(result):
            recipe.container, recipe.gaps = (
                type(result),
                [i for i, x in enumerate(result) if x is None],
            )
        return replace(recipe, parts=parts)


def _with_any_tables(parts: list[Part], tensors: Sequence[object]) -> Iterator[Recipe]:
    """Every choice of the op's options, with two of the other tensors for cos and sin."""
    others = {i for i, x in enumerate(tensors) if is_tensor(x)} - {x.index for x in parts}
    if len({(x.start, x.width) for x in parts}) == 1:
        for pairing, (cos, sin), dim, per_pair, inverse in itertools.product(
            ("half", "adjacent", "adjacent_to_half"),
            itertools.permutations(others, 2),
            (None, 1, 2, 0),
            (False, True),
            (False, True),
        ):
            yield Recipe(parts, pairing, (cos, sin), dim, per_pair, inverse, prepares_tables=True)


def _may_be_idle(x: Tensor) -> bool:
    """As a gain of 1 or an identity matrix is. Only arguments can be tried with noise."""
    if not is_float(x) or 0 in x.shape:
        return False
    wide = cast(x, "float32")
    return not x.stop_gradient or bool(((wide == wide.min()) | (wide == wide.max())).all())


def _is_in_order(x: Tensor) -> bool:
    return list(x.strides) == [math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim)]


def _widened(tensors: Sequence[Any], dtype: str = "") -> list[Any]:
    return [
        cast(x, dtype or wide(dtype_name(x.dtype))) if is_tensor(x) and is_float(x) else x
        for x in tensors
    ]


def _changed_part(index: int, x: Tensor, y: Tensor) -> Part:
    """Its window runs from the first element of a head that changed to the last."""
    differs = (cast(x, "float32") != cast(y, "float32")).reshape([-1, x.shape[-1]]).any(0)
    changed = np.flatnonzero(differs.numpy()).tolist() or [0, x.shape[-1] - 1]
    return Part(index, changed[0], changed[-1] + 1 - changed[0])


def _gives(
    recipe: Recipe,
    tensors: Sequence[Any],
    tables: Tables | None,
    expected: list[Tensor],
    tolerance: float,
) -> bool:
    try:
        return are_close(
            recipe.rotate(tensors, tables or recipe.own_tables(tensors), {}, True),
            expected,
            tolerance,
        )
    except (TypeError, ValueError):  # The op takes no such shapes.
        return False
