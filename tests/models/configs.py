"""The RoPE keys of released models' config.json, in the forms in which they ship."""

import numpy as np

ORIGINAL = "original_max_position_embeddings"


def model(model_type, hidden_size, heads, max_length, **keys):
    return {
        "model_type": model_type,
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
        "max_position_embeddings": max_length,
        **keys,
    }


def scaled(theta, **rope_scaling):
    return {"rope_theta": theta, "rope_scaling": rope_scaling}


CONFIGS = {
    "Llama 2": model("llama", 4096, 32, 4096, rope_scaling=None),
    "Vicuna 16K": model("llama", 4096, 32, 4096, rope_scaling={"type": "linear", "factor": 4.0}),
    "dynamic NTK": model("llama", 4096, 32, 2048, **scaled(1e4, type="dynamic", factor=2.0)),
    "Llama 3.1": model("llama", 4096, 32, 131072, head_dim=None)
    | scaled(
        5e5,
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        **{ORIGINAL: 8192},
    ),
    "Qwen2.5 with YaRN": model("qwen2", 3584, 28, 32768)
    | scaled(1e6, type="yarn", factor=4.0, **{ORIGINAL: 32768}),
    "Qwen3": model("qwen3", 1024, 16, 40960, head_dim=128)
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000000}},
    "Phi-2": model("phi", 2560, 32, 2048, rope_theta=1e4, partial_rotary_factor=0.4),
    # The released config's keys, with made-up factors.
    "Phi-4 mini": model("phi3", 3072, 24, 131072, partial_rotary_factor=0.75, **{ORIGINAL: 4096})
    | scaled(
        1e4, type="longrope", short_factor=[1.0] * 48, long_factor=np.geomspace(1, 48, 48).tolist()
    ),
    "GLM-4": model("glm", 4096, 32, 131072, head_dim=128, rope_theta=1e4),
    "Pythia": model("gpt_neox", 2048, 16, 2048, rotary_pct=0.25, rotary_emb_base=10000),
    "ERNIE 4.5": model("ernie4_5", 1024, 16, 131072, head_dim=128, rope_theta=500000),
    "DeepSeek-V3": model(
        "deepseek_v3", 7168, 128, 163840, qk_nope_head_dim=128, qk_rope_head_dim=64
    )
    | scaled(
        10000,
        type="yarn",
        factor=40,
        beta_fast=32,
        beta_slow=1,
        mscale=1.0,
        mscale_all_dim=1.0,
        **{ORIGINAL: 4096},
    ),
    "Qwen2.5-VL": model("qwen2_5_vl", 3584, 28, 128000)
    | scaled(1e6, type="mrope", mrope_section=[16, 24, 24]),
    "Qwen3-VL": {
        "model_type": "qwen3_vl",
        "text_config": model("qwen3_vl_text", 4096, 32, 262144, head_dim=128)
        | scaled(5e6, rope_type="default", mrope_interleaved=True, mrope_section=[24, 20, 20]),
    },
    "ERNIE-4.5-VL": {
        "model_type": "ernie4_5_vl_moe",
        "text_config": model("ernie4_5_vl_moe_text", 2560, 20, 131072)
        | scaled(500000, type="default", mrope_section=[22, 22, 20]),
    },
}
