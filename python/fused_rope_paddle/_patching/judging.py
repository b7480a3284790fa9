"""Finds the recipe for a form of call, by trying the function on that call with noise for data.

Only values are compared, because this runs inside the model's forward, where recompute may be
counting the tensors that are saved for backward. trials.py refuses what could alter gradients.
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
from .reads import Call, order_of
from .recipes import Part, Recipe, Tables
from .report import Refusal, Undecided
from .trials import are_close, cast, is_float, noise, wide

_NO_ROTATION = "it does not turn every head alike in one of the kernel's pairings"
_NEEDS_ITS_TABLES = "on distributed tensors, only a function that is given its tables is fused"
_OTHER_SHAPES = "it does not return tensors like those that it is given, in 3 or 4 dimensions"
_MOST_MADE_UP = 2**24  # Elements of a stand-in tensor.
_Trial = tuple[list[Part], list[Any], list[Tensor]]  # The data's parts, all inputs, the results.


def tensors_in(result: Any) -> list[Tensor]:
    items = result if type(result) in (tuple, list) else [result]
    if not all(x is None or is_tensor(x) for x in items) or all(x is None for x in items):
        raise Refusal("it does not return tensors")
    return [x for x in items if x is not None]


class Judge:
    def __init__(self, call: Call) -> None:
        self._call, self._given = call, call.tensors[: call.given]
        self._dtypes = [dtype_name(x.dtype) for x in self._given]
        self._shapes = call.reads.shapes_of(call)
        # It allows a few roundings, and is no tighter for float64, which is often cast to float32.
        is_narrow = any(is_float(x) and "16" in dtype_name(x.dtype) for x in call.tensors)
        self._tolerance = 3e-2 if is_narrow else 1e-5

    def recipe(self, last: Recipe | None) -> Recipe:
        """Raises a Refusal if there is none. The pairing of `last` is tried first."""
        call, reads = self._call, self._call.reads
        is_eager = paddle.in_dynamic_mode()
        is_real = is_eager and not any(x.is_dist() for x in self._given)  # Its values can be used.
        sizes = [n for shape in self._shapes for n in (*shape, _MOST_MADE_UP - math.prod(shape))]
        if not is_real and (call.state_tensors or min(sizes, default=0) < 0):
            raise Refusal("it depends on tensors or sizes that are not known while tracing")
        # A program's open sizes may differ when it runs, and the function may slice to fit them.
        is_open = reads.reads_lengths and any(-1 in x.shape for x in self._given)
        is_plain = not (call.state_tensors or is_open or reads.has_thresholds or reads.has_steps)
        with trials.trial(), paddle.no_grad(), reads.restored(call):
            result = self._result(is_real)
            settled = call.again()  # A first call may have filled a cache.
            self._changes_state = settled.state() != call.state()
            mode = contextlib.nullcontext() if is_eager else eager_on_cpu()
            with mode, without_amp(), paddle.no_grad():
                may_pass_tables = is_plain and not self._changes_state
                recipe = self._with_own_tables(tensors_in(result)) if may_pass_tables else None
                if not recipe and is_eager and not is_real:
                    raise Refusal(_NEEDS_ITS_TABLES)
                if not recipe:
                    recipe = self._by_asking(self._given if is_real else self._made_up(), last)
            if call.again().state() != settled.state():
                raise Refusal("it changes the model's state in every call")
        return self._returning(recipe, result, is_real)

    def _made_up(self) -> list[Tensor]:
        """Small stand-ins for the given tensors, on the CPU. Ids are zeros, which are valid."""
        return [
            noise(shape, dtype, paddle.CPUPlace(), i, 1.0)
            if "float" in dtype or "complex" in dtype
            else from_numpy(np.zeros(shape, dtype), paddle.CPUPlace())
            for i, (shape, dtype) in enumerate(zip(self._shapes, self._dtypes, strict=True))
        ]

    def _result(self, is_real: bool) -> Any:
        """What the function returns in the caller's mode, to show its dtypes and strides."""
        call = self._call
        if not paddle.in_dynamic_mode():
            self._programs = [paddle.static.Program() for _ in range(2)]  # They own the result.
            with paddle.static.program_guard(*self._programs):
                specs = enumerate(zip(self._shapes, self._dtypes, strict=True))
                return trials.run(call, [paddle.static.data(f"x{i}", *spec) for i, spec in specs])
        with without_amp():
            tensors = [*map(trials.copy_of, self._given)] if is_real else self._made_up()
        try:
            return trials.run(call, tensors)
        except Refusal as refusal:
            floats = {x for x in self._dtypes if "float" in x}
            if not trials.lacks_a_kernel(refusal) or floats not in ({"float16"}, {"bfloat16"}):
                raise
        # Not float32, which could not be told from a result that the function itself casts to that.
        return paddle.utils.map_structure(
            lambda x: cast(x, *floats) if is_tensor(x) and x.dtype == paddle.float64 else x,
            trials.run(call, _widened(tensors, "float64")),
        )

    def _values(self, tensors: Sequence[Any], watch: trials.Watch | None = None) -> list[Tensor]:
        """The function's results for these tensors, in float32 if 16 bits have no kernel."""
        try:
            return tensors_in(trials.run(self._call, tensors, watch))
        except Refusal as refusal:
            if not trials.lacks_a_kernel(refusal):
                raise
        return tensors_in(trials.run(self._call, _widened(tensors), watch))

    def _trials(self, tensors: Sequence[Any], largest: float) -> Iterator[_Trial]:
        """Runs the function on noise, once for each guess at which tensors are the data.

        Tables are noise up to `largest`, since real ones can hide the pairing, as at position 0.
        The data is large, to expose a function that clips.
        """
        floats = {i: x for i, x in enumerate(tensors) if is_tensor(x) and _takes_noise(x)}
        shapes = [x.shape for x in self._values(tensors)]
        choices = [[i for i, x in floats.items() if x.shape == y and is_float(x)] for y in shapes]
        if not all(choices) or not all(len(x) in (3, 4) and 0 not in x for x in shapes):
            raise Refusal(_OTHER_SHAPES)
        guesses = (x for x in itertools.product(*choices) if len({*x}) == len(x))
        for data in itertools.islice(guesses, 6):
            noisy = list(tensors)
            for i, x in floats.items():
                dtype = dtype_name(x.dtype)
                scale = largest if i not in data else 2**13 if dtype == "float16" else 2**40
                noisy[i] = noise(x.shape, dtype, x.place, i, scale)
            results = self._values(noisy)
            parts = [_changed_part(i, noisy[i], y) for i, y in zip(data, results, strict=True)]
            yield parts, noisy, results

    def _with_own_tables(self, results: list[Tensor]) -> Recipe | None:
        """The recipe if two arguments are the tables, and the function uses no other tensor."""
        made_up = [x if is_float(x) else object() for x in self._made_up()]  # Using ids raises.
        if len(results) > 2 or len({str(x.dtype) for x in results}) > 1:
            return None
        exact = _widened(made_up, "float64")
        with contextlib.suppress(Refusal):
            for parts, tensors, expected in self._trials(exact, 2**20):
                for recipe in _with_any_tables(parts, tensors):
                    if _gives(recipe, tensors, None, expected, 1e-6):
                        narrow = self._values(made_up)  # It may act otherwise in the real dtypes.
                        is_alike = _gives(recipe, exact, None, narrow, self._tolerance)
                        return recipe if is_alike else None
        return None

    def _by_asking(self, given: Sequence[Tensor], last: Recipe | None) -> Recipe:
        """The recipe that gets the tables from the function's results for two made-up heads."""
        refusal = Refusal(_NO_ROTATION)
        for parts, tensors, expected in self._trials(given, 1.0):
            for recipe, tables in self._answers(parts, tensors, last):
                if not _gives(recipe, tensors, tables, expected, self._tolerance):
                    continue
                if not self._fits_three_heads(recipe, tensors, tables):
                    continue
                if all(sin.abs().max() > 0.1 * cos.abs().max() for cos, sin in tables):
                    self._require_linear(parts, tensors)
                    return replace(recipe, changes_state=self._changes_state)
                refusal = Undecided("it has not turned anything yet")
        raise refusal

    def _answers(
        self, parts: list[Part], tensors: Sequence[Tensor], last: Recipe | None
    ) -> Iterator[tuple[Recipe, Tables]]:
        """Each window, pairing and dimension of the heads, likeliest first, with its tables."""
        shapes = [tensors[x.index].shape for x in parts]
        whole = [Part(x.index, 0, shape[-1]) for x, shape in zip(parts, shapes, strict=True)]
        windows = [(parts, "half"), (whole, "adjacent"), (parts, "adjacent_to_half")]
        windows += [(whole, "half"), (whole, "adjacent_to_half")] * (whole != parts)
        windows = [x for x in windows if all(y.width % 2 == 0 < y.width for y in x[0])]
        windows.sort(key=lambda x: not last or x[1] != last.pairing)
        of_tables = {n for x in self._call.tensors if x.shape not in shapes for n in x.shape[:-1]}

        def unlikeliness(dim: int) -> tuple[bool, bool, int]:
            """The number of heads may differ between q and k, and is no size of the tables."""
            return len({x[dim] for x in shapes}) == 1, shapes[0][dim] in {1, *of_tables}, -dim

        dims = sorted(range(min(map(len, shapes)) - 1), key=unlikeliness)
        # A function with a cache would fill it in the dtype of the probes.
        for in_float32, dim in itertools.product((True, False)[self._changes_state :], dims):
            for window, pairing in windows:
                recipe = Recipe(window, pairing, heads_dim=dim, asks_in_float32=in_float32)
                try:
                    tables = recipe.tables_in(self._values(recipe.probes(tensors)), tensors)
                except (Refusal, ValueError):  # That dimension cannot have two elements.
                    break
                yield recipe, tables

    def _require_linear(self, parts: list[Part], tensors: Sequence[Tensor]) -> None:
        data, variables = {part.index for part in parts}, Variables()
        marked = [paddle.full_like(x, math.nan) if i in data else x for i, x in enumerate(tensors)]
        self._values(marked, variables.note)
        state = self._call.state_tensors
        if any(map(_may_be_a_weight, state)):
            raise Refusal("it reads a weight, which may come to do more than it does now")
        if objection := variables.objection(bool(state) or self._call.reads.has_thresholds):
            raise Refusal(objection)

    def _fits_three_heads(self, recipe: Recipe, tensors: Sequence[Tensor], tables: Tables) -> bool:
        """Guards against taking a batch of two for the heads, where its tables' rows are equal."""
        tensors = list(tensors)
        for part in recipe.parts:
            x = tensors[part.index]
            shape = [3 if dim == recipe.heads_dim else n for dim, n in enumerate(x.shape)]
            tensors[part.index] = noise(shape, dtype_name(x.dtype), x.place, part.index, 1.0)
        with contextlib.suppress(Refusal):
            return _gives(recipe, tensors, tables, self._values(tensors), self._tolerance)
        return False

    def _returning(self, recipe: Recipe, result: Any, has_strides: bool) -> Recipe:
        """A copy that gives the dtypes, the strides and the container of the function's result."""
        parts = []
        for part, y in zip(recipe.parts, tensors_in(result), strict=True):
            x, dtype = self._given[part.index], dtype_name(y.dtype)
            if not is_float(y) or (has_strides and y.strides[-1] != 1):
                raise Refusal("its results have a dtype or strides that the kernel cannot give")
            strides = tuple(y.strides) if has_strides and not _is_in_order(y) else ()
            dtype = "" if dtype == self._dtypes[part.index] else dtype
            parts.append(replace(part, dtype=dtype, strides=strides))
            recipe.reorders |= has_strides and _order_of_sizes(x) != _order_of_sizes(y)
        if recipe.tables:
            cos, sin = (self._given[i] for i in recipe.tables)
            dtype = parts[0].dtype or self._dtypes[parts[0].index]
            fits = cos.dtype == sin.dtype and dtype_name(cos.dtype) in (dtype, wide(dtype))
            columns = parts[0].width // (1 + recipe.per_pair)
            recipe.prepares_tables = not (fits and cos.shape[-1] == sin.shape[-1] == columns)
        if not is_tensor(result):
            recipe.container = type(result)
            recipe.gaps = [i for i, x in enumerate(result) if x is None]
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


def _takes_noise(x: Tensor) -> bool:
    return is_float(x) or bool(x.is_complex())


def _may_be_a_weight(x: Tensor) -> bool:
    """It is trained or has only two values, like a gain of 1, whose effect no trial would show."""
    if not is_float(x) or 0 in x.shape:
        return False
    wide = cast(x, "float32")
    return not x.stop_gradient or bool(((wide == wide.min()) | (wide == wide.max())).all())


def _is_in_order(x: Tensor) -> bool:
    return list(x.strides) == [math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim)]


def _order_of_sizes(x: Tensor) -> list[int]:
    """Its order in memory, without dimensions of one element, whose strides mean nothing."""
    return [dim for dim in order_of(x.shape, x.strides) if x.shape[dim] > 1]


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
    recipe: Recipe, tensors: Sequence[Any], tables: Tables | None, expected: Any, tolerance: float
) -> bool:
    try:
        ours = recipe.rotate(tensors, tables or recipe.own_tables(tensors), {}, True)
        return are_close(ours, expected, tolerance)
    except (TypeError, ValueError):  # The op takes no such shapes.
        return False
