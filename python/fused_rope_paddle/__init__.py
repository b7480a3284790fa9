"""Fused rotary position embedding for PaddlePaddle."""

from . import apex
from .functional import fused_rotary_position_embedding
from .layer import RotaryEmbedding
from .norm import rms_norm_rope
from .patching import patch
from .positions import packed_positions, zigzag_positions

__all__ = [
    "RotaryEmbedding",
    "apex",
    "fused_rotary_position_embedding",
    "packed_positions",
    "patch",
    "rms_norm_rope",
    "zigzag_positions",
]
