"""The model types whose kinds of layer rotate differently, as data. See `Kind`."""

from __future__ import annotations

from .family import Kind
from .keys import BASE, FULL, INDEXED, LINEAR, SHARE, SLIDING


def _proportional(share: float) -> dict[str, object]:
    return {"rope_type": "proportional", SHARE: share}


BEAM = {FULL: None, SLIDING: Kind(1e4, BASE, scaled=True)}
DORY = {FULL: Kind(1e7), SLIDING: Kind(1e4)}
DOTS_3 = {
    **dict.fromkeys((INDEXED, FULL), Kind(8e7, BASE, scaled=True)),
    SLIDING: Kind(5e4, "swa_rope_theta", scaled=True),
}
EMBEDDING_GEMMA_2 = {FULL: Kind(1e6), SLIDING: Kind(1e4)}
ERGO = {FULL: None, SLIDING: Kind(1e6, BASE, scaled=True)}
GEMMA_3 = {FULL: Kind(1e6, BASE, scaled=True), SLIDING: Kind(1e4, "rope_local_base_freq")}
GEMMA_4 = {FULL: Kind(1e6, defaults=_proportional(0.25)), SLIDING: Kind(1e4)}
LAGUNA = {FULL: Kind(5e5, defaults={SHARE: 0.5}), SLIDING: Kind(1e4)}
LFM_3 = {FULL: Kind(1e6, defaults=_proportional(0.5)), SLIDING: Kind(1e4)}
# Its linear layers pair the halves of a leading window, whatever the latent ones do.
_NOT_LATENT = dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim")) | {"rope_interleave": False}
LING_2_5 = {
    FULL: Kind(6e5, BASE, scaled=True),
    LINEAR: Kind(6e5, BASE, scaled=True, reads=_NOT_LATENT),
}
MELLUM = {FULL: Kind(5e5), SLIDING: Kind(1e4)}
MIMO_V2 = {FULL: Kind(5e6, BASE, scaled=True), SLIDING: Kind(1e4, "swa_rope_theta")}
MODERNBERT = {
    FULL: Kind(1.6e5, "global_rope_theta", scaled=True),
    SLIDING: Kind(1e4, "local_rope_theta", scaled=True),
}
NEOMME = {FULL: Kind(1e6, BASE, defaults={SHARE: 0.25}), SLIDING: Kind(1e4, BASE)}
OLMO_3 = {FULL: Kind(5e5, BASE, scaled=True), SLIDING: Kind(5e5, BASE)}
STEP_3_5 = {FULL: Kind(1e4, BASE, scaled=True), SLIDING: Kind(1e4, BASE)}
ULTRABERT = {FULL: Kind(2.56e6), SLIDING: Kind(1e4)}
ZAYA = {
    "hybrid": Kind(5e6, defaults={SHARE: 0.5}),
    "hybrid_sliding": Kind(1e4, defaults={SHARE: 0.5}),
}

_MAIN = Kind(1e4, BASE, entry="main")
_COMPRESS = Kind(
    1.6e5,
    "compress_rope_theta",
    scaled=True,
    defaults={"rope_type": "default", "attention_factor": 1},  # Its YaRN has amplitude 1.
    entry="compress",
)
DEEPSEEK_V4 = {
    **dict.fromkeys(("main", SLIDING), _MAIN),
    **dict.fromkeys(
        ("compress", "compressed_sparse_attention", "heavily_compressed_attention"), _COMPRESS
    ),
}
