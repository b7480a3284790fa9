"""The rotation by tables that broadcast: custom_ops/ops/apply.cc."""

from __future__ import annotations

from paddle import in_dynamic_mode, is_grad_enabled

from .._arguments import is_tensor, require_choice, require_flag, require_integer
from .dispatch import Op, made_once
from .norm import with_qk_norm
from .rotation import PAIRINGS, UNAMBIGUOUS


@made_once
def apply_op(
    has_k: bool,
    learned: bool,
    unsqueeze_dim: int | None,
    pairing: str,
    per_pair: bool | None,
    rotary_start: int,
    inverse: bool,
    normalised: str,
    eps: float,
    weight_offset: float,
) -> Op:
    dim = 0 if unsqueeze_dim is None else require_integer("unsqueeze_dim", unsqueeze_dim, -4, 2)
    name = f"fused_rope_apply_{'qk' if has_k else 'q'}{'_learned' if learned else ''}"
    name, of_norm = with_qk_norm(name, has_k, normalised, eps, weight_offset)
    pairing = require_choice("pairing", pairing, (*PAIRINGS, "adjacent_to_half"))
    return Op(
        name,
        **of_norm,
        unsqueezes=unsqueeze_dim is not None,
        unsqueeze_dim=dim,
        pairing=pairing + UNAMBIGUOUS if per_pair is None else pairing,
        per_pair=per_pair is not None and require_flag("per_pair", per_pair),
        rotary_start=require_integer("rotary_start", rotary_start, 0),
        inverse=require_flag("inverse", inverse),
    )


def are_learned(cos: object, sin: object) -> bool:
    if not (is_tensor(cos) and is_tensor(sin)) or (cos.stop_gradient and sin.stop_gradient):
        return False
    return is_grad_enabled() or not in_dynamic_mode()  # A program may be differentiated later.
