"""Which layer is of which kind, for the model types whose rotation depends on that.

These apply when a config has no `layer_types`. `patterns` has the parts that they are made of.
"""

from __future__ import annotations

from .keys import CROSS, DEPTH, FULL, INDEXED, LINEAR, SLIDING, Entries, counts, integer, listed
from .patterns import (
    Pattern,
    Schedule,
    backwards,
    by_index,
    codes,
    cycle,
    ending_in_full,
    every,
    first_given,
    indices,
    names,
    window_pattern,
)

_CONV = "conv"
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


def _exaone(config: Entries, count: int) -> list[str]:
    return window_pattern(4)(config, count) if "sliding_window" in config else [FULL] * count


def _cohere_moe(config: Entries, count: int) -> list[str]:
    """The dense layers come first, and have a period of their own."""
    dense = min(integer(config, "first_k_dense_replace", 0), count)
    prefix = every(1, "prefix_dense_sliding_window_pattern")(config, dense)
    return prefix + window_pattern(4)(config, count - dense)


def _ling(config: Entries, count: int) -> list[str]:
    """Layers after the last whole group are all full."""
    group = integer({"layer_group_size": 6} | config, "layer_group_size")
    grouped = count - count % group if DEPTH in config else count
    return every(group, usual=LINEAR)(config, grouped) + [FULL] * (count - grouped)


def _olmo_hybrid(config: Entries, count: int) -> list[str]:
    pattern = every(4, usual=LINEAR)
    is_short = count < 4 and DEPTH in config
    return (ending_in_full(pattern) if is_short else pattern)(config, count)


def _recurrent_gemma(config: Entries, count: int) -> list[str]:
    blocks = listed(config, "block_types") or listed(config, "_block_types")
    kinds = [LINEAR if block == "recurrent" else SLIDING for block in blocks]
    return cycle(*kinds or (LINEAR, LINEAR, SLIDING))(config, count)


def _compression(key: str) -> Pattern:
    """DeepSeek V4 gives the ratio by which each layer compresses its keys."""
    return lambda config, count: [
        SLIDING if ratio == 0 else _SPARSE if ratio <= 4 else _HEAVY
        for ratio in counts(config, key)
    ]


def _windows(config: Entries, count: int) -> list[str]:
    sizes = listed(config, "attention_windows")
    return [SLIDING if size else FULL for size in sizes]


def _dots_3(config: Entries, count: int) -> list[str]:
    slides = config.get("use_sliding_window", True)
    wide = INDEXED if config.get("use_dsa", True) else FULL
    return [SLIDING if slides and i > 1 and i % 4 != 1 else wide for i in range(count)]


def _between_convolutions(kind: str) -> Pattern:
    """Liquid's encoders and decoders start with two convolutions, and then alternate."""
    return by_index(lambda index: kind if index > 0 and index % 2 == 0 else _CONV)


# Keys that mean the same in every model that has them.
USUAL_KEYS = {
    "layers_block_type": names("layers_block_type"),
    "attn_type_list": codes("attn_type_list", {0: LINEAR, 1: FULL}),
    "hybrid_layer_pattern": codes("hybrid_layer_pattern", {0: FULL, 1: SLIDING}),
    "attn_layer_indices": indices("attn_layer_indices", FULL, LINEAR),
    "full_attn_idxs": indices("full_attn_idxs", FULL, _CONV),
    "full_attention_interval": every(4, "full_attention_interval", usual=LINEAR),
    "sliding_window_pattern": window_pattern(4),
}
LIQUID_ENCODER = Schedule(_between_convolutions(FULL))
OF_UNKNOWN_TYPES = Schedule(first_given(USUAL_KEYS))


def _key_or(key: str, otherwise: Pattern | None = None) -> Schedule:
    return Schedule(first_given({key: USUAL_KEYS[key]}, otherwise))


_DEEPSEEK_V4 = first_given(
    {key: _compression(key) for key in ("compress_ratios", "csa_compress_ratios")},
    by_index(lambda i: _SPARSE if i > 1 and i % 2 else _HEAVY),
)
_FLINT = by_index(lambda i: FULL if i < 2 or i % 4 == 1 else SLIDING)
_LFM_3 = by_index(lambda i: (SLIDING, _CONV, FULL, _CONV)[i % 4] if i else _CONV)
_MIMO_V2 = by_index(lambda i: FULL if i == 0 or i % 6 == 5 else SLIDING)
_MLLAMA = indices("cross_attention_layers", CROSS, FULL, range(3, 40, 5))
_ZAMBA_2 = by_index(lambda i: "hybrid" if i in (6, 12, 18, 24, 30, 36, 42, 47, 51) else LINEAR)

_BY_TYPES = {
    "afmoe": Schedule(every(4, "global_attn_every_n_layers")),
    "bailing_hybrid": Schedule(_ling),
    "bamba": Schedule(USUAL_KEYS["attn_layer_indices"]),
    "beam": Schedule(ending_in_full(every(6)), 52),
    "cohere2": Schedule(window_pattern(4)),
    "cohere2_moe": Schedule(_cohere_moe),
    "cohere_compass laguna mellum step3p5": Schedule(cycle(FULL)),
    "deepseek_v4": Schedule(_DEEPSEEK_V4),
    "diffusion_gemma gemma4 gemma4_unified": Schedule(ending_in_full(every(6)), 30),
    "dory olmo3": Schedule(every(4)),
    "dots3_note": Schedule(_dots_3),
    "embedding_gemma2": Schedule(ending_in_full(window_pattern(6)), 24),
    "ergo": Schedule(every(4, "global_attention_every_n_layers")),
    "exaone4 exaone_moe": Schedule(_exaone),
    "flint": Schedule(ending_in_full(_FLINT), 49),
    "gemma3 t5gemma2_decoder t5gemma2_text": Schedule(window_pattern(6)),
    "gemma3n kolibri1": Schedule(every(5)),
    "granitemoehybrid": _key_or("layers_block_type", cycle(LINEAR)),
    "kolibri1_1": Schedule(every(5, rare=INDEXED)),
    "lara_mini": Schedule(cycle(LINEAR, SLIDING, LINEAR, FULL, SLIDING)),
    "lfm2 lfm2_moe": _key_or("full_attn_idxs"),
    "lfm3": Schedule(_LFM_3),
    "liquid_codec_decoder": Schedule(_between_convolutions(SLIDING)),
    "liquid_codec_encoder": LIQUID_ENCODER,
    "mimo_v2_flash": _key_or("hybrid_layer_pattern", _MIMO_V2),
    "minimax": _key_or("attn_type_list", cycle(FULL, LINEAR)),
    "mllama": Schedule(_MLLAMA),
    "modernbert modernbert-decoder": Schedule(every(3, "global_attn_every_n_layers", first=True)),
    "muse_glimmer": Schedule(backwards(every(4, first=True)), 52),
    "muse_spark": Schedule(backwards(every(4, first=True)), 62),
    "neomme": Schedule(ending_in_full(every(6)), 17),
    "olmo_hybrid": Schedule(_olmo_hybrid),
    "qwen3_5 qwen3_5_moe qwen3_next": Schedule(USUAL_KEYS["full_attention_interval"]),
    "qwen4 qwen4_exp qwen4_moe": Schedule(
        every(4, "full_attention_interval", usual=LINEAR, rare=INDEXED)
    ),
    "recurrent_gemma": Schedule(_recurrent_gemma),
    "ultrabert": Schedule(first_given({"attention_windows": _windows}, every(3))),
    "zamba2": _key_or("layers_block_type", _ZAMBA_2),
    "zaya": Schedule(cycle("hybrid")),
}
SCHEDULES = {name: schedule for types, schedule in _BY_TYPES.items() for name in types.split()}
