"""Vision towers on whole images, against transformers' own positions and rotary code."""

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding, grid_positions
from tests.peers.scores import REASON
from tests.support.helpers import sample, tensor, values

torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

from tests.peers.recorder import code_of  # noqa: E402

ROWS, COLUMNS = 4, 6


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_qwen_vl(rng, model_type):
    config = transformers.AutoConfig.for_model(model_type).vision_config
    code, rope = code_of(config), RotaryEmbedding.from_config(config)
    (rotary,) = (cls for name, cls in vars(code).items() if name.endswith("VisionRotaryEmbedding"))
    x = sample(rng, (ROWS * COLUMNS, 2, rope.head_dim))
    q = torch.tensor(x)
    ids = code.get_vision_position_ids(torch.tensor([[1, ROWS, COLUMNS]]), 2)
    expected, _ = code.apply_rotary_pos_emb_vision(q, q, *rotary(config)(q, ids))

    # The four patches that will merge come one after another.
    blocks = grid_positions(ROWS // 2, COLUMNS // 2, 2, 2)
    positions = 2 * blocks[:2] + blocks[2:]
    for layer in (rope, RotaryEmbedding.axial([rope.head_dim // 2] * 2)):
        out, _ = layer(tensor(x[None]), positions=positions)
        np.testing.assert_allclose(values(out)[0], expected, atol=1e-5)


def test_dinov3_with_class_and_register_tokens(rng):
    config, prefix = transformers.DINOv3ViTConfig(), 5
    code, rope = code_of(config), RotaryEmbedding.from_config(config, layout="bhsd")
    x = sample(rng, (2, 3, prefix + ROWS * COLUMNS, 64))
    image = torch.randn(2, 3, ROWS * config.patch_size, COLUMNS * config.patch_size)
    tables = code.DINOv3ViTRotaryEmbedding(config).eval()(image)
    expected, _ = code.apply_rotary_pos_emb(torch.tensor(x), torch.tensor(x), *tables)

    extents = tensor([[[ROWS]], [[COLUMNS]]])
    centres = (grid_positions(ROWS, COLUMNS).astype("float32") + 0.5) / extents * 2 - 1
    positions = paddle.concat([paddle.zeros([2, 1, prefix]), centres], axis=-1)
    out = values(rope(tensor(x), positions=positions)[0])
    np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_array_equal(out[:, :, :prefix], x[:, :, :prefix])
