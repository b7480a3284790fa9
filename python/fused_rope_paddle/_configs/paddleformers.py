"""Where PaddleFormers' own tables differ from transformers', which `from_config` follows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .._rope.scaling import MAX_LENGTH, ORIGINAL_LENGTH
from . import kinds
from .keys import FULL, SLIDING
from .layers import Layer
from .unapplied import Reading

_START = "from_config follows transformers, but PaddleFormers 1.2"


def is_of_paddleformers(source: object) -> bool:
    return any(cls.__module__.startswith("paddleformers.") for cls in type(source).__mro__)


def paddleformers_differences(reading: Reading, chosen: list[Layer]) -> Iterator[str]:
    if not reading.overrides.keys().isdisjoint(("scaling", "frequencies")):
        return
    rope, config = reading.rope, reading.config
    if rope.get("rope_type") == "yarn" and {"factor", ORIGINAL_LENGTH} <= rope.keys():
        ratio = config.get(MAX_LENGTH, 0) / rope[ORIGINAL_LENGTH]
        if ratio and not math.isclose(ratio, rope["factor"]):
            yield (
                f"{_START} takes YaRN's factor to be {MAX_LENGTH} / {ORIGINAL_LENGTH} = {ratio:g}, "
                f"and not {rope['factor']:g}. Pass scaling= with the factor that you want."
            )
    is_gemma_3 = reading.family.kinds is kinds.GEMMA_3
    if is_gemma_3 and chosen[0].kind == SLIDING and rope != reading.dicts.by_kind[FULL]:
        yield (
            f"{_START} rotates Gemma 3's sliding layers as it does the full ones. For that, pass "
            f"layer_type={FULL!r}. To keep transformers' rotation, pass config.to_dict()."
        )
