"""`layer_index` on configs that have a pattern, an interval or a list in place of `layer_types`."""

import pytest

from fused_rope_paddle._configs.families import FAMILIES
from tests.models.checks import FULL, SLIDING, assert_rotates, from_config
from tests.models.configs import model
from tests.support.oracle import frequencies

pytestmark = pytest.mark.filterwarnings("error")

LINEAR = "linear_attention"
# A character for each layer: the exponent of its base, or a dot if it does not rotate.
CASES = [
    ("afmoe", {"global_attn_every_n_layers": 3}, "66.66."),
    ("bailing_hybrid", {"layer_group_size": 3}, "..6..666"),
    ("bamba", {"attn_layer_indices": [1, 4]}, ".6..6."),
    ("cohere2", {"sliding_window_pattern": 3}, "66.66."),
    ("cohere2", {}, "666.666."),
    ("cohere2_moe", {"first_k_dense_replace": 2}, "66666.6"),
    ("deepseek_v4", {"compress_ratios": [0, 0, 4, 128, 0], "compress_rope_theta": 1e5}, "66556"),
    ("deepseek_v4", {"csa_compress_ratios": [4, 0], "compress_rope_theta": 1e5}, "56"),
    ("exaone4", {"sliding_window_pattern": "LLG"}, "66.66."),
    ("exaone4", {"sliding_window_pattern": 2}, "6.6."),
    ("exaone4", {"sliding_window_pattern": None, "sliding_window": None}, "6666"),
    ("flint", {"no_rope_layer_indices": [0, 1, 3, 5]}, "..6.6."),
    ("gemma3_text", {"sliding_window_pattern": 6}, "444446"),
    ("gemma3_text", {"_sliding_window_pattern": 2.0}, "4646"),
    ("gemma3n_text", {}, "444464"),
    (
        "granitemoehybrid",
        {"layers_block_type": ["mamba", "attention"], "position_embedding_type": "rope"},
        ".6",
    ),
    ("lfm2", {"full_attn_idxs": [2, 3]}, "..66."),
    ("mimo_v2_flash", {"hybrid_layer_pattern": [0, 1, 1, 0], "head_dim": 192}, "6446"),
    ("minimax", {"attn_type_list": [0, 0, 1]}, "..6"),
    ("mllama_text_model", {"cross_attention_layers": [1, 3]}, "6.6.6"),
    ("olmo_hybrid", {}, "...6."),
    ("olmo_hybrid", {}, ".6"),
    ("qwen3_next", {"full_attention_interval": 3}, "..6..6"),
    ("qwen3_5_text", {}, "...6."),
    ("recurrent_gemma", {"_block_types": ["recurrent", "attention"]}, ".6.6"),
    ("step3p5", {"use_rope_layers": [True, False, True]}, "6.6"),
    ("step3p5", {"use_rope_layers": []}, "666"),
    ("zamba2", {"layers_block_type": ["mamba", "hybrid"], "use_mem_rope": True}, ".6"),
]


def sized(model_type, depth, **keys):
    usual = {"head_dim": 128, "rope_theta": 1e6, "num_hidden_layers": depth}
    return model(model_type, 4096, 32, 4096, **usual | keys)


def bases(config, depth, **overrides):
    def base_at(index):
        try:
            return f"{from_config(config, layer_index=index, **overrides).base:.0e}"[-1]
        except ValueError as error:
            if f"layers [{index}] do not rotate" not in str(error):
                raise
            return "."

    return "".join(map(base_at, range(depth)))


@pytest.mark.parametrize(("model_type", "keys", "expected"), CASES)
def test_each_layer(model_type, keys, expected):
    config, depth = sized(model_type, len(expected), **keys), len(expected)
    assert bases(config, depth) == expected
    with pytest.raises(ValueError, match=f"layer_index must be below {depth}"):
        from_config(config, layer_index=depth)


def test_every_type_whose_layers_differ_has_a_pattern():
    differ = [x for x in FAMILIES.items() if x[1].kinds or x[1].rotating.startswith("sliding")]
    assert [name for name, family in differ if family.schedule is None] == []


def test_modernbert_starts_with_a_full_layer():
    keys = {"global_rope_theta": 1e5, "local_rope_theta": 1e3, "global_attn_every_n_layers": 3}
    assert bases(model("modernbert", 768, 12, 8192, **keys), 5) == "53353"


def test_a_period_needs_no_number_of_layers():
    config = {"model_type": "gemma3", "text_config": {"hidden_size": 5376}}
    assert [from_config(config, layer_index=i).base for i in (59, 60)] == [1e6, 1e4]


def test_a_last_layer_that_is_always_full():
    config = {"model_type": "gemma4_text", "num_hidden_layers": 8}
    assert [from_config(config, layer_index=i).head_dim for i in (5, 6, 7)] == [512, 256, 512]


def test_layer_types_overrule_the_pattern():
    config = sized("gemma3_text", 2, sliding_window_pattern=2, layer_types=[FULL, SLIDING])
    assert bases(config, 2) == "64"


def test_the_warning_lists_the_layers_that_do_not_rotate():
    with pytest.warns(UserWarning, match=r"layers \[3, 7\] do not rotate"):
        from_config(sized("cohere2", 8))


def test_a_kind_that_the_pattern_never_reaches_can_still_be_asked_for():
    assert from_config(sized("gemma3_text", 2), layer_type=FULL).base == 1e6


def test_an_unknown_type_has_its_usual_keys_read_and_others_named():
    assert bases(sized("novel", 4, full_attention_interval=2), 4, pairing="half") == ".6.6"
    config = sized("novel", 4, attn_layer_period=2, moe_layer_interval=2)
    with pytest.warns(UserWarning, match=r"rotation: attn_layer_period=2\. "):
        from_config(config, pairing="half", layer_index=0)


@pytest.mark.parametrize("scaled", [FULL, SLIDING])
def test_step_3_5_names_the_kinds_that_scale(rng, scaled):
    keys = {"yarn_only_types": [scaled], "rope_scaling": {"type": "linear", "factor": 2}}
    config = sized("step3p5", 2, layer_types=[FULL, SLIDING], **keys)
    for kind in (FULL, SLIDING):
        per_pair = frequencies(1e6, 128) / (2 if kind == scaled else 1)
        assert_rotates(rng, from_config(config, layer_type=kind), per_pair)


LING = sized("bailing_hybrid", 32, qk_nope_head_dim=128, qk_rope_head_dim=64, layer_group_size=8)
LING |= {"partial_rotary_factor": 0.5, "rope_interleave": True}
LING_2_5 = {"architectures": ["BailingMoeV2_5ForCausalLM"]}


@pytest.mark.parametrize("keys", [LING_2_5, {"group_norm_size": 4, "rotary_dim": 64}])
def test_lings_linear_layers_rotate_otherwise_than_its_latent_ones(rng, keys):
    config, per_pair = LING | keys, frequencies(1e6, 64)
    for choice in ({"layer_index": 0}, {"layer_type": LINEAR}):
        assert_rotates(rng, from_config(config, **choice), per_pair, "half", head_dim=128)
    for choice in ({"layer_index": 7}, {"layer_type": FULL}):
        assert_rotates(rng, from_config(config, **choice), per_pair, "adjacent", start=128)
    with pytest.raises(ValueError, match=f"layer_type must be one of {FULL}, {LINEAR}"):
        from_config(config)


@pytest.mark.parametrize(
    "keys",
    [
        {"architectures": ["BailingMoeV3ForCausalLM"], "group_norm_size": 1},
        {"short_conv_kernel_size": 4, "group_norm_size": 1, "use_mla_nope": False},
        LING_2_5 | {"linear_rope": False},
    ],
)
def test_lings_whose_linear_layers_do_not_rotate(keys):
    assert bases(LING | keys, 8) == ".......6"


def test_a_ling_with_no_rotation_at_all():
    with pytest.raises(ValueError, match="does not rotate: 'use_mla_nope' is True"):
        from_config(LING | {"use_mla_nope": True})


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gemma3_text", {"sliding_window_pattern": 0}),
        ("gemma3_text", {"sliding_window_pattern": "6"}),
        ("qwen3_next", {"full_attention_interval": "4"}),
        ("qwen3_next", {"num_hidden_layers": 10**8}),
        ("mimo_v2_flash", {"hybrid_layer_pattern": [0, 2]}),
        ("bamba", {"attn_layer_indices": ["1"]}),
        ("lfm2", {"full_attn_idxs": 2}),
    ],
)
def test_a_bad_pattern_is_named(model_type, keys):
    with pytest.raises((TypeError, ValueError), match=next(iter(keys))):
        from_config(sized(model_type, 4, **keys), layer_index=1)
