"""RotaryEmbedding.axial against the attention of diffusers' image and video transformers."""

from unittest import mock

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding, grid_positions
from tests.peers.scores import REASON
from tests.support.helpers import tensor, values

torch = pytest.importorskip("torch", reason=REASON)
diffusers = pytest.importorskip("diffusers", reason=REASON)

FRAMES, ROWS, COLUMNS, TEXT = 3, 4, 5, 6
SMALL = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 1}


def q_and_k(model, attention, inputs):
    """As the attention's norms leave them, and as they reach the scores: [1, seq, heads, 128]."""
    before, after = {}, []
    for name in ("norm_q", "norm_k", "norm_added_q", "norm_added_k"):
        if getattr(attention, name, None) is not None:
            getattr(attention, name).register_forward_hook(
                lambda module, args, out, name=name: before.update({name: out})
            )
    attend = torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, *args, **kwargs):
        if before and not after:
            after.extend(x.transpose(1, 2) for x in (query, key))
        return attend(query, key, *args, **kwargs)

    with torch.no_grad(), mock.patch("torch.nn.functional.scaled_dot_product_attention", spy):
        model.eval()(**inputs)
    return {name: x.reshape(1, -1, 2, 128).numpy() for name, x in before.items()}, after


def check(rope, q, k, positions, expected):
    outputs = [values(x) for x in rope(tensor(q), tensor(k), positions)]
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    return outputs


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_wan():
    model = diffusers.WanTransformer3DModel(**SMALL, ffn_dim=32, text_dim=16)
    inputs = {
        "hidden_states": torch.randn(1, 16, FRAMES, 2 * ROWS, 2 * COLUMNS),
        "timestep": torch.tensor([5]),
        "encoder_hidden_states": torch.randn(1, TEXT, 16),
    }
    before, after = q_and_k(model, model.blocks[0].attn1, inputs)
    rope = RotaryEmbedding.axial([44, 42, 42], pairing="adjacent")
    check(rope, before["norm_q"], before["norm_k"], grid_positions(FRAMES, ROWS, COLUMNS), after)


def test_flux_with_its_text_first():
    model = diffusers.FluxTransformer2DModel(**SMALL, num_single_layers=0, joint_attention_dim=16)
    inputs = {
        "hidden_states": torch.randn(1, ROWS * COLUMNS, 64),
        "encoder_hidden_states": torch.randn(1, TEXT, 16),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, ROWS, COLUMNS))).float(),
        "txt_ids": torch.zeros(TEXT, 3),
    }
    before, after = q_and_k(model, model.transformer_blocks[0].attn, inputs)
    q, k = (np.hstack([before[f"norm_added_{x}"], before[f"norm_{x}"]]) for x in "qk")
    text = paddle.zeros([3, 1, TEXT], "int64")
    positions = paddle.concat([text, grid_positions(1, ROWS, COLUMNS)], axis=-1)
    out, _ = check(RotaryEmbedding.axial([16, 56, 56], pairing="adjacent"), q, k, positions, after)
    np.testing.assert_array_equal(out[:, :TEXT], q[:, :TEXT])


def test_hunyuan_video_with_its_text_last():
    model = diffusers.HunyuanVideoTransformer3DModel(
        **SMALL, num_single_layers=0, num_refiner_layers=1, text_embed_dim=16, guidance_embeds=False
    )
    inputs = {
        "hidden_states": torch.randn(1, 16, FRAMES, 2 * ROWS, 2 * COLUMNS),
        "timestep": torch.tensor([5]),
        "encoder_hidden_states": torch.randn(1, TEXT, 16),
        "encoder_attention_mask": torch.ones(1, TEXT),
        "pooled_projections": torch.randn(1, 768),
    }
    before, after = q_and_k(model, model.transformer_blocks[0].attn, inputs)
    q, k = (np.hstack([before[f"norm_{x}"], before[f"norm_added_{x}"]]) for x in "qk")
    text = paddle.zeros([3, 1, TEXT], "int64")
    positions = paddle.concat([grid_positions(FRAMES, ROWS, COLUMNS), text], axis=-1)
    rope = RotaryEmbedding.axial([16, 56, 56], base=256, pairing="adjacent")
    out, _ = check(rope, q, k, positions, after)
    np.testing.assert_array_equal(out[:, -TEXT:], q[:, -TEXT:])
