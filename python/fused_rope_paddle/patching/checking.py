"""Runs a model's function beside the fused op, to find the convention that it follows."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np
import paddle
from paddle import Tensor

from .._arguments import dtype_name, is_tensor
from .forms import INTEGERS, Form, ObjectSpec, TensorSpec, is_float
from .parameters import Places, example_forms, guess_roles, places_in, receiver_of
from .recipe import Recipe, recipes_for
from .refusals import Mismatch, Refusal
from .samples import noise, random_arguments, static_arguments
from .sandbox import eager_on_cpu, scratch_program
from .search import names_in_reach

# A few roundings, as a share of the largest value. Many functions compute float64 in float32.
_TOLERANCE = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 2e-6, "float64": 2e-6}
_GRADIENT_TOLERANCE = 2e-5  # A table's is a sum over tokens and heads.
_SCALES = (1.0, 1000.0)  # The second shows up a function that clips.


# With these, code can have other gradients than its values imply.
_GRADIENT_CONTROLS = {
    "detach",
    "detach_",
    "is_grad_enabled",
    "no_grad",
    "numpy",
    "register_hook",
    "requires_grad",
    "set_grad_enabled",
    "stop_gradient",
}


class Checker:
    def __init__(self, function: FunctionType, signature: inspect.Signature) -> None:
        self._function = function
        self._signature = signature
        self._roles = guess_roles(signature)

    def require_a_rotation(self, owner: type) -> None:
        """Raises a Refusal unless an example call has a convention's values and gradients."""
        refusals = []
        with eager_on_cpu(gradients=True):
            for form in example_forms(self._signature, self._roles, owner):
                try:
                    self._match(form)
                    break
                except Refusal as refusal:
                    refusals.append(refusal)
            else:  # Most examples are not of the shape that it takes. One that ran says more.
                raise next((x for x in refusals if isinstance(x, Mismatch)), refusals[0])
        self._require_no_gradient_control(owner)

    def recipe_for(self, form: Form) -> Recipe:
        """Raises a Refusal if no convention gives what the function does in this form.

        It compares values only, and the gradients follow from them. This runs inside the model's
        forward pass, where recompute may be counting every tensor that is saved for backward, and
        Paddle has no way to suspend that.
        """
        self._require_known_arguments(form)
        if receiver_of(self._signature) and isinstance(receiver := form.arguments[0], ObjectSpec):
            self._require_no_gradient_control(receiver.kind)  # A subclass can have other helpers.
        with eager_on_cpu(gradients=False):
            # Float32 is precise enough to tell conventions apart, and has every CPU kernel.
            recipe = self._match(form.in_float32())
            return recipe if form == form.in_float32() else self._match_dtypes(recipe, form)

    def _require_no_gradient_control(self, owner: type) -> None:
        if used := _GRADIENT_CONTROLS & names_in_reach(self._function, owner):
            raise Refusal(f"it uses {min(used)}, so some calls may not have a rotation's gradients")

    def _require_known_arguments(self, form: Form) -> None:
        for x in form.arguments[bool(receiver_of(self._signature)) :]:
            if isinstance(x, ObjectSpec):
                raise Refusal(f"an argument is a {x.kind.__name__}, which cannot be made up")
            if isinstance(x, TensorSpec) and not (is_float(x) or x.dtype in INTEGERS):
                raise Refusal(f"an argument is a {x.dtype} tensor, which no convention takes")
            if isinstance(x, TensorSpec) and -1 in x.shape:
                raise Refusal("the program does not know the width of a head or of the tables")

    def _match(self, form: Form) -> Recipe:
        values = self._arguments(form)
        expected = self._call(form, values)
        if not _close(_tensors(values), _tensors(self._arguments(form)), 0):
            raise Mismatch("it changes its arguments in place")
        mismatch = Mismatch("its values are not those of any known convention")
        for recipe in recipes_for(form, self._places(form), returns_pair=bool(self._roles.k)):
            try:
                actual = recipe.run(values)
            except (TypeError, ValueError, IndexError):  # It is for other shapes or arguments.
                continue
            if _close(actual, expected, _TOLERANCE["float32"]):
                try:
                    self._confirm(recipe, form)
                    return recipe
                except Mismatch as error:
                    mismatch = error
        raise mismatch

    def _confirm(self, recipe: Recipe, form: Form) -> None:
        for scale in _SCALES:
            ours, theirs = self._arguments(form, scale), self._arguments(form, scale)
            actual, expected = recipe.run(ours), self._call(form, theirs)
            if not _close(actual, expected, _TOLERANCE["float32"]):
                raise Mismatch("it is a rotation for some values only")
            if paddle.is_grad_enabled() and not _close(
                _gradients(actual, ours), _gradients(expected, theirs), _GRADIENT_TOLERANCE
            ):
                raise Mismatch("it has a rotation's values, but not its gradients")

    def _match_dtypes(self, recipe: Recipe, form: Form) -> Recipe:
        values = self._arguments(form)
        try:
            expected = self._call(form, values)
        except Refusal as refusal:
            if "is not registered" not in str(refusal.__cause__):
                raise
            # The CPU lacks many 16-bit kernels, addition among them. Tracing needs none.
            with scratch_program():
                return recipe.giving(_dtype_of(self._call(form, static_arguments(form))), form)
        recipe = recipe.giving(_dtype_of(expected), form)
        tolerance = max(_TOLERANCE[x.dtype] for x in form.arguments if is_float(x))
        if not _close(recipe.run(values), expected, tolerance):
            raise Mismatch("it is a rotation in float32, but not in these dtypes")
        return recipe

    def _places(self, form: Form) -> Places:
        return places_in(form, self._signature, self._roles)

    def _arguments(self, form: Form, scale: float = 1.0) -> list[Any]:
        table = cast(TensorSpec, form.arguments[self._places(form).cos])
        return random_arguments(form, table, scale)

    def _call(self, form: Form, values: Sequence[Any]) -> Any:
        args, kwargs = form.split(values)
        try:
            return self._function(*args, **kwargs)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"on small random inputs it raises {_summary(error)}") from error


def _close(actual: Any, expected: Any, tolerance: float) -> bool:
    """Each is a tensor, None, or a tuple of these."""
    if isinstance(actual, tuple):
        if type(expected) is not tuple or len(actual) != len(expected):
            return False
        return all(_close(a, b, tolerance) for a, b in zip(actual, expected, strict=True))
    if not (is_tensor(actual) and is_tensor(expected)):
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    ours, theirs = (x.astype("float64").numpy() for x in (actual, expected))
    return bool(np.all(np.abs(ours - theirs) <= tolerance * np.abs(ours).max(initial=0)))


def _gradients(result: Any, values: Sequence[Any]) -> tuple[Tensor | None, ...]:
    rng = np.random.default_rng(1)
    outputs = list(_tensors(result))
    inputs = [x for x in _tensors(values) if not x.stop_gradient]
    if any(x.stop_gradient for x in outputs):
        return ()
    incoming = [noise(rng, tuple(x.shape)) for x in outputs]
    try:
        # Not paddle.grad, which after an error fails in the user's next call too.
        paddle.autograd.backward(outputs, incoming)
    except Exception as error:
        raise Refusal(f"its backward pass raises {_summary(error)}") from error
    return tuple(x.grad for x in inputs)


def _dtype_of(result: Any) -> str:
    dtypes = sorted({dtype_name(x.dtype) for x in _tensors(result)})
    if len(dtypes) != 1:
        raise Mismatch(f"it returns {' and '.join(dtypes)}, and the op has one dtype for both")
    return dtypes[0]


def _tensors(values: Any) -> tuple[Tensor, ...]:
    return tuple(filter(is_tensor, values if isinstance(values, (list, tuple)) else [values]))


def _summary(error: Exception) -> str:
    """Without the hints and the C++ source line that Paddle adds."""
    first_line = str(error).strip().partition("\n")[0].partition(" (at ")[0]
    return f"{type(error).__name__}: {textwrap.shorten(first_line, 120)}"
