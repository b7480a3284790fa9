"""Each op that the library defines has taken every step of "Adding an op" in the manual."""

from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest

from fused_rope_paddle._compat.registry import SCHEMAS
from fused_rope_paddle._ops.dispatch import Op
from tests.robustness.calls import op_calls
from tests.support.catalogue import CATALOGUE, IN_PROGRAMS, each_op
from tests.support.helpers import (
    ROOT,
    gradients_of,
    needs_rules,
    sample,
    static_mode,
    tensor,
    values,
)

each_schema = pytest.mark.parametrize("name", SCHEMAS)


@each_schema
def test_it_is_in_the_catalogue_and_among_the_invalid_calls(name):
    assert name in CATALOGUE or not SCHEMAS[name].variables
    assert name in op_calls(2, 2, 2, 4)


@each_schema
def test_a_saved_program_holds_it(name):
    programs = [path.read_text() for path in Path(ROOT, "tests/saved").rglob("*.json")]
    is_eager_only = name.endswith("_inplace") or name == "fused_rope_append_kv"
    assert any(f'.{name}"' in text for text in programs) != is_eager_only


@needs_rules
@each_schema
def test_it_has_rules(name):
    """tests/distributed/alone.py runs them for the whole catalogue."""
    for rule in (name, f"{name}_grad")[: 1 + bool(SCHEMAS[name].variables)]:
        assert paddle.base.core.contains_spmd_rule(rule)


@each_op
def test_the_catalogues_call_reaches_it(rng, name):
    entry = CATALOGUE[name]
    with mock.patch.object(Op, "__call__", autospec=True, side_effect=Op.__call__) as spy:
        entry.call(*entry.tensors(entry.draw(rng), grad=True))
    assert spy.call_args.args[0].schema.name == name


@each_op
def test_values_and_gradients(device, rng, name):
    entry = CATALOGUE[name]
    arrays = entry.draw(rng)
    entry.check(entry.call(*entry.tensors(arrays)), arrays)
    inputs = entry.tensors(arrays, grad=True)
    outputs = entry.call(*inputs)
    entry.check(outputs, arrays)
    incoming = [sample(rng, out.shape) for out in outputs]
    gradients = gradients_of(outputs, inputs[: len(entry.variables)], map(tensor, incoming))
    entry.check_gradients(rng, gradients, arrays, incoming)


def second_derivative(entry, inputs, incoming, probes, by, differentiate):
    """With respect to the variable `by`, or else to the incoming gradients."""
    outputs = [out * g for out, g in zip(entry.call(*inputs), incoming, strict=True)]
    first = differentiate(outputs, inputs[: len(entry.variables)])
    products = [x * probe for x, probe in zip(first, probes, strict=True)]
    return differentiate(products, incoming if by is None else [inputs[by]])


def eagerly(entry, arrays, incoming, probes, by=None):
    def differentiate(outputs, inputs):
        return paddle.grad(outputs, inputs, create_graph=True)

    incoming, probes = [tensor(g, grad=True) for g in incoming], map(tensor, probes)
    inputs = entry.tensors(arrays, grad=True)
    return map(values, second_derivative(entry, inputs, incoming, probes, by, differentiate))


def in_a_program(entry, arrays, incoming, probes, by=None):
    feed = {f"x{i}": x.astype(np.float32) for i, x in enumerate(arrays + incoming)}
    with static_mode(), paddle.static.program_guard(paddle.static.Program()):
        data = [paddle.static.data(name, x.shape) for name, x in feed.items()]
        inputs, incoming = data[: len(arrays)], data[len(arrays) :]
        for x in inputs[: len(entry.variables)] + incoming:
            x.stop_gradient = False
        probes = map(tensor, probes)
        fetched = second_derivative(entry, inputs, incoming, probes, by, paddle.static.gradients)
        return paddle.static.Executor().run(None, feed, fetched)


@pytest.mark.parametrize(
    ("name", "run"), [(x, eagerly) for x in CATALOGUE] + [(x, in_a_program) for x in IN_PROGRAMS]
)
def test_the_second_derivative_is_right_or_raises(rng, name, run):
    entry = CATALOGUE[name]
    arrays, probes = entry.draw(rng), entry.draw(rng)[: len(entry.variables)]
    incoming = [sample(rng, out.shape) for out in entry.formula(*arrays)]
    if not SCHEMAS[name].is_linear:
        for by in (None, *range(len(entry.variables))):
            with pytest.raises(NotImplementedError, match="no second derivative"):
                run(entry, arrays, incoming, probes, by)
        return
    second = run(entry, arrays, incoming, probes)
    entry.check(map(tensor, second), probes + arrays[len(probes) :])
