"""The vision towers that `from_config` knows, as data. `grids` has their arrangements."""

from __future__ import annotations

from . import grids
from .family import Family
from .keys import BASE

_TEN_THOUSAND = {BASE: 1e4}
_QWEN2_VL = Family(defaults=_TEN_THOUSAND, grid=grids.rows_then_columns)
_DINO_V3 = Family(defaults={BASE: 100}, grid=grids.in_whole_turns)

_LIKE_QWEN2_VL = """
    DFNRope_vision_transformer cohere_compass_vision dots3_note_vision_encoder
    ernie4_5_vl_moe_vision exaone4_5_vision glm4v_moe_vision glm4v_vision glm5_next_vision
    glm_ocr_vision llava_onevision1_5_vision mlcd_vision_model muse_glimmer_vision
    muse_spark_vision ovis2_5_vision paddleocr_vl_vision qwen2_5_omni_vision_encoder
    qwen2_5_vl_vision qwen2_vl_vision qwen3_5_moe_vision qwen3_5_vision
    qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision
    qwen4_moe_vision qwen4_vision video_llama_3_vision
"""

TOWERS = {
    **dict.fromkeys(_LIKE_QWEN2_VL.split(), _QWEN2_VL),
    **dict.fromkeys(("dinov3_vit", "eomt_dinov3", "sapiens2"), _DINO_V3),
    "gemma4_vision": Family(unsupported="pairs the halves of each axis's own part of the head"),
    "inkling2_vision": Family(
        defaults=_TEN_THOUSAND, grid=grids.columns_then_rows, pairing="adjacent"
    ),
    "kimi_k25_vision": Family(defaults=_TEN_THOUSAND, grid=grids.columns_and_rows_in_turn),
    "lfm3_vl_vision": Family(defaults={BASE: 1e6}, grid=grids.rows_then_columns),
    "llama4_vision_model": Family(
        defaults=_TEN_THOUSAND, grid=grids.columns_then_rows, pairing="adjacent"
    ),
    "minimax_m3_vl_vision": Family(defaults=_TEN_THOUSAND, grid=grids.time_rows_columns),
    "pixtral": Family(defaults=_TEN_THOUSAND, grid=grids.one_ladder_dealt_out),
    "step3p5_vision": Family(defaults=_TEN_THOUSAND, grid=grids.columns_then_rows),
}
