"""Finds out how Paddle has dealt a sequence to the ranks, which its tensors do not show."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn
from paddle.distributed import auto_parallel, fleet
from paddle.nn.layer.layers import HookRemoveHelper

from .distributed import is_distributed
from .layers import is_layer_call

# The methods of Paddle's plans that make their forward pre-hooks.
_REORDERS = "PrepareContextParallel.p2p_split_input_pre_hook"
_KEEPS_THE_ORDER = "PrepareContextParallel.all2all_split_input_pre_hook"
_RING_ATTENTION = "ContextParallel.p2p_reshard_pre_hook"
_AXIS = "sep"
_FLEET = vars(fleet.fleet)
_global_mesh = getattr(auto_parallel, "get_mesh", lambda: None)
# Fleet's groups and the global mesh when we last looked, and whether either splits sequences.
_last: tuple[object, object, bool] = None, None, False
_models: weakref.WeakKeyDictionary[nn.Layer, tuple[int, set[str]]] = weakref.WeakKeyDictionary()
_zigzag_ops: collections.deque[tuple[int, int]] = collections.deque(maxlen=4096)


def may_be_split(x: Any) -> bool:
    """A cheap test for every call. If it is false, no other check in this file is needed."""
    global _last
    groups, mesh, splits = _last
    if groups is not _FLEET.get("_hcg") or mesh is not _global_mesh():
        groups, mesh = _FLEET.get("_hcg"), _global_mesh()
        splits = fleet_degree() > 1 or (mesh is not None and _ranks_of(mesh) > 1)
        _last = groups, mesh, splits
    return splits or (hasattr(x, "is_dist") and x.is_dist())


def fleet_degree() -> int:
    """How many ranks share a sequence in fleet's manual parallelism."""
    groups = _FLEET.get("_hcg")  # Its getter raises before fleet.init.
    getters = ("get_sep_parallel_world_size", "get_context_parallel_world_size")
    degrees = [getattr(groups, name)() for name in getters if hasattr(groups, name)]
    # Without experts the groups have no getter for the context's degree.
    if groups is not None and hasattr(groups, "topology"):
        topology = groups.topology()
        if "context" in topology.get_hybrid_group_names():
            degrees.append(topology.get_dim("context"))
    return int(max(degrees, default=1))


@dataclasses.dataclass
class Zigzag:
    """A running layer whose tokens are in the order of ring attention."""

    ranks: int
    is_split: bool  # Whether the tensor that was asked about is sharded as those tokens are.
    keywords: Any  # Its keyword arguments, which dist.PrepareContextParallel does not reorder.

    def came_by_keyword(self, x: Tensor) -> bool:
        if not self.keywords:
            return False
        others = [y for y in paddle.utils.flatten(self.keywords) if type(y) is type(x)]
        if not isinstance(x, Tensor):
            return any(map(x.is_same, others))
        # Compares memory, since recompute passes on other objects for the same tensor.
        return any(_local(x)._is_shared_buffer_with(_local(y)) for y in others)


def zigzag_around(x: Tensor, seq_dim: int) -> Zigzag | None:
    """The reordering that x has been through, going by the layers that are running.

    When recompute runs a layer again they are gone, but its first run has been checked.
    """
    found = _running_plan()
    if found is None:
        return None
    is_inside, keywords = found
    mesh = x.process_mesh if is_distributed(x) else _global_mesh()
    ranks = 1 if mesh is None else _ranks_of(mesh)
    split = is_split(x, seq_dim, mesh)
    return Zigzag(ranks, split, keywords) if ranks > 1 and (is_inside or split) else None


def _running_plan() -> tuple[bool, Any] | None:
    """Whether we are inside the layer that reorders, and the arguments that were not reordered."""
    frame, call = inspect.currentframe(), None
    while frame is not None:
        if is_layer_call(frame):
            call = frame.f_locals
            hooks = _hooks_of(call["self"])
            if _REORDERS in hooks:
                return True, call["kwargs"]
            if _KEEPS_THE_ORDER in hooks:
                return None
        frame = frame.f_back
    if call is None:
        return None
    within = _hooks_within(call["self"])
    if _REORDERS in within:  # The hook is on a layer that has returned, such as the embedding.
        return False, call["kwargs"]
    # Ring attention needs that order, so a trainer has reordered all inputs, keywords included.
    return (False, {}) if _RING_ATTENTION in within else None


def is_split(x: Tensor, dim: int, mesh: Any = None) -> bool:
    """Whether the mesh axis of context parallelism shards `dim`. Pass `mesh` to save time."""
    if not is_distributed(x):
        return False
    names = (x.process_mesh if mesh is None else mesh).dim_names
    return _AXIS in names and bool(x.placements[names.index(_AXIS)].is_shard(dim))


def is_on_gpu(x: Tensor) -> bool:
    local = _local(x)
    return bool(local._is_initialized() and local.place.is_gpu_place())


def local_values(x: Tensor) -> NDArray[Any] | None:
    """This rank's shard, or None outside x's mesh. For a GPU's tensor the host has to wait."""
    local = _local(x)
    return local.numpy() if local._is_initialized() else None


def note_zigzag(ids: Any, ranks: int) -> None:
    """Remembers that a program's value `ids` is zigzag_positions for all of `ranks`."""
    if hasattr(ids, "get_defining_op") and hasattr(ids.get_defining_op(), "id"):
        _zigzag_ops.append((ids.get_defining_op().id(), ranks))


def is_made_from_zigzag(ids: Any, ranks: int) -> bool:
    return any((op.id(), ranks) in _zigzag_ops for op in _ops_behind(ids))


def tensors_behind(ids: Any) -> list[Tensor]:
    """The eager tensors, such as a layer's attributes, that a program makes `ids` from."""
    names = {op.attrs().get("parameter_name") for op in _ops_behind(ids)}
    return [x for tensors in recorder().params_dict.values() for x in tensors if x.name in names]


def recorder() -> Any:
    """Holds the eager tensors that the programs being traced have taken for weights."""
    try:
        from paddle.jit.dy2static import parameter_recorder
    except ImportError:  # Older versions of Paddle have it here.
        from paddle.jit.pir_dy2static import parameter_recorder
    return parameter_recorder._global_parameter_recorder


def _ops_behind(value: Any) -> Iterator[Any]:
    """The program's ops that its values depend on, leaving out those that give only a shape."""
    pending, seen = [value], set()
    while pending:
        op = pending.pop().get_defining_op()
        if op is not None and op.id() not in seen and not op.name().startswith("pd_op.shape"):
            seen.add(op.id())
            pending += [x for x in op.operands_source() if x.initialized()]
            yield op


def _hooks_within(model: nn.Layer) -> set[str]:
    """The hooks of all its sublayers, cached until any layer gets a new hook."""
    stamp = HookRemoveHelper.next_hook_id
    if _models.get(model, (None,))[0] != stamp:
        _models[model] = stamp, {hook for x in model.sublayers() for hook in _hooks_of(x)}
    return _models[model][1]


def _hooks_of(layer: nn.Layer) -> list[str]:
    """The function that made each of its forward pre-hooks."""
    hooks = layer._forward_pre_hooks.values()
    return [getattr(hook, "__qualname__", "").partition(".<locals>")[0] for hook in hooks]


def _ranks_of(mesh: Any) -> int:
    names = mesh.dim_names
    return mesh.shape[names.index(_AXIS)] if _AXIS in names else 1


def _local(x: Tensor) -> Tensor:
    return x._local_value() if x.is_dist() else x
