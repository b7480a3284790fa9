"""Runs a model's function beside the fused op, to find the convention that it follows."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import paddle

from .forms import INTEGERS, Form, ObjectSpec, TensorSpec, is_float
from .parameters import Places, example_forms, guess_roles, places_in, receiver_of
from .recipe import Recipe, recipes_for
from .refusals import Mismatch, Refusal, summary_of
from .results import are_close, dtype_of, gradients_of, tensors_in
from .samples import TRIALS, random_arguments, static_arguments
from .sandbox import eager_on_cpu, scratch_program
from .search import names_in_reach

# A few roundings, as a share of the largest value. Many functions compute float64 in float32.
_TOLERANCE = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-5, "float64": 1e-5}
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
        if not are_close(tensors_in(values), tensors_in(self._arguments(form)), 0):
            raise Mismatch("it changes its arguments in place")
        mismatch = Mismatch("its values are not those of any known convention")
        for recipe in recipes_for(form, self._places(form), returns_pair=bool(self._roles.k)):
            try:
                actual = recipe.run(values)
            except (TypeError, ValueError, IndexError):  # It is for other shapes or arguments.
                continue
            if are_close(actual, expected, _TOLERANCE["float32"]):
                try:
                    self._confirm(recipe, form)
                    return recipe
                except Mismatch as error:
                    mismatch = error
        raise mismatch

    def _confirm(self, recipe: Recipe, form: Form) -> None:
        for trial in range(len(TRIALS)):
            ours, theirs = self._arguments(form, trial), self._arguments(form, trial)
            actual, expected = recipe.run(ours), self._call(form, theirs)
            if not are_close(actual, expected, _TOLERANCE["float32"]):
                raise Mismatch("it is a rotation for some values only")
            if paddle.is_grad_enabled() and not are_close(
                gradients_of(actual, ours), gradients_of(expected, theirs), _TOLERANCE["float32"]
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
                return recipe.giving(dtype_of(self._call(form, static_arguments(form))), form)
        recipe = recipe.giving(dtype_of(expected), form)
        tolerance = max(_TOLERANCE[x.dtype] for x in form.arguments if is_float(x))
        if not are_close(recipe.run(values), expected, tolerance):
            raise Mismatch("it is a rotation in float32, but not in these dtypes")
        return recipe

    def _places(self, form: Form) -> Places:
        return places_in(form, self._signature, self._roles)

    def _arguments(self, form: Form, trial: int = 0) -> list[Any]:
        table = cast(TensorSpec, form.arguments[self._places(form).cos])
        return random_arguments(form, table, trial)

    def _call(self, form: Form, values: Sequence[Any]) -> Any:
        args, kwargs = form.split(values)
        try:
            return self._function(*args, **kwargs)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"on small random inputs it raises {summary_of(error)}") from error
