"""Moves a model's q/k norm into its rotation.

The norm layers are still called, so their pre-hooks run. At the calls that norm_sites.py has found
they return their input, and the rotation takes their weights. If it cannot, it runs them after all.
"""

from __future__ import annotations

import collections
import functools
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from paddle import Tensor, nn

from .._compat import devices
from .._compat.layers import attribute_dicts, has_post_hooks
from .._compat.to_static import in_sot, read_by_sot_alone, translated_if_tracing, without_sot
from .._unfused.switch import is_unfused
from .bindings import Binding
from .code import calling_frame, is_model_code, locals_of
from .norm_judging import NOT_RMS, eps_and_offset
from .norm_sites import QK_NORM, Site, sites_in
from .reads import Call, Reads, originals, stand_in
from .recipes import Norm, Norms
from .report import Entry, Refusal

_Verdict = tuple[float, float] | str  # A norm's eps and its weight's offset, or why it has none.
_RECENT_CALLS = 8
_sites: dict[CodeType, tuple[list[Site], Entry]] = {}
_users: collections.Counter[type] = collections.Counter()  # The patches that use each class.


class _Pending(NamedTuple):
    caller: FrameType
    rotation: object
    argument: int | str
    norm: Norm
    apply: Callable[[Tensor], Tensor]
    entry: Entry


class Taken(list[_Pending]):
    """The deferred norms that one call of a rotation has to apply."""

    def by_index(self, call: Call) -> Norms:
        """A tensor that is passed twice gets the index -1, which no recipe takes."""
        given, ids = dict([*enumerate(call.args), *call.kwargs.items()]), [*map(id, call.tensors)]
        own = [(id(given[x.argument]), x.norm) for x in self]
        return {ids.index(key) if ids.count(key) == 1 else -1: norm for key, norm in own}

    def count_as_fused(self) -> None:
        self[0].entry.fused += 1

    def applied(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments after the norm layers' own code has run on them."""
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
        if own:
            self.norms = [
                x for x in self.norms if x.caller is caller and x.rotation is not rotation
            ]
        return own


deferred = _Deferred()


class _NormForward:
    """Stands in for the forward of a class of norms."""

    def __init__(self, original: FunctionType) -> None:
        self._original, self._reads = original, Reads(original)
        self._recent: list[tuple[list[object], _Verdict]] = []

        @read_by_sot_alone
        @functools.wraps(original)
        def forward(layer: nn.Layer, *args: Any, **kwargs: Any) -> Any:
            if in_sot():
                return original(layer, *args, **kwargs)
            caller = calling_frame()
            is_at_a_site = caller.f_code in _sites and len(args) == 1 and not kwargs
            if (
                is_at_a_site
                and not is_unfused.get()
                and without_sot(self._defer, caller, layer, *args)
            ):
                return args[0]
            return translated_if_tracing(original)(layer, *args, **kwargs)

        self.forward = forward

    def _defer(self, caller: FrameType, layer: nn.Layer, x: Tensor) -> bool:
        """Leaves this norm to the rotation that `caller` calls next, if that can take it."""
        all_sites, entry = _sites[caller.f_code]
        owner, line = locals_of(caller).get("self"), caller.f_lineno
        at_this_line = (y for y in all_sites if line in y.lines)
        sites = [y for y in at_this_line if getattr(owner, y.attribute, None) is layer]
        if len(sites) != 1 or type(x) is not Tensor:
            return False
        site, rotation = sites[0], caller.f_globals.get(sites[0].rotation)
        is_wrapped = "forward" in vars(layer) or type(layer).forward is not self.forward
        is_replaced = type(rotation) is FunctionType and rotation in originals
        if is_wrapped or has_post_hooks(layer):
            verdict: _Verdict = "a hook or a wrapper reads the norm's result"
        elif not is_replaced or x.ndim not in site.ranks:
            verdict = "the norm's result does not go straight to a replaced function"
        elif x.is_dist() or (devices.OTHER_DEVICES and devices.on_other_device([x])):
            verdict = "its tensors are distributed, or on a device that we have no kernels for"
        else:
            verdict = self._verdict(layer, x)
        if isinstance(verdict, str):
            entry.reason = verdict
            entry.unfused += site is all_sites[0]  # The norms of q and k count as one call.
            return False
        (weight,) = attribute_dicts(layer)[1].values()
        norm, apply = Norm(weight, *verdict), functools.partial(self._original, layer)
        norms = deferred.norms
        if any(y.caller is not caller for y in norms):  # An exception may have ended their frames.
            running = [frame for frame, _ in traceback.walk_stack(caller)]
            norms = [y for y in norms if y.caller in running]
        deferred.norms = [*norms, _Pending(caller, rotation, site.argument, norm, apply, entry)]
        return True

    def _verdict(self, layer: nn.Layer, x: Tensor) -> _Verdict:
        try:
            # x's other sizes are left out: they change often, and no RMSNorm reads them.
            outline = (layer, x.ndim, x.shape[-1], x.dtype)
            key = Call(self._reads, outline, {}).key
            for seen, verdict in self._recent:
                if seen == key:
                    return verdict
            if devices.is_capturing():
                return "its first call came while a CUDA graph was captured"
            key = self._reads.learn(outline, {}).key
            verdict = eps_and_offset(self._original, layer, x)
        except Refusal as refusal:
            verdict = str(refusal)
        self._recent = [(key, verdict), *self._recent[: _RECENT_CALLS - 1]]
        return verdict


def fuse_norms(
    kinds: Iterable[type[nn.Layer]], layers: Sequence[nn.Layer] | None, restore: ExitStack
) -> list[Entry]:
    """Takes the norms in these classes. Without `layers`, every RMSNorm class is prepared."""
    entries = []
    for kind in kinds:
        methods = [x for x in vars(kind).values() if type(x) is FunctionType]
        codes = [getattr(x, "__wrapped__", x).__code__ for x in methods if x.__name__ != "__init__"]
        codes = [x for x in codes if any(map(QK_NORM.fullmatch, x.co_names)) and x not in _sites]
        children = (y for x in layers or () if isinstance(x, kind) for y in x.named_children())
        norms = {type(norm) for name, norm in children if QK_NORM.fullmatch(name)}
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
                entry.reason = NOT_RMS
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
