"""The vision towers that `from_config` knows. `grids` has their arrangements."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from . import grids
from .family import Family
from .keys import BASE, Entries, integer
from .schedules import LIQUID_ENCODER


def _tower(
    width: int,
    heads: int,
    grid: Callable[[int, float], grids.Grid] = grids.rows_then_columns,
    base: float = 1e4,
    pairing: str = "half",
    **defaults: Any,
) -> Family:
    return Family(base, width, heads, {BASE: base, **defaults}, grid=grid, pairing=pairing)


_QWEN2_VL = _tower(1280, 16, embed_dim=1280)
_MINIMAX_M3 = _tower(1280, 16, grids.time_rows_columns)
# Their released weights pair neighbours. transformers reorders them, under types of its own.
_KIMI_AS_RELEASED = _tower(1152, 16, grids.columns_and_rows_in_turn, pairing="adjacent")
_STEP_AS_RELEASED = dataclasses.replace(
    _tower(1536, 16, grids.columns_then_rows, pairing="adjacent", use_rope2d=True),
    harmless=("rope_max_freq", "rope_num_freqs"),  # For other values of `rope_freqs_for`.
)

_BY_TYPES = {
    "DFNRope_vision_transformer qwen2_vl_vision": _QWEN2_VL,
    """cohere_compass_vision ovis2_5_vision paddleocr_vl_vision qwen3_5_moe_vision qwen3_5_vision
    qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision
    qwen4_moe_vision qwen4_vision""": _tower(1152, 16),
    "dinov3_vit": _tower(384, 6, grids.in_whole_turns, 100),
    "dots3_note_vision_encoder": _tower(1536, 24),
    "eomt_dinov3 sapiens2": _tower(1024, 16, grids.in_whole_turns, 100),
    "ernie4_5_vl_moe_vision": _tower(1280, 16),
    "exaone4_5_vision qwen2_5_omni_vision_encoder qwen2_5_vl_vision": _tower(3584, 16),
    "gemma4_vision": Family(unsupported="pairs the halves of each axis's own part of the head"),
    "glm4v_moe_vision glm4v_vision": _tower(1536, 12),
    "glm5_next_vision glm_ocr_vision llava_onevision1_5_vision": _tower(1024, 16),
    "inkling2_vision": _tower(1024, 16, grids.columns_then_rows, pairing="adjacent"),
    "kimi_k25_vision": _tower(1152, 16, grids.columns_and_rows_in_turn),
    "lfm3_vl_vision": dataclasses.replace(_tower(1024, 16, base=1e6), schedule=LIQUID_ENCODER),
    "llama4_vision_model": _tower(768, 16, grids.columns_then_rows, pairing="adjacent"),
    "minimax_m3_vl_vision": _MINIMAX_M3,
    "mlcd_vision_model": _tower(1664, 16),
    "muse_glimmer_vision muse_spark_vision": _tower(1536, 16),
    "perception_encoder": _STEP_AS_RELEASED,
    "pixtral": _tower(1024, 16, grids.one_ladder_dealt_out),
    "step3p5_vision": _tower(1536, 16, grids.columns_then_rows),
    "video_llama_3_vision": _tower(768, 12),
}
TOWERS = {name: tower for types, tower in _BY_TYPES.items() for name in types.split()}

# Whole models whose tower's type is not their own with a suffix.
_TOWER_OF_MODEL = {
    "ernie4_5_moe_vl": "DFNRope_vision_transformer",
    "ernie4_5_vl": "DFNRope_vision_transformer",
    "mistral3": "pixtral",
    "step3p7": "perception_encoder",
}
_SUFFIXES = ("_vision", "_vision_encoder", "_vision_model")
_IN_A_TOWER = (
    *("patch_size", "spatial_patch_size", "image_size", "in_chans", "in_channels"),
    *("embed_dim", "out_hidden_size", "vt_hidden_size"),
)
_NOT_IN_A_TOWER = ("vision_config", "vocab_size", "max_position_embeddings")
# The first of these that a config has is used, since `hidden_size` may be the output's width.
WIDTHS = ("qkv_hidden_size", "vt_hidden_size", "embed_dim", "width", "hidden_size")
HEADS = ("vt_num_attention_heads", "heads", "num_attention_heads")


def looks_like_a_tower(config: Entries) -> bool:
    return not config.keys().isdisjoint(_IN_A_TOWER) and config.keys().isdisjoint(_NOT_IN_A_TOWER)


def tower_of(config: Entries) -> Family | None:
    """Released files give a tower its own type, the whole model's, another model's, or none."""
    name = str(config.get("model_type", ""))
    if name in TOWERS:
        return TOWERS[name]
    if name == "clip_vision_model" and config.get("rope_mode") == "3d":
        return _MINIMAX_M3
    if not looks_like_a_tower(config):
        return None
    if name in ("", "kimi_k25") and "vt_hidden_size" in config:
        return _KIMI_AS_RELEASED
    if not name and "spatial_patch_size" in config:  # Qwen2-VL has `embed_dim`, Qwen2.5-VL not.
        return Family(defaults={BASE: 1e4}, grid=grids.rows_then_columns)
    names = [_TOWER_OF_MODEL.get(name), *(name + suffix for suffix in _SUFFIXES)]
    return next((TOWERS[tower] for tower in names if tower in TOWERS), None)


def tower_sizes(known: Entries) -> Entries:
    """The attention's width and heads, under their usual names."""
    sizes = {}
    for keys in (WIDTHS, HEADS):
        if key := next((key for key in keys if key in known), None):
            sizes[keys[-1]] = integer(known, key)
    return sizes
