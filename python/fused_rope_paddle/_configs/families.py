"""The model types that `from_config` knows, as data. `Family` says what each field means.

A row starts with the default base, hidden size and number of heads. A type's name also stands
for that name with "_text" or "_text_model" after it.
"""

from __future__ import annotations

import dataclasses
from typing import Final

from .._rope.scaling import ORIGINAL_LENGTH
from . import kinds
from .axes import InBlocks, Interleaved, row_and_column_in_turn, space_then_time
from .family import Family
from .keys import BASE, INDEXED, SHARE, SLIDING
from .schedules import SCHEDULES

ADJACENT = "adjacent"
HEAD, NOPE, ROPE = "head_dim", "qk_nope_head_dim", "qk_rope_head_dim"
LAYERS, SCALING, WINDOW = "num_hidden_layers", "rope_scaling", "sliding_window"
_INDEXED = (INDEXED,)
_SLIDING_IF_ANY: Final = "sliding, if there is a window"


def _llama3(factor: float, original: int, low: float = 1, high: float = 4) -> dict[str, object]:
    bounds = {"low_freq_factor": low, "high_freq_factor": high}
    return {"rope_type": "llama3", "factor": factor, ORIGINAL_LENGTH: original, **bounds}


def _yarn(factor: float, original: int, **more: float) -> dict[str, object]:
    return {"rope_type": "yarn", "factor": factor, ORIGINAL_LENGTH: original, **more}


_APERTUS = _llama3(8, 8192)
_CWM = _llama3(16, 8192)
_HIGGS_AUDIO = _llama3(32, 1024, 0.125, 0.5)
_GPT_OSS = _yarn(32, 4096, truncate=False)
_MINISTRAL_3 = _yarn(16, 16384, mscale=1, mscale_all_dim=1)
_MISTRAL_4 = _yarn(128, 8192, mscale=1, mscale_all_dim=1)

_GLM_4V = InBlocks((8, 12, 12))
_QWEN2_VL = InBlocks((16, 24, 24))
_QWEN3_VL = Interleaved((24, 20, 20))
_QWEN3_5 = Interleaved((11, 11, 10))

_ERNIE_VL = Family(
    5e5,
    2560,
    20,
    {"freq_allocation": 20, "compression_ratio": 1},
    pairing=ADJACENT,
    axes=space_then_time,
    harmless=("rope_3d",),
)
_GEMMA_4 = Family(None, 2304, 8, {HEAD: 256, "global_head_dim": 512}, kinds=kinds.GEMMA_4)
_MODERNBERT = Family(None, 768, 12, kinds=kinds.MODERNBERT, harmless=("position_embedding_type",))
_QWEN3_ASR = Family(5e6, 4096, 32, {HEAD: 128}, axes=_QWEN3_VL)
_NO_ROTATION = Family(rotating="none")

_IN_TRANSFORMERS = {
    "afmoe": Family(1e4, 2048, 16, {HEAD: 128, WINDOW: 1024}, rotating="sliding"),
    "apertus": Family(1.2e7, 4096, 32, {SCALING: _APERTUS}),
    "apertus1p5": Family(1.2e7, 4096, 32, {SCALING: _APERTUS}),
    "arcee": Family(1e4, 2560, 32),
    "aria": Family(1e4, 4096, 32),
    "axk1": Family(1e4, 7168, 64, {NOPE: 128, ROPE: 64}, pairing=ADJACENT),
    "axk2": Family(1e4, 2048, 32, {NOPE: 64, ROPE: 32}, pairing=ADJACENT, other_kinds=_INDEXED),
    "bailing_hybrid": Family(
        6e6, 2560, 32, {NOPE: 128, ROPE: 64, "use_mla_nope": False}, pairing=ADJACENT
    ),
    "bamba": Family(1e4, 4096, 32, {SHARE: 0.5}),
    "beam": Family(None, 5120, 48, {HEAD: 128}, kinds=kinds.BEAM),
    "bitnet": Family(5e5, 2560, 20),
    "blt_global_transformer": Family(5e5, 2048, 16, pairing=ADJACENT),
    "blt_local_decoder": Family(5e5, 1024, 16, pairing=ADJACENT),
    "blt_local_encoder": Family(5e5, 1024, 16, pairing=ADJACENT),
    "blt_patcher": Family(1e4, 768, 12, pairing=ADJACENT),
    "chameleon": Family(1e4, 4096, 32),
    "codegen": Family(1e4, 4096, 16, {BASE: 1e4, "rotary_dim": 64}, pairing=ADJACENT),
    "cohere": Family(5e5, 8192, 64, pairing=ADJACENT),
    "cohere2": Family(1e4, 8192, 64, {WINDOW: 4096}, pairing=ADJACENT, rotating="sliding"),
    "cohere2_moe": Family(
        1e4,
        8192,
        64,
        {
            HEAD: 128,
            WINDOW: 4096,
            "prefix_dense_sliding_window_pattern": 1,
            "first_k_dense_replace": 0,
        },
        pairing=ADJACENT,
        rotating="sliding",
    ),
    "cohere_asr_v2_decoder": Family(1e4, 1024, 8, {HEAD: 128}),
    "cohere_asr_v2_encoder": Family(1e4, 1280, 8),
    "cohere_compass": Family(1e4, 8192, 64, axes=_QWEN3_VL),
    "cosmos3_edge": Family(1e8, 2048, 16, {HEAD: 128}, axes=_QWEN3_VL),
    "csm": Family(5e5, 2048, 32),
    "csm_depth_decoder_model": Family(5e5, 1024, 8),
    "cwm": Family(1e6, 6144, 48, {HEAD: 128, WINDOW: 8192, SCALING: _CWM}),
    "dbrx": Family(1e4, 2048, 16),
    "deepseek_ocr2": Family(1e4, 4096, 32),
    "deepseek_ocr2_encoder": Family(1e4, 4096, 32),
    "deepseek_v2": Family(1e4, 4096, 32, {NOPE: 128, ROPE: 64}, pairing=ADJACENT),
    "deepseek_v3": Family(1e4, 7168, 128, {NOPE: 128, ROPE: 64}, pairing=ADJACENT),
    "deepseek_v32": Family(
        1e4, 7168, 128, {NOPE: 128, ROPE: 64}, pairing=ADJACENT, other_kinds=_INDEXED
    ),
    "deepseek_v4": Family(
        None,
        4096,
        64,
        {HEAD: 512, SHARE: 0.125, "compress_rope_theta": 1.6e5},
        pairing=ADJACENT,
        kinds=kinds.DEEPSEEK_V4,
        trailing=True,
    ),
    "dia_decoder": Family(1e4, 2048, 16, {HEAD: 128}),
    "dia_encoder": Family(1e4, 1024, 16, {HEAD: 128}),
    "diffllama": Family(1e4, 2048, 32),
    "diffusion_gemma": _GEMMA_4,
    "doge": Family(1e4, 1024, 8),
    "dory": Family(None, 2560, 16, {HEAD: 256}, kinds=kinds.DORY),
    "dots1": Family(1e4, 4608, 32),
    "dots3_note": Family(
        None,
        5120,
        128,
        {NOPE: 128, ROPE: 64, "swa_qk_nope_head_dim": 192},
        pairing=ADJACENT,
        kinds=kinds.DOTS_3,
    ),
    "dots3_note_audio_encoder": Family(1e4, 1280, 20, {SHARE: 0.5}),
    "embedding_gemma2": Family(
        None, 512, 4, {HEAD: 256, "global_head_dim": 512}, kinds=kinds.EMBEDDING_GEMMA_2
    ),
    "emu3": Family(1e6, 4096, 32),
    "ergo": Family(None, 8192, 64, pairing=ADJACENT, kinds=kinds.ERGO),
    "ernie4_5": Family(5e5, 1024, 16, {HEAD: 128}, pairing=ADJACENT),
    "ernie4_5_moe": Family(5e5, 2560, 20, pairing=ADJACENT),
    "ernie4_5_vl_moe": _ERNIE_VL,
    "esm": Family(1e4, 768, 12, {BASE: 1e4, "position_embedding_type": "absolute"}),
    "esmc": Family(1e4, 2560, 40),
    "eurobert": Family(1e4, 768, 12),
    "evolla": Family(5e5, 4096, 32),
    "exaone": Family(5e5, 4096, 32),
    "exaone4": Family(1e4, 4096, 32, {WINDOW: 4096}, rotating=_SLIDING_IF_ANY),
    "exaone_moe": Family(1e4, 4096, 32, {WINDOW: 4096}, rotating=_SLIDING_IF_ANY),
    "falcon": Family(1e4, 4544, 71, {BASE: 1e4}),
    "falcon_h1": Family(1e4, 4096, 32, other_kinds=("hybrid",)),
    "flex_olmo": Family(5e5, 4096, 32),
    "flint": Family(1e4, 2048, 32, {HEAD: 128, WINDOW: 513}, rotating="sliding"),
    "gemma": Family(1e4, 3072, 16, {HEAD: 256, BASE: 1e4}),
    "gemma2": Family(1e4, 2304, 8, {HEAD: 256, WINDOW: 4096, BASE: 1e4}),
    "gemma3": Family(None, 2304, 8, {HEAD: 256}, kinds=kinds.GEMMA_3),
    "gemma3n": Family(None, 2048, 8, {HEAD: 256}, kinds=kinds.GEMMA_3),
    "gemma4": _GEMMA_4,
    "gemma4_unified": _GEMMA_4,
    "glm": Family(1e4, 4096, 32, {HEAD: 128, SHARE: 0.5, BASE: 1e4}, pairing=ADJACENT),
    "glm4": Family(1e4, 4096, 32, {HEAD: 128, SHARE: 0.5, BASE: 1e4}, pairing=ADJACENT),
    "glm4_moe": Family(1e4, 4096, 96, {SHARE: 0.5, BASE: 1e4}),
    "glm4_moe_lite": Family(1e4, 2048, 20, {NOPE: 192, ROPE: 64}, pairing=ADJACENT),
    "glm4v": Family(1e4, 4096, 32, pairing=ADJACENT, axes=_GLM_4V),
    "glm4v_moe": Family(1e4, 4096, 96, {SHARE: 0.5}, axes=_GLM_4V),
    "glm_image": Family(1e4, 4096, 32, axes=_GLM_4V),
    "glm_moe_dsa": Family(
        1e4, 6144, 64, {NOPE: 192, ROPE: 64}, pairing=ADJACENT, other_kinds=_INDEXED
    ),
    "glm_ocr": Family(1e4, 1024, 16, pairing=ADJACENT, axes=_GLM_4V),
    "glmasr_encoder": Family(1e4, 1280, 20, {SHARE: 0.5}),
    "gpt_neox": Family(1e4, 6144, 64, {SHARE: 0.25, BASE: 1e4}),
    "gpt_neox_japanese": Family(1e4, 2560, 32, {BASE: 1e4}),
    "gpt_oss": Family(1.5e5, 2880, 64, {HEAD: 64, WINDOW: 128, SCALING: _GPT_OSS}),
    "gptj": Family(1e4, 4096, 16, {BASE: 1e4, "rotary_dim": 64}, pairing=ADJACENT),
    "gradium_phonon_tts": Family(1e4, 768, 12),
    "granite": Family(1e4, 4096, 32),
    "granite4_vision": Family(1e4, 4096, 32),
    "granite_docling": Family(1e4, 1024, 16),
    "granite_swa": Family(1e4, 2560, 20, {WINDOW: 128}),
    "granitemoe": Family(1e4, 4096, 32),
    "granitemoe_swa": Family(1e4, 4096, 32, {WINDOW: 128}),
    "granitemoehybrid": Family(1e4, 4096, 32, {"position_embedding_type": "nope"}),
    "granitemoeshared": Family(1e4, 4096, 32),
    "gte": Family(1.6e5, 768, 12),
    "helium": Family(1e5, 2560, 20, {HEAD: 128}, pairing=ADJACENT),
    "higgs_audio_v2": Family(5e5, 3072, 24, {HEAD: 128, SCALING: _HIGGS_AUDIO}),
    "hrm": Family(1e4, 1536, 12, {HEAD: 128}),
    "hunyuan_v1_dense": Family(1e4, 4096, 32),
    "hunyuan_v1_moe": Family(1e4, 4096, 32),
    "hy_v3": Family(11158840.0, 4096, 64, {HEAD: 128}),
    "hy_v4": Family(1e4, 2816, 32, {NOPE: 192, ROPE: 64}, pairing=ADJACENT, other_kinds=_INDEXED),
    "hy_v4_vl": Family(
        1e4,
        6144,
        64,
        {NOPE: 192, ROPE: 64},
        pairing=ADJACENT,
        axes=Interleaved((12, 10, 10)),
        other_kinds=_INDEXED,
    ),
    "hyperclovax": Family(1e4, 4096, 32),
    "idefics": Family(1e4, 4096, 32, {BASE: 1e4}),
    "internlm3": Family(1e4, 4096, 32, {HEAD: 128}),
    "iquestcoder": Family(1e4, 5120, 40, {HEAD: 128}),
    "jais2": Family(1e4, 3328, 26),
    "jetmoe": Family(1e4, 2048, 32, {HEAD: 128}),
    "jina_embeddings_v3": Family(2e4, 1024, 16),
    "kolibri1": Family(1e4, 2560, 48, {HEAD: 128, WINDOW: 513}, rotating=_SLIDING_IF_ANY),
    "kolibri1_1": Family(
        1e4, 2560, 48, {HEAD: 128, WINDOW: 513}, rotating="sliding", other_kinds=_INDEXED
    ),
    "kyutai_speech_to": Family(1e4, 2048, 32),
    "laguna": Family(None, 2048, 48, {HEAD: 128}, kinds=kinds.LAGUNA),
    "lara_mini": Family(1e4, 1024, 16, {HEAD: 128, WINDOW: 512}, rotating="sliding"),
    "lasr_encoder": Family(1e4, 512, 8),
    "lfm2": Family(1e6, 2560, 32),
    "lfm2_moe": Family(1e6, 2048, 32),
    "lfm3": Family(None, 2048, 16, {HEAD: 128}, kinds=kinds.LFM_3),
    "liquid_codec_decoder": Family(1e6, 512, 8, {HEAD: 64, WINDOW: 30}),
    "liquid_codec_encoder": Family(1e6, 512, 8, {HEAD: 64}),
    "llama": Family(1e4, 4096, 32, {BASE: 1e4}),
    "llama4": Family(
        5e5,
        5120,
        40,
        {HEAD: 128, LAYERS: 48, "no_rope_layer_interval": 4, "attention_chunk_size": 8192},
        pairing=ADJACENT,
    ),
    "longcat_flash": Family(1e7, 6144, 64, {NOPE: 128, ROPE: 64}, pairing=ADJACENT),
    "mellum": Family(None, 2304, 32, {HEAD: 128}, kinds=kinds.MELLUM),
    "mimi": Family(1e4, 512, 8),
    "mimi_decoder": Family(1e4, 512, 8),
    "mimi_encoder": Family(1e4, 512, 8),
    "mimo_v2_flash": Family(None, 4096, 64, {HEAD: 192, SHARE: 0.334}, kinds=kinds.MIMO_V2),
    "minicpm3": Family(1e4, 2560, 40, {NOPE: 64, ROPE: 32}),
    "minicpm5_moe": Family(5e6, 2048, 32, {HEAD: 128}),
    "minimax": Family(1e6, 4096, 32),
    "minimax_m2": Family(5e6, 3072, 48, {HEAD: 128}),
    "minimax_m3_vl": Family(5e6, 6144, 64, {HEAD: 128}, ignores=("rotary_dim",)),
    "ministral": Family(1e4, 4096, 32, {WINDOW: 4096}),
    "ministral3": Family(1e6, 4096, 32, {HEAD: 128, SCALING: _MINISTRAL_3}),
    "mistral": Family(1e4, 4096, 32, {WINDOW: 4096}),
    "mistral4": Family(1e4, 4096, 32, {NOPE: 64, ROPE: 64, SCALING: _MISTRAL_4}, pairing=ADJACENT),
    "mixtral": Family(1e6, 4096, 32),
    "mllama": Family(5e5, 4096, 32),
    "modernbert": _MODERNBERT,
    "modernbert-decoder": _MODERNBERT,
    "molmo2": Family(1e4, 4096, 32, {HEAD: 128}),
    "molmo3": Family(5e6, 2560, 32, {HEAD: 128}),
    "moonshine": Family(1e4, 288, 8, {SHARE: 0.9}, pairing=ADJACENT),
    "moonshine_streaming": Family(1e4, 320, 8, {SHARE: 0.8}, pairing=ADJACENT),
    "moshi": Family(1e4, 4096, 32),
    "muse_glimmer": Family(1e4, 6656, 32, {HEAD: 128, WINDOW: 2048}, rotating="sliding"),
    "muse_glimmer_assistant": Family(5e5, 6656, 32, {HEAD: 128, WINDOW: 2048}),
    "muse_spark": Family(5e5, 8192, 128, {HEAD: 64, WINDOW: 2048}, rotating="sliding"),
    "nanochat": Family(1e4, 768, 6, backwards=True),
    "nemotron": Family(1e4, 6144, 48, {SHARE: 0.5, BASE: 1e4}),
    "nemotron3_5_transcribe_asr_audio": Family(1e4, 1280, 10, {SHARE: 0.5}),
    "nemotron3_5_transcribe_word_timestamp": Family(1e4, 1280, 16, {SHARE: 0.5}),
    "nemotron3_diarization_audio": Family(1e4, 512, 8),
    "neomme": Family(None, 1024, 16, {HEAD: 64}, axes=row_and_column_in_turn, kinds=kinds.NEOMME),
    "nomic_bert": Family(1e3, 768, 12),
    "olmo": Family(1e4, 4096, 32, {BASE: 1e4}),
    "olmo2": Family(1e4, 4096, 32),
    "olmo3": Family(None, 4096, 32, kinds=kinds.OLMO_3),
    "olmo_hybrid": Family(1e4, 3840, 30),
    "olmoe": Family(1e4, 2048, 16),
    "openai_privacy_filter": Family(
        1.5e5, 640, 14, {HEAD: 64, SCALING: _GPT_OSS}, pairing=ADJACENT
    ),
    "paddleocr_vl": Family(
        5e5, 1024, 16, {HEAD: 128}, axes=_QWEN2_VL, harmless=("freq_allocation",)
    ),
    "param2moe": Family(5e5, 2048, 32, {HEAD: 64}),
    "pe_audio_encoder": Family(2e4, 1792, 14, {HEAD: 128}, pairing=ADJACENT),
    "pe_audio_video_encoder": Family(2e4, 1792, 14, {HEAD: 128}, pairing=ADJACENT),
    "pe_video_encoder": Family(2e4, 1792, 14, {HEAD: 128}, pairing=ADJACENT),
    "persimmon": Family(1e4, 4096, 64, {SHARE: 0.5, BASE: 1e4}),
    "phi": Family(1e4, 2048, 32, {SHARE: 0.5, BASE: 1e4}),
    "phi3": Family(1e4, 3072, 32, {BASE: 1e4}),
    "phi4_multimodal": Family(1e4, 3072, 32, {BASE: 1e4}),
    "phimoe": Family(1e6, 4096, 32),
    "pocket_tts": Family(1e4, 1024, 16),
    "pocket_tts_audio_tokenizer": Family(1e4, 512, 8),
    "pocket_tts_audio_tokenizer_decoder": Family(1e4, 512, 8),
    "pocket_tts_audio_tokenizer_encoder": Family(1e4, 512, 8),
    "qwen2": Family(1e4, 4096, 32),
    "qwen2_5_omni": Family(1e6, 3584, 28, axes=_QWEN2_VL),
    "qwen2_5_omni_talker": Family(1e6, 3584, 28, {HEAD: 128}, axes=_QWEN2_VL),
    "qwen2_5_vl": Family(1e6, 8192, 64, axes=_QWEN2_VL),
    "qwen2_moe": Family(1e4, 2048, 16),
    "qwen2_vl": Family(1e6, 8192, 64, axes=_QWEN2_VL),
    "qwen3": Family(1e4, 4096, 32, {HEAD: 128}),
    "qwen3_5": Family(1e4, 4096, 16, {HEAD: 256, SHARE: 0.25}, axes=_QWEN3_5),
    "qwen3_5_moe": Family(1e4, 2048, 16, {HEAD: 256, SHARE: 0.25}, axes=_QWEN3_5),
    "qwen3_moe": Family(1e4, 2048, 32),
    "qwen3_next": Family(1e4, 2048, 16, {HEAD: 256, SHARE: 0.25}),
    "qwen3_omni_moe": Family(1e6, 2048, 28, axes=_QWEN3_VL),
    "qwen3_omni_moe_talker": Family(1e4, 1024, 16, axes=_QWEN3_VL),
    "qwen3_omni_moe_talker_code_predictor": Family(1e4, 1024, 16, {HEAD: 128}),
    "qwen3_vl": Family(5e5, 4096, 32, {HEAD: 128}, axes=_QWEN3_VL),
    "qwen3_vl_moe": Family(5e5, 2048, 16, axes=_QWEN3_VL),
    "qwen4": Family(1e4, 2048, 16, {HEAD: 256}, axes=_QWEN3_5, other_kinds=_INDEXED),
    "qwen4_exp": Family(1e4, 2048, 16, {HEAD: 256}, axes=_QWEN3_5, other_kinds=_INDEXED),
    "qwen4_moe": Family(1e4, 2048, 16, {HEAD: 256}, axes=_QWEN3_5, other_kinds=_INDEXED),
    "recurrent_gemma": Family(1e4, 2560, 10, {SHARE: 0.5}, other_kinds=(SLIDING,)),
    "roformer": Family(1e4, 768, 12, {BASE: 1e4}, pairing=ADJACENT),
    "sarvam_mla": Family(1e4, 4096, 64, {NOPE: 128, ROPE: 64}, pairing=ADJACENT),
    "sarvam_moe": Family(8e6, 4096, 64, {HEAD: 64}),
    "seed_oss": Family(1e4, 4096, 80, {HEAD: 128}),
    "smollm3": Family(2e6, 2048, 16, {LAYERS: 36, "no_rope_layer_interval": 4}),
    "solar_open": Family(1e6, 4096, 64, {HEAD: 128}),
    "stablelm": Family(1e4, 2560, 32, {SHARE: 0.25, BASE: 1e4}),
    "starcoder2": Family(1e4, 3072, 24),
    "step3p5": Family(None, 4096, 64, {HEAD: 128, "yarn_only_types": ()}, kinds=kinds.STEP_3_5),
    "t5_gemma_module": Family(1e4, 2304, 8, {HEAD: 256, WINDOW: 4096}),
    "t5gemma2_text": Family(None, 2304, 8, {HEAD: 256}, kinds=kinds.GEMMA_3),
    "t5gemma2_decoder": Family(None, 2304, 8, {HEAD: 256}, kinds=kinds.GEMMA_3),
    "timesfm2_5": Family(1e4, 1280, 16, {HEAD: 80}),
    "ultrabert": Family(None, 4096, 32, kinds=kinds.ULTRABERT),
    "unlimited_ocr": Family(1e4, 1280, 10, other_kinds=("reference_sliding_attention",)),
    "vaultgemma": Family(1e4, 2304, 8, {HEAD: 256, WINDOW: 4096}),
    "voxtral_realtime": Family(1e4, 4096, 32),
    "voxtral_realtime_encoder": Family(1e4, 1280, 32, {HEAD: 64}),
    "youtu": Family(1e4, 2048, 16, {NOPE: 128, ROPE: 64}, pairing=ADJACENT),
    # Zamba 2's head_dim is not hidden_size / heads, so the config must give it.
    "zamba2": Family(1e4, 2560, 32, {HEAD: None, "use_mem_rope": False}, other_kinds=("hybrid",)),
    "zaya": Family(None, 2048, 8, {HEAD: 128}, kinds=kinds.ZAYA),
}

LIKE_DEEPSEEK_V2 = ("DeepseekOCR", "deepseek_ocr", "deepseek_vl_v2")
# Types that transformers lacks. Their code is in PaddleFormers, or beside their weights.
_ELSEWHERE = {
    "baichuan": Family(1e4, 4096, 32, {BASE: 1e4}),
    "chatglm": Family(1e4, 4096, 32, {BASE: 1e4, SHARE: 0.5, "rope_ratio": 1}, pairing=ADJACENT),
    "deepseek": Family(1e4, 4096, 32),
    **dict.fromkeys(LIKE_DEEPSEEK_V2, _IN_TRANSFORMERS["deepseek_v2"]),
    "ernie4_5_moe_vl": _ERNIE_VL,
    "ernie4_5_vl": _ERNIE_VL,
    "internlm2": Family(1e4, 4096, 32),
    "kimi_k2": _IN_TRANSFORMERS["deepseek_v3"],
    "kimi_k25": _IN_TRANSFORMERS["deepseek_v3"],
    "minicpm": Family(1e4, 4096, 32, {BASE: 1e4}),
    "qwen": Family(1e4, 4096, 32),
    "qwen3_asr": _QWEN3_ASR,
    "qwen3_asr_thinker": _QWEN3_ASR,
}

# Types without RoPE, though their configs may have its keys.
_DO_NOT_ROTATE = ("glm5_next", "kimi_linear", "nemotron_h")

_UNSUPPORTED = {
    "blt": "has several parts, each with a config of its own",
    "clvp_encoder": "also rotates v, in a window that follows from projection_dim",
    "efficientloftr": "rotates on two axes before it splits the heads",
    "hunyuan_vl": "gives the two elements of a pair different axes",
    "mistral_large4": "learns its frequencies, which are among its weights",
    "qwen2_5_omni_dit": "rotates only its first head",
    **dict.fromkeys(("neucodec", "xcodec2"), "rotates by the head's index, not by the position"),
    **dict.fromkeys(
        ("seamless_m4t", "wav2vec2-bert", "wav2vec2-conformer"),
        "rotates the input of its projections, if anything, and not q and k",
    ),
}

FAMILIES = {
    **_IN_TRANSFORMERS,
    **{
        name: dataclasses.replace(_IN_TRANSFORMERS[name], schedule=schedule)
        for name, schedule in SCHEDULES.items()
    },
    **_ELSEWHERE,
    **dict.fromkeys(_DO_NOT_ROTATE, _NO_ROTATION),
    **{name: Family(unsupported=reason) for name, reason in _UNSUPPORTED.items()},
}

# Models of several parts that give their language model other defaults than its own type has.
TEXT_DEFAULTS: dict[str, dict[str, float]] = {
    "glmasr": {"hidden_size": 2048, "num_attention_heads": 16},
    "voxtral": {BASE: 1e8, HEAD: 128},
    "voxtral_realtime": {BASE: 1e6, HEAD: 128},
}
# PaddleFormers gives the text_config of these types another model's `model_type`.
MISLABELLED_TEXT = ("qwen3_5", "qwen3_5_moe")
