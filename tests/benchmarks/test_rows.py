"""The benchmark's rows, cut down to a few tokens on the CPU: their checks, names and draws."""

import ctypes
import dataclasses
import itertools

import numpy as np
import pytest

from benchmarks import gpu, models, named, sweep
from benchmarks.problem import Problem
from benchmarks.rotation import ACROSS_HEADS, BY_HEAD, ByPosition, ByTables
from benchmarks.work import Shape
from tests.support.helpers import tensor

NAMED = [entry for make in named.GROUPS.values() for entry in make()]
DRAWN = [*itertools.islice(models.entries(0, 30), 0, None, 2), *sweep.entries(0, 4)]
NORM = ByTables(Shape(2, 3, 4, 2, 16), norm=BY_HEAD, dtype="float32")


@pytest.fixture
def problem_of(rng, monkeypatch):
    def read_rows(address, rows, width, pitch, dtype):
        size = gpu.item_bytes(dtype)
        data = [ctypes.string_at(address + i * pitch * size, width * size) for i in range(rows)]
        return np.stack([np.frombuffer(x, gpu.DTYPES[dtype]) for x in data]).astype(np.float64)

    monkeypatch.setattr(gpu, "read_rows", read_rows)
    return lambda work: Problem(
        work, lambda shape, dtype: tensor(rng.uniform(-1, 1, shape), dtype), 1
    )


@pytest.mark.parametrize("entry", NAMED + DRAWN, ids=lambda entry: entry.name)
def test_a_row_passes_its_check(problem_of, entry):
    shape = entry.work.shape
    shape = shape._replace(batch=min(shape.batch, 2), seq=min(shape.seq, 3))
    work = dataclasses.replace(entry.work, shape=shape)
    problem_of(work).check_ours(work.fused())


def test_a_wrong_output_is_refused(problem_of):
    with pytest.raises(AssertionError, match="output 0 is off"):
        problem_of(NORM).check_ours(dataclasses.replace(NORM, pairing="adjacent").fused())


def with_gradient_times(position, factors):
    """The right call, but each run multiplies one input's gradient by the next factor."""

    def function(*inputs):
        inputs = [x * 1 for x in inputs]  # A PyLayer's output takes no hook.
        if not inputs[position].stop_gradient:
            inputs[position].register_hook(lambda gradient: gradient * next(factors))
        return NORM.fused()(*inputs)

    return function


@pytest.mark.parametrize(
    ("position", "factors", "message"),
    [
        (1, [1.001, 1.001], "gradient 1 is off"),
        (3, [1, 1 + 2**-22], "gradient 3 holds NaN, or differs"),
        (2, [np.nan, np.nan], "gradient 2 holds NaN, or differs"),
    ],
)
def test_a_wrong_or_changing_gradient_is_refused(problem_of, position, factors, message):
    with pytest.raises(AssertionError, match=message):
        problem_of(NORM).check_ours(with_gradient_times(position, iter(factors)))


def test_traffic_counts_each_byte_once():
    work = ByTables(Shape(2, 8, 4, 1, 64), norm=ACROSS_HEADS, float32_tables=True, window=32)
    operands, weights, tables = 2 * 8 * 5 * 64 * 2, 5 * 64 * 2, 2 * 8 * 32 * 4
    assert work.traffic == 2 * operands + weights + tables
    assert work.backward_traffic == 3 * operands + 2 * weights + tables
    without_norm = dataclasses.replace(work, norm="")
    assert without_norm.backward_traffic == without_norm.traffic == 2 * operands + tables


def test_no_two_rows_share_a_name():
    names = [entry.name for entry in [*NAMED, *models.entries(0, 500), *sweep.entries(0, 50)]]
    assert len({*names}) == len(names)


def test_a_seed_gives_the_same_draws_however_many_are_made():
    assert [*models.entries(7, 5)] == [*models.entries(7, 60)][:10] != [*models.entries(8, 5)]


def test_the_draws_cover_what_the_manual_says():
    long, short = zip(*(models.draw(0, number) for number in range(3000)), strict=True)
    assert {x.shape.head_dim for x in long} == {*range(64, 257, 8)}
    heads = sorted({x.shape[2:4] for x in long})
    assert (heads[0], heads[-1]) == ((4, 1), (128, 128))
    assert {x.shape.head_dim / x.width for x in long} == {1, 2, 4}
    assert {(type(x), x.norm, x.transposed, x.projection) for x in long} == {
        *itertools.product([ByTables, ByPosition], [BY_HEAD, ACROSS_HEADS], *[[False, True]] * 2)
    }
    assert min(2 * sum(x.size for x in work.operands) for work in long) >= 128 * 2**20
    for first, second in zip(long, short, strict=True):
        assert second.shape == first.shape._replace(batch=1, seq=2048)
        assert second.variant == first.variant
