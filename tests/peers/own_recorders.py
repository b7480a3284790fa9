"""Records the transformers models whose rotary code has a form of its own. See `recorder`."""

import numpy as np
import torch

from tests.peers.recorder import code_of
from tests.peers.scores import Rotated

ROWS, COLUMNS = 3, 5


def _random_q(tokens, config):
    return torch.randn(1, 1, tokens, config.hidden_size // config.num_attention_heads)


def _only_layer(before, after, positions):
    before, after = (x.reshape(-1, x.shape[-1]).double().numpy() for x in (before, after))
    return {0: Rotated(before, after, 0, before.shape[-1], positions)}


def roformer(config):
    code, q = code_of(config), _random_q(9, config)
    table = code.RoFormerSinusoidalPositionalEmbedding(9, q.shape[-1]).create_weight()
    after, _ = code.RoFormerSelfAttention.apply_rotary_position_embeddings(table[None, None], q, q)
    return _only_layer(q, after, np.arange(9))


def llama4_vision(config):
    """Rows and columns count from 1, and the class token comes last, at 0."""
    code, side = code_of(config), config.image_size // config.patch_size
    q = _random_q(side * side + 1, config).transpose(1, 2)
    after, _ = code.vision_apply_rotary_emb(q, q, code.Llama4VisionRotaryEmbedding(config)(q))
    positions = np.indices((side, side)).reshape(2, -1) + 1
    return _only_layer(q, after, np.pad(positions, [(0, 0), (0, 1)]))


def dinov3(config):
    """Positions are the patches' centres, from -1 to 1. The class token comes first, at 0."""
    code, q = code_of(config), _random_q(1 + ROWS * COLUMNS, config)
    (rotary,) = (x for name, x in vars(code).items() if name.endswith("RotaryEmbedding"))
    image = torch.randn(1, 3, ROWS * config.patch_size, COLUMNS * config.patch_size)
    after, _ = code.apply_rotary_pos_emb(q, q, *rotary(config).eval()(image))
    centres = (np.indices((ROWS, COLUMNS)).reshape(2, -1) + 0.5) / [[ROWS], [COLUMNS]] * 2 - 1
    return _only_layer(q, after, np.pad(centres, [(0, 0), (1, 0)]))


OWN_RECORDERS = {
    "roformer": roformer,
    "llama4_vision_model": llama4_vision,
    **dict.fromkeys(("dinov3_vit", "eomt_dinov3", "sapiens2"), dinov3),
}
