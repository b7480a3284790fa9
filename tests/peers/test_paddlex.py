"""patch(model) on PaddleX's PaddleOCR-VL: a vision tower and a text model, each with a rotation."""

import paddle
import pytest

from tests.peers.patched import (
    LAYERS,
    REASON,
    TEXT,
    VOCABULARY,
    assert_patch_changes_nothing,
    greedy_steps,
    output_and_gradients,
    random_tokens,
    with_random_weights,
)
from tests.support.helpers import sample, tensor

code = pytest.importorskip("paddlex.inference.models.doc_vlm.modeling.paddleocr_vl", reason=REASON)

IMAGE_START, IMAGE, VIDEO = range(VOCABULARY - 3, VOCABULARY)
GRID = [1, 4, 6]  # Patches. Four of them make a token.


@pytest.fixture
def model(rng):
    model_class = code.PaddleOCRVLForConditionalGeneration
    config = model_class.config_class(
        **TEXT,
        head_dim=16,
        rope_scaling={"rope_type": "default", "mrope_section": [2, 3, 3]},
        vision_start_token_id=IMAGE_START,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_config={
            "hidden_size": 48,
            "intermediate_size": 40,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 3,
            "image_size": 16,
            "patch_size": 2,
        },
    )
    return with_random_weights(model_class(config), rng)


@pytest.fixture
def prompt(rng):
    """The tokens, and the image that some of them stand for."""
    text = random_tokens(rng, batch=1, seq=5)
    tokens = paddle.concat([paddle.to_tensor([[IMAGE_START, *[IMAGE] * 6]]), text], axis=1)
    pixels = tensor(sample(rng, (24, 3, 2, 2)))
    return tokens, {"pixel_values": pixels, "image_grid_thw": paddle.to_tensor([GRID])}


def test_both_parts_train_as_before(model, prompt):
    tokens, image = prompt
    patch = assert_patch_changes_nothing(
        model,
        lambda: output_and_gradients(model, tokens, paddle.ones_like(tokens), **image),
        2 * LAYERS,
    )
    assert sorted(patch.replaced) == [
        f"{code.__name__}._ernie._apply_multimodal_rotary_pos_emb",
        f"{code.__name__}._siglip.apply_rotary_pos_emb_vision",
    ]


def test_it_generates_as_before(model, prompt):
    tokens, image = prompt
    model.eval()

    def step(tokens, positions, cache):
        inputs = image if cache is None else {"past_key_values": cache}
        mask = paddle.ones([1, int(positions[0, -1]) + 1], "int64")
        output = model(tokens, mask, use_cache=True, return_dict=True, **inputs)
        return output.logits, output.past_key_values

    assert_patch_changes_nothing(model, lambda: greedy_steps(step, tokens, 4), (1 + 4) * LAYERS)
