"""Fused rotary position embedding for PaddlePaddle."""

from .functional import fused_rotary_position_embedding

__all__ = ["fused_rotary_position_embedding"]
