"""Many calls of each function with one bad argument: each raises, names it, and writes nothing."""

import dataclasses
import re

import numpy as np
import paddle
import pytest

from tests.robustness.calls import Array, op_calls, public_calls
from tests.support.helpers import static_mode

EAGER_CALLS, STATIC_CALLS = 350, 70  # For each function and each op.
NAMES = [*public_calls(2, 2, 2, 4), *op_calls(2, 2, 2, 4)]
IN_PLACE = [name for name in NAMES if name.endswith(("rotate_", "_inplace", "append_kv"))]
ALSO_CALLED = {"tokens": "num_tokens", "rotary_start": "width", "rotary_dim": "width"}
ALSO_CALLED["positions"] = "position_ids"  # A running program knows only the op's name for it.


def faults_of(rng, argument, eager, public):
    """Bad stand-ins for an argument, as (kind, value). "emptied" and "sparse" break a tensor."""
    if not isinstance(argument, Array):
        return [("value", x) for x in argument.bad]
    shapes = [tuple(rng.integers(2, 4, rank).tolist()) for rank in argument.bad_ranks]
    for dim in argument.fixed:
        shapes.append(list(argument.shape))
        shapes[-1][dim] += int(rng.choice([1, 3, 5]))
    arrays = [dataclasses.replace(argument, shape=tuple(shape)) for shape in shapes]
    arrays += [dataclasses.replace(argument, dtype=dtype) for dtype in argument.bad_dtypes]
    faults = [("array", x) for x in arrays]
    if public:  # In a direct call of an op, Paddle's own parser would refuse these.
        faults += [("value", x) for x in ("text", [1.0], np.ones(2), 0.5)]
    if argument.required and (public or eager):
        faults.append(("value", None))
    if eager and 0 not in argument.shape:
        faults += [("emptied", argument)] + [("sparse", argument)] * (
            public and argument.dtype != "bool"
        )
    return faults


def make_array(rng, spec):
    if spec.is_distinct:  # The first has slot 0, and the others are padding.
        return np.asarray(-np.arange(np.prod(spec.shape)).reshape(spec.shape)).astype(spec.dtype)
    is_index = spec.dtype.startswith("int")  # Zero is valid as an id and as a bound.
    return np.asarray(rng.standard_normal(spec.shape) * (not is_index)).astype(spec.dtype)


def run_eagerly(rng, function, plan, records):
    arguments, kept = {}, {}
    for name, (kind, value) in plan.items():
        if kind != "value":
            array = make_array(rng, value)
            value = paddle.to_tensor(array)
            if kind == "array":
                kept[name] = value, array
            elif kind == "sparse":
                value = value.cpu().to_sparse_coo(value.ndim)
            else:
                value._clear_data()
            value.stop_gradient = not (records and array.dtype.kind == "f")
        arguments[name] = value
    try:
        function(**arguments)
        kept = {name: x for name, x in kept.items() if not name.endswith("_cache")}
    finally:
        for given, array in kept.values():
            assert array.size == 0 or given.numpy().tobytes() == array.tobytes()


def run_statically(rng, function, plan, open_shapes):
    program, arguments, feed = paddle.static.Program(), {}, {}
    with paddle.static.program_guard(program):
        for name, (kind, value) in plan.items():
            if kind == "array":
                feed[name] = make_array(rng, value)
                shape = [-1] * len(value.shape) if open_shapes else value.shape
                value = paddle.static.data(name, shape, value.dtype)
            arguments[name] = value
        outputs = paddle.utils.flatten(function(**arguments))
    paddle.static.Executor().run(program, feed, [x for x in outputs if x is not None])


def try_faults(rng, name, count, eager):
    public, tried, faulted = name in public_calls(2, 2, 2, 4), set(), set()
    run = run_eagerly if eager else run_statically
    untried = set()  # Arguments whose faults have not come up yet.
    while len(tried) < count or untried:
        b, s, h, pairs = rng.integers(2, 7, 4).tolist()
        function, arguments = (public_calls if public else op_calls)(b, s, h, 2 * pairs)[name]
        valid = {
            key: ("array", x) if isinstance(x, Array) else ("value", x.good)
            for key, x in arguments.items()
        }
        # Whether it records a gradient or, in a program, leaves shapes open.
        variant = bool(rng.integers(2)) and name not in IN_PLACE and (eager or not public)
        if not tried:
            run(rng, function, valid, variant)  # The call without a fault must succeed.
        faults = [(k, x) for k, v in arguments.items() for x in faults_of(rng, v, eager, public)]
        for index in rng.permutation(len(faults))[:25]:
            key, fault = faults[index]
            plan = valid | {key: fault}
            error = None
            try:
                run(rng, function, plan, variant)
            except (TypeError, ValueError) as raised:
                error = raised
            words = "|".join([key.removesuffix("_bits"), ALSO_CALLED.get(key, key)])
            assert error, f"{name} took {key} = {fault}"
            assert re.search(rf"\b({words})\b", str(error)), f"{name}, {key} = {fault}: {error}"
            tried.add(repr((plan, variant)))
            faulted.add(key)
        untried = {key for key, _ in faults} - faulted
    # Every argument of a public function has bad values. An op's flags, for example, have none.
    assert not public or faulted == {*arguments}


@pytest.mark.parametrize("name", NAMES)
def test_eager(rng, name):
    try_faults(rng, name, EAGER_CALLS, eager=True)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in IN_PLACE])
def test_static(rng, name):
    with static_mode():
        try_faults(rng, name, STATIC_CALLS, eager=False)
