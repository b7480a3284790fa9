"""Models that share a type's name but not its code."""

from __future__ import annotations

import dataclasses

from . import kinds
from .families import LIKE_DEEPSEEK_V2, NOPE, ROPE
from .family import Family
from .keys import BASE, SHARE, Entries, flag, listed
from .schedules import SCHEDULES

_WITH_ALIBI = Family(rotating="none")
_CHATGLM_1 = Family(unsupported="rotates each half of the head by itself in its first version")
_CHATGLM_2_32K = Family(
    unsupported="divides the positions by rope_ratio in ChatGLM2-6B-32K, "
    "but multiplies the base by it in later models"
)
_LLAMAS_ATTENTION = Family(1e4, 4096, 32, {BASE: 1e4})
_LING_2_5 = Family(
    None,
    4096,
    32,
    {NOPE: 128, ROPE: 64, SHARE: 0.5},
    pairing="adjacent",
    kinds=kinds.LING_2_5,
    schedule=SCHEDULES["bailing_hybrid"],
    harmless=("linear_rope",),
)
_LING_2_5_LATENT_ONLY = dataclasses.replace(_LING_2_5, kinds={})


def variant_of(name: str, config: Entries) -> Family | None:
    if name == "baichuan" and config.get("hidden_size") == 5120:  # The 13B.
        return _WITH_ALIBI
    if name == "chatglm" and flag(config, "position_encoding_2d"):
        return _CHATGLM_1
    if name == "chatglm" and config.get("rope_ratio") == 16:
        return _CHATGLM_2_32K
    if name in ("deepseek_v2", *LIKE_DEEPSEEK_V2) and not flag(config, "use_mla", default=True):
        return _LLAMAS_ATTENTION
    if name in ("bailing_hybrid", "bailing_moe_linear") and _is_ling_2_5(config):
        return _LING_2_5 if flag(config, "linear_rope", default=True) else _LING_2_5_LATENT_ONLY
    return None


def _is_ling_2_5(config: Entries) -> bool:
    """Ling 3 has the same type, but its linear layers have a convolution and do not rotate."""
    if any("V2_5" in str(name) for name in listed(config, "architectures")):
        return True
    is_ling_3 = "V3" in str(config.get("architectures")) or "short_conv_kernel_size" in config
    return ROPE in config and "group_norm_size" in config and not is_ling_3
