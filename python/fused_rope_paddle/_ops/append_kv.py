"""The write to a KV cache: custom_ops/ops/append_kv.cc."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from paddle import Tensor, in_dynamic_mode, is_grad_enabled

from .._compat.autograd import note_change
from .._compat.copied_views import refuse_copied_views
from . import norm
from .dispatch import Attributes, Inputs, Op

_CACHES = slice(3, 5)
_WAY_OUT = "Take the view once, outside the function, and pass it in or keep it on the layer."


class AppendKv(Op):
    """Its inputs are q, k, v, both caches, slots, both weights, frequencies and position_ids."""

    def __init__(self, input_names: Mapping[str, str], /, **attributes: object) -> None:
        float8 = norm.FLOAT8 if norm.HAS_FLOAT8 else ""
        super().__init__("fused_rope_append_kv", input_names, float8=float8, **attributes)

    def __call__(self, *inputs: Tensor | None, **changes: object) -> Sequence[Tensor]:
        if not in_dynamic_mode():
            raise NotImplementedError(
                "append_kv needs eager mode: a static program would not know that the caches change"
            )
        if is_grad_enabled():
            for i, x in enumerate(inputs):
                if isinstance(x, Tensor) and not x.stop_gradient and x.is_floating_point():
                    name = self._parsed.input_names[i]
                    raise ValueError(
                        f"{name} must not want a gradient: append_kv is for inference. "
                        "Use paddle.no_grad()."
                    )
        caches = inputs[_CACHES]
        refuse_copied_views(("k_cache", "v_cache"), caches, _WAY_OUT)
        outputs = super().__call__(*inputs, **changes)
        for cache in caches:
            note_change(cache)
        return outputs

    def prepare(self, inputs: Inputs, is_distributed: bool) -> tuple[Inputs, Attributes]:
        named = zip(self._parsed.input_names, inputs, strict=True)
        names = " and ".join(name for name, x in named if x is not None and x.is_dist())
        raise ValueError(f"{names} must not be distributed: give append_kv each rank's own tensors")
