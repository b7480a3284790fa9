"""from_config on the configs of vision towers."""

import numpy as np
import pytest

from tests.models.checks import assert_rotates, from_config
from tests.support.oracle import frequencies

pytestmark = pytest.mark.filterwarnings("error")

TOWER = {"hidden_size": 1280, "num_heads": 16, "patch_size": 14}
LADDER = frequencies(1e4, 40)
ROWS_THEN_COLUMNS = [0] * 20 + [1] * 20


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "qwen2_vl", "embed_dim": 1280, "hidden_size": 3584},
        {"model_type": "qwen2_5_vl"},
        {"model_type": "qwen3_vl_vision", "rope_parameters": {"rope_type": "axial"}},
        {"model_type": "glm4v"},
        {"model_type": "paddleocr_vl"},
        {"model_type": "DFNRope_vision_transformer", "embed_dim": 1280, "hidden_size": 3584},
    ],
)
def test_each_axis_has_its_own_ladder(rng, keys):
    assert_rotates(rng, from_config(TOWER | keys), np.tile(LADDER, 2), axes=ROWS_THEN_COLUMNS)


@pytest.mark.parametrize(
    ("model_type", "per_pair", "axes", "pairing"),
    [
        ("llama4_vision_model", np.tile(LADDER, 2), ROWS_THEN_COLUMNS[::-1], "adjacent"),
        ("kimi_k25_vision", np.repeat(LADDER, 2), [1, 0] * 20, "half"),
        ("pixtral", np.append(LADDER, LADDER * 1e4 ** (-1 / 40)), ROWS_THEN_COLUMNS, "half"),
        ("dinov3_vit", 2 * np.pi * np.tile(frequencies(100, 40), 2), ROWS_THEN_COLUMNS, "half"),
        (
            "minimax_m3_vl_vision",
            np.tile(frequencies(1e4, 26), 3),
            [0] * 13 + [1] * 13 + [2] * 13,
            "half",
        ),
    ],
)
def test_other_arrangements(rng, model_type, per_pair, axes, pairing):
    rope = from_config(TOWER | {"model_type": model_type})
    assert_rotates(rng, rope, per_pair, pairing, head_dim=80, axes=axes)


def test_the_base_and_overrides(rng):
    config, per_pair = TOWER | {"model_type": "qwen3_vl"}, np.tile(frequencies(500, 40), 2)
    for rope in (
        from_config(config | {"rope_theta": 500}),
        from_config(config, base=500),
        from_config(config, frequencies=per_pair),
    ):
        assert_rotates(rng, rope, per_pair, axes=ROWS_THEN_COLUMNS)


def test_a_whole_model_with_a_patch_size_is_not_a_tower():
    config = TOWER | {"model_type": "qwen2_vl", "num_heads": 10, "rope_theta": 1e6, "vocab_size": 9}
    assert set(from_config(config).axes) == {0, 1, 2}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"head_dim": 78}, "head_dim must be a multiple of 4"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "takes no scaling"),
        ({"model_type": "gemma4_vision"}, "pairs the halves of each axis"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(ValueError, match=message):
        from_config(TOWER | {"model_type": "qwen3_vl"} | keys)


def test_an_unknown_tower_is_not_guessed():
    config = TOWER | {"rope_parameters": {"rope_type": "axial", "rope_theta": 1e4}}
    with pytest.raises(ValueError, match="got 'axial'"):
        from_config(config, pairing="half")
