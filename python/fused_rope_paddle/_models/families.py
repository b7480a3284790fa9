"""What a model type fixes in its code, and so leaves out of config.json."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def in_blocks(sections: Sequence[int]) -> list[int]:
    """Qwen2-VL: time's pairs, then height's, then width's."""
    return [axis % 3 for axis, count in enumerate(sections) for _ in range(count)]


def interleaved(sections: Sequence[int]) -> list[int]:
    """Qwen3-VL: time, height and width take turns, and time takes what the others leave."""
    return [i % 3 if i // 3 < sections[i % 3] else 0 for i in range(sum(sections))]


def space_then_time(sections: Sequence[int]) -> list[int]:
    """ERNIE-4.5-VL: height and width take turns, and time has the slowest pairs."""
    height, width, time = sections
    return [1 + i % 2 for i in range(height + width)] + [0] * time


@dataclasses.dataclass(frozen=True)
class Family:
    pairing: str = "half"
    # Values that released checkpoints of this type rely on, and omit.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # From mrope_section to each pair's axis.
    axes: Callable[[Sequence[int]], list[int]] | None = None
    # Sliding-window layers have their own base, and no scaling.
    has_local_layers: bool = False


_TEN_THOUSAND = {"rope_theta": 10000.0}
_HALF_ROTATES = _TEN_THOUSAND | {"partial_rotary_factor": 0.5}
_QUARTER_ROTATES = {"partial_rotary_factor": 0.25}

_GROUPS = {
    "apertus arcee dots1 exaone4 granite granitemoe minimax_m2 ministral ministral3 mistral "
    "mixtral mllama olmo2 olmoe qwen2 qwen2_moe qwen3_moe seed_oss smollm3 starcoder2": Family(),
    "falcon llama olmo phi3 phi4_multimodal": Family(defaults=_TEN_THOUSAND),
    "qwen3": Family(defaults={"head_dim": 128}),
    "gpt_oss": Family(defaults={"head_dim": 64}),
    "gemma gemma2": Family(defaults=_TEN_THOUSAND | {"head_dim": 256}),
    "gemma3 gemma3n": Family(
        defaults={"head_dim": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        has_local_layers=True,
    ),
    "glm4_moe nemotron persimmon phi": Family(defaults=_HALF_ROTATES),
    "gpt_neox stablelm": Family(defaults=_TEN_THOUSAND | _QUARTER_ROTATES),
    "qwen3_next": Family(defaults=_QUARTER_ROTATES),
    "cohere cohere2 ernie4_5_moe helium llama4": Family("adjacent"),
    "ernie4_5": Family("adjacent", {"head_dim": 128}),
    "codegen gptj": Family("adjacent", _TEN_THOUSAND),
    "glm glm4": Family("adjacent", _HALF_ROTATES | {"head_dim": 128}),
    "deepseek_v2 deepseek_v3 kimi_k2": Family("adjacent"),
    "paddleocr_vl qwen2_vl qwen2_5_vl": Family(axes=in_blocks),
    "glm4v": Family("adjacent", axes=in_blocks),
    "glm4v_moe": Family(defaults={"partial_rotary_factor": 0.5}, axes=in_blocks),
    "qwen3_vl qwen3_vl_moe": Family(axes=interleaved),
    "qwen3_5 qwen3_5_moe": Family(defaults=_QUARTER_ROTATES, axes=interleaved),
    "ernie4_5_moe_vl ernie4_5_vl ernie4_5_vl_moe": Family("adjacent", axes=space_then_time),
}

FAMILIES = {name: family for names, family in _GROUPS.items() for name in names.split()}
