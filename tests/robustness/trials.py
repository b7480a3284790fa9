"""Puts a generated call in a model, and checks what that returns against the call's formula."""

import dataclasses
import random

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from tests.robustness.generated import GENERATORS
from tests.support.helpers import dtype_of, numpy_dtype, sample, tensor, values
from tests.support.softmax_cases import SEED

TWINS = [("q", "k"), ("cos", "sin"), ("q_weight", "k_weight")]  # One tensor may be both.


class Model(paddle.nn.Layer):
    """`routes` says how each input reaches the call. `kept` are the outputs that are not None."""

    def __init__(self, call, routes, twins, wanting):
        super().__init__()
        self.function, self.options, self.twins = call.function, call.options, twins
        self.given = [(name, route) for name, route in routes.items() if route != "parameter"]
        self.own = [name for name, route in routes.items() if route == "parameter"]
        for name in self.own:
            given = call.inputs[name]
            parameter = self.create_parameter(list(given.array.shape), dtype=given.dtype)
            parameter.set_value(tensor(given.array, given.dtype))
            parameter.stop_gradient = name not in wanting
            setattr(self, name, parameter)
        inputs = {name: tensor(x.array, x.dtype) for name, x in call.inputs.items()}
        outputs = call.function(**inputs, **{b: inputs[a] for a, b in twins}, **call.options)
        is_tuple = isinstance(outputs, tuple)
        self.kept = [i for i, x in enumerate(outputs) if x is not None] if is_tuple else []

    def held(self):
        return {name: getattr(self, name) for name in self.own}

    def forward(self, tensors):
        arguments = dict(self.options)
        for i, (name, route) in enumerate(self.given):
            x = tensors[i]
            if route == "view":
                x = x.transpose(list(range(x.ndim - 1, -1, -1)))
            if route == "computed":
                x = x * -1
            arguments[name] = x
        for name in self.own:
            arguments[name] = getattr(self, name)
        for first, second in self.twins:
            arguments[second] = arguments[first]
        outputs = self.function(**arguments)
        results = [] if self.kept else [outputs]
        for i in self.kept:  # A comprehension would stop the default to_static at a graph break.
            results.append(outputs[i])
        return results


def with_twins(call, twins):
    def of(formula):
        return formula and (lambda arrays: formula(arrays | {b: arrays[a] for a, b in twins}))

    inputs = {name: x for name, x in call.inputs.items() if name not in dict(twins).values()}
    changes = {"formula": of(call.formula), "saved_formula": of(call.saved_formula)}
    return dataclasses.replace(call, inputs=inputs, **changes)


def are_alike(call, *names):
    inputs = [call.inputs.get(name) for name in names]
    return all(inputs) and len({(x.array.shape, x.dtype) for x in inputs}) == 1


def precision(call):
    """The relative error of the call's roundings, and of the arithmetic before them."""
    arithmetic = np.finfo(np.float64 if call.dtype == "float64" else np.float32).eps
    rounding = float(ml_dtypes.finfo(numpy_dtype(call.dtype)).eps) / 2
    return call.roundings * rounding + 256 * arithmetic


class Trial:
    """One call at three lengths, with which inputs want a gradient and how they reach it."""

    def __init__(self, name, seed):
        self.choices, self.rng = random.Random(f"{name} {seed}"), np.random.default_rng(seed)
        calls = [GENERATORS[name](seed, seq) for seq in self.choices.sample(range(1, 9), 3)]
        self.needs_eager_mode = calls[0].needs_eager_mode
        self.twins = [x for x in TWINS if are_alike(calls[0], *x) and self.choices.random() < 0.2]
        self.calls = [with_twins(call, self.twins) for call in calls]
        inputs = self.calls[0].inputs
        floats = [x for x in inputs if "float" in inputs[x].dtype and name != "append_kv"]
        self.wanting = [x for x in floats if self.choices.random() < 0.6]
        self.routes = {x: self.choices.choice(self._routes_for(x, x in floats)) for x in inputs}

    def __repr__(self):
        call = self.calls[0]
        inputs = {name: (x.array.shape, x.dtype) for name, x in call.inputs.items()}
        return f"{inputs} {call.options} {self.routes} twins={self.twins} wanting={self.wanting}"

    def _routes_for(self, name, is_float):
        first, *others = (call.inputs[name] for call in self.calls)
        if name.endswith("_cache"):
            return ["argument"]
        is_fixed = all(np.array_equal(first.array, x.array) for x in others)
        routes = ["argument"] + ["view"] * (first.array.ndim > 1)
        routes += ["parameter"] * (is_float and is_fixed and first.array.ndim > 0)
        return routes + ["computed"] * (first.dtype[-2:] in ("32", "64"))

    def _undoing_route(self, name, array):
        """It is its own inverse, and its own transpose."""
        route = self.routes[name]
        return array.T if route == "view" else -array if route == "computed" else array

    def _arguments(self, call):
        return {
            name: tensor(self._undoing_route(name, x.array), x.dtype, grad=name in self.wanting)
            for name, x in call.inputs.items()
            if self.routes[name] != "parameter"
        }

    def model(self):
        return Model(self.calls[0], self.routes, self.twins, self.wanting)

    def specs(self):
        """InputSpecs that leave open the sizes that differ between calls, and sometimes all."""
        opens_all, specs = self.choices.random() < 0.3, []
        arguments = [self._arguments(call) for call in self.calls]
        has_linear = isinstance(self.calls[0].function, paddle.nn.Layer)
        for name, x in arguments[0].items():
            extents = zip(*(each[name].shape for each in arguments), strict=True)
            shape = [n[0] if len({*n}) == 1 else None for n in extents]
            if opens_all and name != "seq_len" and not (has_linear and name == "x"):
                shape = [None] * x.ndim
            stops = x.stop_gradient and self.choices.random() < 0.5  # By default a spec wants one.
            specs.append(InputSpec(shape, self.calls[0].inputs[name].dtype, name, stops))
        return [specs]

    def check(self, run, parameters=None, *, is_saved=False):
        """`run` takes a list of the arguments. Without `parameters`, no gradient is checked."""
        for call in self.calls:
            formula = (is_saved and call.saved_formula) or call.formula
            leaves = self._arguments(call)
            paddle.seed(SEED)
            outputs = paddle.utils.flatten(run([*leaves.values()]))
            expected = formula({name: x.array for name, x in call.inputs.items()})
            for out, value in zip(outputs, expected, strict=True):
                assert (list(out.shape), dtype_of(out)) == (list(value.shape), call.dtype)
                allowed = precision(call) * np.abs(value).max(initial=1)
                np.testing.assert_allclose(values(out), value, rtol=0, atol=allowed)
            if parameters is not None:
                self._check_gradients(call, formula, outputs, leaves | parameters)

    def _check_gradients(self, call, formula, outputs, leaves):
        """Against the formula's slopes in random directions. Some outputs may go unused."""
        arrays = {name: x.array for name, x in call.inputs.items()}
        used = self.choices.sample(range(len(outputs)), self.choices.randint(1, len(outputs)))
        incoming = {i: sample(self.rng, outputs[i].shape, call.dtype) for i in used}
        if live := [i for i in used if not outputs[i].stop_gradient]:
            gradients = [tensor(incoming[i], call.dtype) for i in live]
            paddle.autograd.backward([outputs[i] for i in live], gradients)
        for name in filter(leaves.__contains__, self.wanting):
            leaf, array = leaves[name], arrays[name]
            gradient = np.zeros(leaf.shape) if leaf.grad is None else values(leaf.grad)
            gradient = self._undoing_route(name, gradient)
            leaf.clear_gradient()
            assert gradient.shape == array.shape, name
            if not call.inputs[name].is_variable:
                assert not gradient.any(), name
                continue
            for step in 1e-5 * self.rng.standard_normal((2, *array.shape)):
                above, below = (formula(arrays | {name: array + x}) for x in (step, -step))
                rises = [(above[i] - below[i]) * g / 2 for i, g in incoming.items()]
                scale = np.linalg.norm(np.concatenate([*rises, gradient * step], axis=None))
                allowed = (4 * precision(call) + 1e-6) * scale + 1e-10
                expected = pytest.approx(sum(x.sum() for x in rises), abs=allowed)
                assert (gradient * step).sum() == expected, name
