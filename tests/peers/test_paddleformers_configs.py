"""from_config on every model type of PaddleFormers, against that model's own rotary code."""

import __future__

import ast
import importlib
import inspect
import re
import types
from pathlib import Path

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.peers.scores import REASON, Rotated, gives_the_same_scores
from tests.support.helpers import sample, tensor, values
from tests.support.oracle import frequencies

formers = pytest.importorskip("paddleformers.transformers", reason=REASON)
pytestmark = pytest.mark.filterwarnings("error:from_config")

TOKENS = 7
CLASS_NAMES = importlib.import_module(f"{formers.__name__}.auto.configuration").CONFIG_MAPPING_NAMES
FOLDERS = {"ernie4_5_moe_vl": "ernie4_5_moe_vl.model"} | {
    f"{name}_text": name for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
}


def sections(*counts, **more):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(counts), **more}


# Some defaults are not those of a model that could run.
REPAIRS = {
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe": {
        "text_config": {
            "head_dim": 128,
            "rope_scaling": sections(8, 12, 12, partial_rotary_factor=0.5),
        }
    },
}
# Their rotary code is in PaddleFleet, which is not installed. For each kind of layer: head_dim,
# rotary_start, rotary_dim, pairing, base, and what the last pair is slowed by.
IN_PADDLEFLEET = {
    "deepseek_v32": {None: (192, 128, 64, "adjacent", 1e4, 1)},
    "deepseek_v4": {
        "sliding_attention": (512, 448, 64, "adjacent", 1e4, 1),
        "compressed_sparse_attention": (512, 448, 64, "adjacent", 1.6e5, 16),
    },
    "glm_moe_dsa": {None: (256, 192, 64, "adjacent", 1e4, 1)},
    "kimi_k2": {None: (192, 128, 64, "adjacent", 1e4, 1)},
    "minimax_m2": {None: (128, 0, 64, "half", 5e6, 1)},
    "qwen3_5": {None: (64, 0, 16, "half", 1e6, 1)},
    "qwen3_5_moe": {None: (64, 0, 16, "half", 1e6, 1)},
}


def config_of(model_type, **keys):
    folder = f"{formers.__name__}.{FOLDERS.get(model_type, model_type)}"
    classes = vars(importlib.import_module(f"{folder}.configuration"))
    cls = classes[(CLASS_NAMES | {"ernie4_5_moe_vl": "Ernie4_5_VLMoeConfig"})[model_type]]
    return cls(**REPAIRS.get(model_type, {}), **keys)


def source_of(config):
    return Path(inspect.getfile(type(config))).with_name("modeling.py").read_text()


def code_of(config):
    """The rotary classes and functions alone: most of the modules need PaddleFleet to load."""
    tree = ast.parse(source_of(config))
    tree.body = [
        x for x in tree.body if re.search("(?i)rotary|rotate|^RopeEmb", getattr(x, "name", ""))
    ]
    for definition in tree.body:
        definition.decorator_list = []  # One of them switches to a GPU kernel.
    utilities = importlib.import_module(f"{formers.__name__}.modeling_rope_utils")
    scope = vars(utilities) | {"nn": paddle.nn}
    exec(compile(tree, "modeling.py", "exec", __future__.annotations.compiler_flag), scope)
    return types.SimpleNamespace(**{x.name: scope[x.name] for x in tree.body})


def rotated(rng, config):
    """By the model's rotary module and function."""
    code, text = code_of(config), getattr(config, "text_config", config)
    (rotary,) = (
        cls
        for name, cls in vars(code).items()
        if name.endswith("RotaryEmbedding") and "Vision" not in name
    )
    if config.model_type == "ernie4_5_moe":  # It has the dense model's attention.
        code = code_of(config_of("ernie4_5"))
    apply = getattr(code, "apply_multimodal_rotary_pos_emb", None) or code.apply_rotary_pos_emb
    takes = inspect.signature(apply).parameters
    has_axes = "multimodal" in apply.__name__ or config.model_type == "glm_ocr"
    positions = rng.integers(0, 200, (3, TOKENS) if has_axes else TOKENS)
    ids = tensor(positions[..., None, :], "int64")

    width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    start = getattr(text, "qk_nope_head_dim", 0)
    before = sample(rng, (TOKENS, width))
    q = tensor(before[None, :, None] if start else before[None, None])
    offered = {
        "position_ids": ids,
        "mrope_section": text.rope_parameters.get("mrope_section", [16, 24, 24]),
    }
    more = {name: value for name, value in offered.items() if name in takes}
    after, _ = apply(q, q, *rotary(text)(q, ids), **more)
    return Rotated(before, values(after).reshape(TOKENS, width), start, start + width, positions)


@pytest.mark.parametrize(
    "model_type", sorted(CLASS_NAMES.keys() - IN_PADDLEFLEET.keys() - {"ernie4_5_moe_vl"})
)
def test_model_types(rng, model_type):
    config = config_of(model_type)
    rope = RotaryEmbedding.from_config(config, layer_type="full_attention")
    assert gives_the_same_scores(rope, rotated(rng, config))


@pytest.mark.parametrize("model_type", IN_PADDLEFLEET)
def test_model_types_that_run_in_paddlefleet(model_type):
    for kind, (*window, base, slowed) in IN_PADDLEFLEET[model_type].items():
        rope = RotaryEmbedding.from_config(config_of(model_type), layer_type=kind)
        assert [rope.head_dim, rope.rotary_start, rope.rotary_dim, rope.pairing] == window
        plain = frequencies(base, rope.rotary_dim)
        np.testing.assert_allclose(rope.frequencies[[1, -1]], plain[[1, -1]] / [1, slowed])
        assert rope.amplitude == 1


@pytest.mark.parametrize("compression_ratio", [1, 4])
def test_ernie_vl(rng, compression_ratio):
    keys = {"hidden_size": 256, "num_attention_heads": 2, "compression_ratio": compression_ratio}
    config = config_of("ernie4_5_moe_vl", **keys)
    rotary = code_of(config).RopeEmbedding(
        128, compression_ratio, config.rope_theta, config.freq_allocation
    )
    positions, before = rng.integers(0, 200, (3, TOKENS)), sample(rng, (TOKENS, 128))
    q, table = tensor(before[None, :, None]), rotary(200).transpose([0, 2, 1, 3])
    after, _ = rotary.apply_rotary_3d(table, q, q, tensor(positions.T[None], "int64"))
    peer = Rotated(before, values(after)[0, :, 0], 0, 128, positions)
    assert gives_the_same_scores(RotaryEmbedding.from_config(config), peer)


@pytest.mark.parametrize(
    "model_type", ["glm4v_moe", "glm_ocr", "paddleocr_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
)
def test_vision_towers(rng, model_type):
    config = config_of(model_type)
    code, rope = code_of(config), RotaryEmbedding.from_config(config.vision_config)
    (rotary,) = (cls for name, cls in vars(code).items() if name.endswith("VisionRotaryEmbedding"))
    tower = config.vision_config.to_dict()
    width = tower["hidden_size"] // (tower.get("num_heads") or tower["num_attention_heads"])
    positions, before = rng.integers(0, 40, (2, TOKENS)), sample(rng, (TOKENS, width))
    angles = rotary(width // 2)(40)[tensor(positions.T, "int64")].flatten(1)
    if model_type != "paddleocr_vl":  # Its function repeats the tables itself.
        angles = paddle.concat([angles, angles], axis=-1)
    q = tensor(before[:, None])
    after, _ = code.apply_rotary_pos_emb_vision(q, q, angles.cos(), angles.sin())
    peer = Rotated(before, values(after).reshape(TOKENS, width), 0, width, positions)
    assert gives_the_same_scores(rope, peer)


def test_its_yarn_takes_the_factor_from_the_two_lengths(rng):
    """One of the two differences from transformers that docs/models.md describes."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    config = config_of("qwen3", max_position_embeddings=16384, rope_scaling=dict(yarn))
    theirs = rotated(rng, config)
    with pytest.warns(UserWarning, match="PaddleFormers 1.2 takes YaRN's factor .* 16, and not 4"):
        assert not gives_the_same_scores(RotaryEmbedding.from_config(config), theirs)
    like_theirs = RotaryEmbedding.from_config(config, scaling=yarn | {"factor": 16})
    assert gives_the_same_scores(like_theirs, theirs)


def test_its_gemma_3_has_one_table_for_all_layers(rng):
    config = config_of("gemma3_text")
    assert source_of(config).count("self.rotary_emb(") == 1
    with pytest.warns(UserWarning, match="PaddleFormers 1.2 rotates Gemma 3's sliding layers"):
        sliding = RotaryEmbedding.from_config(config, layer_type="sliding_attention")
    quiet = RotaryEmbedding.from_config(config.to_dict(), layer_type="sliding_attention")
    assert quiet.base == sliding.base
    assert not gives_the_same_scores(sliding, rotated(rng, config))
