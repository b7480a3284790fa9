"""PaddleFormers' own classes, with tiny configs."""

import importlib
import sys
from types import ModuleType
from unittest import mock

import pytest

from tests.peers.patched import LAYERS, REASON, TEXT, with_random_weights

pytest.importorskip("paddleformers.transformers", reason=REASON)


def _mrope(*sections):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections]}
    }


_HEAD = {"head_dim": 16}
_EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24}
_ROUTED_EXPERTS = _EXPERTS | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LINEAR_ATTENTION = {
    "num_hidden_layers": LAYERS + 1,
    "layer_types": ["linear_attention", *["full_attention"] * LAYERS],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
}
# Its experts' kernels exist only for GPUs, so both layers come before the first that has experts.
_ERNIE_DENSE = {
    "moe_layer_start_index": LAYERS,
    "moe_group": "dummy",
    "num_nextn_predict_layers": 0,
}

# The class, and what its config needs beyond the common sizes. Where the class that ends in
# ForCausalLM builds a PaddleFleet model, the one that ends in Model is used.
TEXT_MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "qwen2": ("Qwen2Model", {}),
    "qwen2_moe": ("Qwen2MoeModel", _QWEN_EXPERTS),
    "qwen3": ("Qwen3Model", _HEAD),
    "qwen3_moe": ("Qwen3MoeModel", _HEAD | _QWEN_EXPERTS),
    "qwen3_next": ("Qwen3NextModel", _HEAD | _QWEN_EXPERTS | _LINEAR_ATTENTION),
    "gemma3_text": ("Gemma3ForCausalLM", _HEAD),
    "phi3": ("Phi3ForCausalLM", {"partial_rotary_factor": 0.75}),
    "gpt_oss": ("GptOssForCausalLM", _HEAD | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "glm4_moe": ("Glm4MoeModel", _HEAD | _ROUTED_EXPERTS),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _LATENT_ATTENTION | _ROUTED_EXPERTS),
    "ernie4_5": ("Ernie4_5ForCausalLM", _HEAD),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", _HEAD | _ERNIE_DENSE),
    "qwen2_5_vl": ("Qwen2_5_VLTextModel", _mrope(2, 3, 3)),
    "qwen3_vl": ("Qwen3VLTextModel", _HEAD | _mrope(4, 2, 2)),
    "qwen3_vl_moe": ("Qwen3VLMoeTextModel", _HEAD | _QWEN_EXPERTS | _mrope(4, 2, 2)),
    "glm4v_moe": ("Glm4vMoeTextModel", _HEAD | _ROUTED_EXPERTS | _mrope(2, 1, 1)),
    "glm_ocr": ("GlmOcrTextModel", _HEAD | _mrope(2, 3, 3)),
    "paddleocr_vl": (
        "Ernie4_5Model",
        _HEAD | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    ),
}
MULTIMODAL = [name for name in TEXT_MODELS if name.endswith(("_vl", "_vl_moe", "v_moe", "_ocr"))]

PATCH_SIZE = 2
_TOWER = {
    "depth": LAYERS,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_heads": 3,
    "out_hidden_size": 32,
    "patch_size": PATCH_SIZE,
    "image_size": 16,
}
_DEEP_STACK = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
TOWERS = {
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", _DEEP_STACK),
    "qwen3_vl_moe": ("Qwen3VLMoeVisionModel", _DEEP_STACK),
    "glm4v_moe": ("Glm4vMoeVisionModel", {}),
    "glm_ocr": ("GlmOcrVisionModel", {}),
    "paddleocr_vl": (
        "PaddleOCRVisionModel",
        {"num_hidden_layers": LAYERS, "num_attention_heads": 3},
    ),
    "ernie4_5_moe_vl.model.dfnrope": ("DFNRopeVisionTransformerPretrainedModel", {"embed_dim": 48}),
}


def text_model(name, rng, **changes):
    class_name, options = TEXT_MODELS[name]
    model_class = getattr(modeling(name), class_name)
    config = _config(model_class.config_class, TEXT | options | changes)
    return with_random_weights(model_class(config), rng)


def tower(name, rng):
    class_name, options = TOWERS[name]
    code = modeling(name)
    model_class = getattr(code, class_name)
    config_class = code.GlmOcrVisionConfig if name == "glm_ocr" else model_class.config_class
    config = _config(config_class, _TOWER | options)
    if name.startswith("ernie"):  # It takes the whole model's config.
        config = _config(config_class, {"vision_config": config, "pixel_hidden_size": 48})
    return with_random_weights(model_class(config), rng)


def modeling(name):
    """Imports a model's code, with empty stand-ins for what needs PaddleFleet or Triton."""
    stand_ins = {
        "paddleformers.transformers.gpt_provider": {
            "GPTModelProvider": type("GPTModelProvider", (), {"transform_rules": {}})
        },
        "paddleformers.transformers.qwen3_vl.modeling_fleet": {
            "Qwen3VLModelDist": object,
            "Qwen3VLProvider": object,
        },
        "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
        "paddleformers.triton_kernels": {
            "apply_rotary_pos_emb_vision": mock.Mock(is_available=lambda *_: False)
        },
    }
    for module_name, contents in stand_ins.items():
        if module_name not in sys.modules:
            sys.modules[module_name] = ModuleType(module_name)
            vars(sys.modules[module_name]).update(contents)
    return importlib.import_module(f"paddleformers.transformers.{name}.modeling")


def _config(config_class, options):
    config = config_class(**options, fuse_rms_norm=False)
    config._attn_implementation = "eager"
    return config
