"""Moves a model's q/k norm into its rotation.

The norm layers are still called, so their pre-hooks run. At the calls that norm_sites.py has found
they return their input, and the rotation takes their weights. If it cannot, it runs them after all.
"""

from __future__ import annotations

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.incubate.nn import functional as incubate

from .._arguments import dtype_name, is_tensor
from .._compat import devices
from .._compat.amp import without_amp
from .._compat.constants import from_numpy
from .._compat.layers import attribute_dicts, copy_with, has_post_hooks
from .._compat.to_static import in_sot, read_by_sot_alone, translated_if_tracing, without_sot
from . import trials
from .bindings import Binding
from .code import calling_frame, facts_of, is_model_code, locals_of
from .norm_sites import QK_NORM, Site, sites_in
from .reads import Call, Reads, originals, stand_in
from .recipes import Norm
from .report import Entry, Refusal

_NOT_RMS = "its norm is not an RMSNorm of each head with one weight"
_RECENT_CALLS = 8
_sites: dict[CodeType, tuple[list[Site], Entry]] = {}
_users: collections.Counter[type] = collections.Counter()  # Of each class whose forward is ours.


class _Pending(NamedTuple):
    caller: FrameType
    rotation: object
    argument: int | str
    norm: Norm
    apply: Callable[[Tensor], Tensor]
    entry: Entry


class Taken(list[_Pending]):
    """The norms that one call of a rotation owes."""

    def by_index(
        self, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> dict[int, Norm]:
        """A tensor that is passed twice has no one index, and gets -1."""
        given, ids = dict([*enumerate(args), *kwargs.items()]), [*map(id, tensors)]
        own = [(id(given[x.argument]), x.norm) for x in self]
        return {ids.index(key) if ids.count(key) == 1 else -1: norm for key, norm in own}

    def count_as_fused(self) -> None:
        self[0].entry.fused += 1

    def applied(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        self[0].entry.unfused += 1
        self[0].entry.reason = self[0].entry.reason or "the rotation could not take it"
        apply = {x.argument: x.apply for x in self}
        args = [apply[i](x) if i in apply else x for i, x in enumerate(args)]
        return args, {name: apply[name](x) if name in apply else x for name, x in kwargs.items()}


class _Deferred(threading.local):
    norms: Sequence[_Pending] = ()

    def take(self, rotation: object) -> Taken:
        caller = calling_frame()
        own = Taken(x for x in self.norms if x.caller is caller and x.rotation is rotation)
        self.norms = (
            [x for x in self.norms if x.caller is caller and x.rotation is not rotation]
            if own
            else self.norms
        )
        return own


deferred = _Deferred()


class _NormForward:
    """Stands in for the forward of a class of norms."""

    def __init__(self, original: FunctionType) -> None:
        self._original, self._reads = original, Reads(original)
        self._recent: list[tuple[list[object], tuple[float, float] | str]] = []

        @read_by_sot_alone
        @functools.wraps(original)
        def forward(layer: nn.Layer, *args: Any, **kwargs: Any) -> Any:
            if in_sot():
                return original(layer, *args, **kwargs)
            caller = calling_frame()
            is_at_a_site = caller.f_code in _sites and len(args) == 1 and not kwargs
            if is_at_a_site and without_sot(self._defer, caller, layer, *args):
                return args[0]
            return translated_if_tracing(original)(layer, *args, **kwargs)

        self.forward = forward

    def _defer(self, caller: FrameType, layer: nn.Layer, x: Tensor) -> bool:
        sites, entry = _sites[caller.f_code]
        owner, line = locals_of(caller).get("self"), caller.f_lineno
        sites = [y for y in sites if line in y.lines and getattr(owner, y.attribute, None) is layer]
        if len(sites) != 1 or type(x) is not Tensor:
            return False
        rotation = caller.f_globals.get(sites[0].rotation)
        if (
            has_post_hooks(layer)
            or "forward" in vars(layer)
            or type(layer).forward is not self.forward
        ):
            verdict: tuple[float, float] | str = "a hook or a wrapper reads the norm's result"
        elif (
            type(rotation) is not FunctionType
            or rotation not in originals
            or x.ndim not in sites[0].ranks
        ):
            verdict = "the norm's result does not go straight to a replaced function"
        elif x.is_dist() or (devices.OTHER_DEVICES and devices.on_other_device([x])):
            verdict = "its tensors are distributed, or on a device that we have no kernels for"
        else:
            verdict = self._verdict(layer, x)
        if isinstance(verdict, str):
            entry.reason = verdict
            entry.unfused += sites[0] is _sites[caller.f_code][0][0]
            return False
        (weight,) = attribute_dicts(layer)[1].values()
        apply = functools.partial(self._original, layer)
        pending = _Pending(
            caller, rotation, sites[0].argument, Norm(weight, *verdict), apply, entry
        )
        # An exception may have left some of a frame that has ended.
        running = (
            [*_frames(caller)] if any(y.caller is not caller for y in deferred.norms) else [caller]
        )
        deferred.norms = [*(y for y in deferred.norms if y.caller in running), pending]
        return True

    def _verdict(self, layer: nn.Layer, x: Tensor) -> tuple[float, float] | str:
        """Its eps and its weight's offset, or why it has none."""
        try:
            # A head's width and its dtype stand for x, whose other sizes a norm has no use for.
            outline = (layer, x.ndim, x.shape[-1], x.dtype)
            key = Call(self._reads, outline, {}).key
            for seen, verdict in self._recent:
                if seen == key:
                    return verdict
            if devices.is_capturing():
                return "its first call came while a CUDA graph was captured"
            key = self._reads.learn(outline, {}).key
            verdict = self._judge(layer, x)
        except Refusal as refusal:
            verdict = str(refusal)
        self._recent = [(key, verdict), *self._recent[: _RECENT_CALLS - 1]]
        return verdict

    def _judge(self, layer: nn.Layer, x: Tensor) -> tuple[float, float]:
        """On the CPU, with noise for the weight too, whose real values may all be 0 or 1."""
        parameters, width, cpu = attribute_dicts(layer)[1], x.shape[-1], paddle.CPUPlace()
        dtypes = (
            dtype_name(x.dtype),
            *(dtype_name(y.dtype) for y in parameters.values() if y is not None),
        )
        fits = dtypes[0] in ("float16", "bfloat16", "float32") and dtypes[-1] in (
            dtypes[0],
            "float32",
        )
        if [y is not None and y.shape for y in parameters.values()] != [[width]] or not fits:
            raise Refusal(f"{_NOT_RMS}, in a dtype that the kernel takes")
        rng = np.random.default_rng(0)
        weight, data = (
            rng.uniform(1.5, 4, width) * np.resize([1, -1], width),
            rng.standard_normal((*(3, 5, 2)[4 - x.ndim :], width)),
        )
        reads = Reads(_with_a_formula_for_paddles_kernel(self._original))

        given_tensors: set[CodeType] = set()  # Other code, such as a config's, sees no size.

        def note(frame: FrameType) -> None:
            if any(map(is_tensor, frame.f_locals.values())):
                given_tensors.add(frame.f_code)

        def run(data: Any, dtype: str = "float32", weight_dtype: str = "float32") -> Tensor:
            with without_amp():
                x, w = (
                    trials.cast(from_numpy(y.astype(np.float32), cpu), z)
                    for y, z in ((data, dtype), (weight, weight_dtype))
                )
            call = reads.learn((copy_with(layer, dict.fromkeys(parameters, w)), x), {})
            if len(call.tensors) != 2:
                raise Refusal(_NOT_RMS)
            with trials.trial(), paddle.no_grad(), reads.restored(call):
                result = trials.run(reads, call, [x], note)
                if (
                    Call(reads, call.args, {}).state() != call.state()
                    or type(result) is not Tensor
                    or result.shape != x.shape
                ):
                    raise Refusal(_NOT_RMS)
            return result

        try:
            dtype = dtype_name(run(data, *dtypes).dtype)
        except Refusal as refusal:
            if not trials.lacks_a_kernel(refusal) or dtypes[0] != dtypes[1]:
                raise
            dtype = dtype_name(run(data, "float64", "float64").dtype).replace("float64", dtypes[0])
        if any(y.has_thresholds or y.reads_lengths for y in map(facts_of, given_tensors)):
            raise Refusal("its norm may depend on sizes or values")
        if dtype != dtypes[0]:
            raise Refusal(f"its norm turns {dtypes[0]} into {dtype}")
        # Tiny data shows eps, and large data a norm that clips. eps is a number that it can read.
        data *= np.resize([1e-4, 1e-2, 1, 1e6, 3], data.shape[:-1])[..., None]
        with without_amp():
            result = run(data).numpy()
        numbers = [
            *reads.learn((layer,), {}).key,
            *(y for code in reads.codes for y in facts_of(code).constants),
            0.0,
        ]
        for eps, offset in itertools.product(
            (y for y in numbers if type(y) is float and y >= 0), (0.0, 1.0)
        ):
            expected = (
                data / np.sqrt((data * data).mean(-1, keepdims=True) + eps) * (weight + offset)
            )
            if np.allclose(result, expected, rtol=1e-5, atol=0):
                return eps, offset
        raise Refusal(_NOT_RMS)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _rms_norm_ext(x: Tensor, scale: Tensor, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
    wide = x.astype("float32")
    inverse = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + epsilon)
    return (wide * inverse * scale.astype("float32")).astype(scale.dtype), inverse


def _with_a_formula_for_paddles_kernel(forward: FunctionType) -> FunctionType:
    """For judging only: the CPU has no fused_rms_norm_ext."""
    kernel = getattr(incubate, "fused_rms_norm_ext", forward)
    scope = {name: _rms_norm_ext if x is kernel else x for name, x in forward.__globals__.items()}
    return FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)


def fuse_norms(
    kinds: Iterable[type], layers: Sequence[nn.Layer] | None, restore: ExitStack
) -> list[Entry]:
    """For these classes of attention. Without `layers`, their norms may be of any class."""
    entries = []
    for kind in kinds:
        methods = [
            x for x in vars(kind).values() if type(x) is FunctionType and x.__name__ != "__init__"
        ]
        codes = [getattr(x, "__wrapped__", x).__code__ for x in methods]
        codes = [x for x in codes if any(map(QK_NORM.fullmatch, x.co_names)) and x not in _sites]
        norms = {
            type(norm)
            for layer in layers or ()
            for name, norm in layer.named_children()
            if isinstance(layer, kind) and QK_NORM.fullmatch(name)
        }
        if not codes or not (norms or layers is None):
            continue
        entry = Entry(name=f"the q/k norm of {kind.__module__}.{kind.__qualname__}")
        try:
            found = {code: sites for code in codes if (sites := sites_in(code))}
        except Refusal as refusal:
            found, entry.reason = {}, str(refusal)
        entries += [entry] if found or entry.reason else []
        for code, sites in found.items():
            _sites[code] = sites, entry
            restore.callback(_sites.pop, code)
        for norm in (norms or _rms_norms(nn.Layer)) if found else ():
            owner = next(x for x in norm.__mro__ if "forward" in vars(x))
            if is_model_code(owner):
                _replace_forward(owner, restore)
            else:
                entry.reason = _NOT_RMS
    return entries


def _rms_norms(base: type) -> set[type]:
    own = {base} if "rmsnorm" in base.__name__.lower() and is_model_code(base) else set()
    return own.union(*map(_rms_norms, base.__subclasses__()))


def _replace_forward(owner: type, restore: ExitStack) -> None:
    """Patches of several models may share a class of norms."""
    binding = Binding(owner, "forward")

    def release() -> None:
        _users[owner] -= 1
        if not _users[owner] and (ours := binding.get()) in originals:
            binding.swap(ours, originals.pop(ours))

    if not _users[owner] and type(original := binding.get()) is FunctionType:
        binding.swap(original, ours := _NormForward(original).forward)
        stand_in(ours, original)
    _users[owner] += 1
    restore.callback(release)
