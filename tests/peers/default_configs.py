"""The default config of every config class in transformers."""

import copy

import transformers

FULL, SLIDING = "full_attention", "sliding_attention"
_HEADS_OF_128 = {"hidden_size": 4096, "num_attention_heads": 32}
_HALF_ROTATES = {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}

# Some defaults are not those of a model that could run, or of one that rotates.
REPAIRS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass_text": {
        "layer_types": [SLIDING, FULL] * 20,
        "rope_parameters": {SLIDING: {"rope_theta": 5e4}, FULL: None},
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 32},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "gemma4_unified_text": {"num_kv_shared_layers": 0},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": _HEADS_OF_128,
    "glm4v_text": _HALF_ROTATES,
    "glm_image_text": _HALF_ROTATES,
    "granitemoehybrid": {
        "layer_types": ["linear_attention", FULL] * 16,
        "position_embedding_type": "rope",
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 16},
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "qwen3_omni_moe_text": _HEADS_OF_128,
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 512},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "zamba2": {"use_mem_rope": True},
}
_NEED_ARGUMENTS = {"Gemma4AssistantConfig"}


def _subclasses(cls):
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def default_configs():
    """By the class's name."""
    # Listing the registered classes imports the modules that hold the others.
    classes = {*transformers.CONFIG_MAPPING.values(), *_subclasses(transformers.PreTrainedConfig)}
    return {
        cls.__name__: _repaired(cls)
        for cls in sorted(classes, key=lambda cls: cls.__name__)
        if cls.__name__ not in _NEED_ARGUMENTS
    }


def _repaired(cls):
    config = cls(**copy.deepcopy(REPAIRS.get(cls.model_type, {})))
    model = language_model(config)
    if model is not config and model.model_type in REPAIRS:
        owner = getattr(config, "thinker_config", config)
        owner.text_config = _repaired(type(model))
    return config


def language_model(config):
    inner = getattr(config, "text_config", None) or getattr(config, "thinker_config", None)
    return language_model(inner) if inner else config
