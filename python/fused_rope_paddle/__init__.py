"""Fused rotary position embedding for PaddlePaddle."""

from ._self_check import is_starting as _self_check_is_starting

# `python -m fused_rope_paddle` runs this file first, and must outlive a crash in these imports.
if not _self_check_is_starting():
    # First, to explain a Paddle that is missing or has changed.
    from . import _build_info, apex  # noqa: F401
    from ._compat import static_gradients as _static_gradients
    from ._patching import Patch, patch
    from ._unfused.switch import unfused
    from .attention import SelfMultiheadAttention
    from .functional import (
        apply_rotary_pos_emb,
        fused_partial_rope,
        fused_rotary_position_embedding,
    )
    from .layer import RotaryEmbedding
    from .mla import split_mla_kv
    from .norm import rms_norm_rope
    from .positions import grid_positions, packed_positions, zigzag_positions
    from .softmax import masked_softmax_dropout

    _static_gradients.install()

__version__ = "0.3.0"
__all__ = [
    "Patch",
    "RotaryEmbedding",
    "SelfMultiheadAttention",
    "apex",
    "apply_rotary_pos_emb",
    "fused_partial_rope",
    "fused_rotary_position_embedding",
    "grid_positions",
    "masked_softmax_dropout",
    "packed_positions",
    "patch",
    "rms_norm_rope",
    "split_mla_kv",
    "unfused",
    "zigzag_positions",
]
