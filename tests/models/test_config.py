"""RotaryEmbedding.from_config."""

import copy
import json
import math
import types

import numpy as np
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.models.configs import CONFIGS, model
from tests.support.oracle import frequencies

# head_dim, rotary_start, rotary_dim, pairing, base, what the last pair is slowed by, amplitude
EXPECTED = {
    "Llama 2": (128, 0, 128, "half", 1e4, 1, 1),
    "Vicuna 16K": (128, 0, 128, "half", 1e4, 4, 1),
    "dynamic NTK": (128, 0, 128, "half", 1e4, 1, 1),
    "Llama 3.1": (128, 0, 128, "half", 5e5, 8, 1),
    "Qwen2.5 with YaRN": (128, 0, 128, "half", 1e6, 4, 1 + 0.1 * math.log(4)),
    "Qwen3": (128, 0, 128, "half", 1e6, 1, 1),
    "Phi-2": (80, 0, 32, "half", 1e4, 1, 1),
    "Phi-4 mini": (128, 0, 96, "half", 1e4, 1, math.sqrt(17 / 12)),
    "GLM-4": (128, 0, 64, "adjacent", 1e4, 1, 1),
    "Pythia": (128, 0, 32, "half", 1e4, 1, 1),
    "ERNIE 4.5": (128, 0, 128, "adjacent", 5e5, 1, 1),
    "DeepSeek-V3": (192, 128, 64, "adjacent", 1e4, 40, 1),
    "Qwen2.5-VL": (128, 0, 128, "half", 1e6, 1, 1),
    "Qwen3-VL": (128, 0, 128, "half", 5e6, 1, 1),
    "ERNIE-4.5-VL": (128, 0, 128, "adjacent", 5e5, 1, 1),
}
AXES = {
    "Qwen2.5-VL": (0,) * 16 + (1,) * 24 + (2,) * 24,
    "Qwen3-VL": (0, 1, 2) * 20 + (0,) * 4,
    "ERNIE-4.5-VL": (1, 2) * 22 + (0,) * 20,
}
GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": {"hidden_size": 2560, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}


def described(rope):
    slowed = frequencies(rope.base, rope.rotary_dim)[-1] / rope.frequencies[-1]
    window = (rope.head_dim, rope.rotary_start, rope.rotary_dim)
    return (*window, rope.pairing, rope.base, pytest.approx(slowed), pytest.approx(rope.amplitude))


@pytest.mark.parametrize("name", CONFIGS)
def test_released_models(name):
    config = copy.deepcopy(CONFIGS[name])
    rope = RotaryEmbedding.from_config(config)
    assert described(rope) == EXPECTED[name]
    assert rope.axes == AXES.get(name)
    assert config == CONFIGS[name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_folders_and_objects(tmp_path, encoding):
    config, path = CONFIGS["Llama 3.1"], tmp_path / "config.json"
    path.write_text(json.dumps(config | {"name": "模型"}, ensure_ascii=False), encoding)
    objects = [types.SimpleNamespace(**config), types.SimpleNamespace(to_dict=lambda: config)]
    for source in (path, str(path), tmp_path, *objects):
        assert described(RotaryEmbedding.from_config(source)) == EXPECTED["Llama 3.1"]


def test_ernie_vl_as_first_released():
    config = model("ernie4_5_moe_vl", 2560, 20, 131072, rope_theta=500000, freq_allocation=20)
    assert RotaryEmbedding.from_config(config).axes == AXES["ERNIE-4.5-VL"]


def test_rope_scaling_added_beside_rope_parameters_wins():
    config = CONFIGS["Qwen3"] | {"rope_scaling": {"type": "linear", "factor": 2}}
    assert described(RotaryEmbedding.from_config(config))[4:6] == (1e6, 2)


def test_other_libraries_keys():
    paddlenlp = CONFIGS["Llama 2"] | {"rope_scaling_type": "linear", "rope_scaling_factor": 4.0}
    assert described(RotaryEmbedding.from_config(paddlenlp)) == EXPECTED["Vicuna 16K"]
    megatron = CONFIGS["Llama 2"] | {"kv_channels": 64, "rotary_percent": 0.5}
    assert described(RotaryEmbedding.from_config(megatron))[:3] == (64, 0, 32)
    hunyuan = CONFIGS["Llama 2"] | {"rope_scaling": {"type": "dynamic", "alpha": 1000, "factor": 1}}
    assert described(RotaryEmbedding.from_config(hunyuan))[5] == 1000


def test_layer_types():
    by_type = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    for config in (GEMMA_3, {"model_type": "gemma3_text", "rope_parameters": by_type}):
        full, sliding = (RotaryEmbedding.from_config(config, layer_type=x) for x in by_type)
        assert described(full) == (256, 0, 256, "half", 1e6, 8, 1)
        assert described(sliding) == (256, 0, 256, "half", 1e4, 1, 1)


def test_proportional_scaling_keeps_the_whole_head():
    rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    layer = RotaryEmbedding.from_config(model("llama", 512, 8, 64, rope_parameters=rope))
    assert (layer.rotary_dim, np.count_nonzero(layer.frequencies)) == (64, 8)


def test_overrides():
    k_rope = RotaryEmbedding.from_config(CONFIGS["DeepSeek-V3"], head_dim=64, layout="bhsd")
    assert (described(k_rope), k_rope.layout) == ((64, 0, 64, "adjacent", 1e4, 40, 1), "bhsd")
    bare = RotaryEmbedding.from_config({"head_dim": 32}, pairing="adjacent", base=7.0)
    assert described(bare) == (32, 0, 32, "adjacent", 7.0, 1, 1)
    with pytest.raises(TypeError, match="theta"):
        RotaryEmbedding.from_config(CONFIGS["Llama 2"], theta=1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIGS["Llama 2"] | {"model_type": "novel"}, "known 'model_type'.*got 'novel'"),
        (CONFIGS["Llama 2"] | {"model_type": None}, "known 'model_type'"),
        (CONFIGS["Llama 2"] | {"num_attention_heads": None}, "key 'num_attention_heads'"),
        (CONFIGS["Llama 3.1"] | {"rope_theta": None}, "key 'rope_theta'"),
        (model("mixtral", 4096, 32, 32768), "key 'rope_theta'"),
        (CONFIGS["Llama 2"] | {"rope_scaling": {"type": "novel"}}, "got 'novel'"),
        (CONFIGS["Llama 2"] | {"rope_scaling": {"factor": 2}}, "key 'rope_type' or 'type'"),
        (CONFIGS["Llama 2"] | {"rope_scaling": {"type": "linear"}}, "key 'factor'"),
        (CONFIGS["Qwen2.5-VL"] | {"head_dim": 64}, "mrope_section must be 3 counts that sum to 32"),
        (CONFIGS["Llama 2"] | {"rope_scaling_type": "ntk"}, "rope_scaling_type must be one of"),
        (CONFIGS["Llama 2"] | {"model_type": "falcon", "alibi": True}, "'alibi'"),
        (GEMMA_3, "layer_type must be one of full_attention, sliding_attention, got None"),
    ],
)
def test_nothing_is_guessed(config, message):
    with pytest.raises(ValueError, match=message):
        RotaryEmbedding.from_config(config)


def test_unreadable_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        RotaryEmbedding.from_config(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config must be JSON, but .*config\.json is not"):
        RotaryEmbedding.from_config(tmp_path)
    with pytest.raises(TypeError, match="config must be a dict, a path or an object, got int"):
        RotaryEmbedding.from_config(3)
