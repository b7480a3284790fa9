"""patch() and patch(model) on PaddleFormers' models."""

import importlib
import re

import numpy as np
import paddle
import pytest

import fused_rope_paddle
from tests.patching.support import fused_calls
from tests.peers import paddleformers_models as models
from tests.peers.patched import (
    LAYERS,
    TEXT,
    assert_all_close,
    assert_fused_in_bfloat16,
    assert_patch_changes_nothing,
    first_tensor,
    greedy_steps,
    output_and_gradients,
    random_tokens,
    with_random_weights,
)
from tests.support.helpers import run_python, sample, tensor, values

STEPS = 4
BROKEN_CACHES = {
    "deepseek_v3": "squeezes the sequence axis of a single token out of its tables",
    "qwen3_next": "joins new keys to its cache along the heads",
}


def inputs_for(model, tokens):
    if type(model).__name__ == "Glm4vMoeTextModel":  # It refuses input_ids.
        return {"inputs_embeds": model.embed_tokens(tokens)}
    return {"input_ids": tokens}


def random_positions(rng, name, tokens):
    """Each sequence, and each axis of a multimodal model, has its own."""
    axes = [3] if name in models.MULTIMODAL else []
    return paddle.to_tensor(rng.integers(0, 64, [*axes, *tokens.shape]))


def decode(model, prompt, axes=False):
    def step(tokens, positions, cache):
        output = model(
            **inputs_for(model, tokens),
            position_ids=paddle.stack([positions, positions // 2, positions % 3])
            if axes
            else positions,
            past_key_values=cache,
            use_cache=True,
            return_dict=True,
        )
        return first_tensor(output), output.past_key_values

    model.eval()
    return greedy_steps(step, prompt, STEPS)


@pytest.mark.parametrize("name", models.TEXT_MODELS)
def test_text_model_trains_as_before(rng, name):
    model, tokens = models.text_model(name, rng), random_tokens(rng)
    positions = random_positions(rng, name, tokens)

    def train():
        inputs = inputs_for(model, tokens)
        return output_and_gradients(model, **inputs, position_ids=positions, use_cache=False)

    assert_patch_changes_nothing(model, train, LAYERS)


@pytest.mark.parametrize("name", models.TEXT_MODELS)
def test_text_model_generates_as_before(rng, name):
    model, prompt = models.text_model(name, rng), random_tokens(rng)
    axes = name in models.MULTIMODAL
    if name in BROKEN_CACHES:
        with pytest.raises(ValueError, match="InvalidArgument"):
            decode(model, prompt)
        pytest.skip(f"it cannot decode without the patch either: it {BROKEN_CACHES[name]}")
    assert_patch_changes_nothing(model, lambda: decode(model, prompt, axes), LAYERS * STEPS)


@pytest.mark.parametrize("in_3d", [False, True])
def test_ernie_vl_text_attention_trains_as_before(rng, in_3d):
    code = models.modeling("ernie4_5_moe_vl.model")
    options = {"rope_3d": in_3d, "freq_allocation": 2, "use_flash_attention": False}
    configs = importlib.import_module(f"{code.__package__}.configuration")
    config = configs.Ernie4_5_MoeConfig(**TEXT, **options, apply_rope_fusion=False)
    model = with_random_weights(code.Ernie4_5_Attention(config), rng)
    x = tensor(sample(rng, (3, 11, 64)))
    ids = paddle.to_tensor(rng.integers(0, 30, (3, 11, 3))) if in_3d else None
    patch = assert_patch_changes_nothing(
        model, lambda: output_and_gradients(model, x, position_ids=ids), 1
    )
    name = f"{code.__name__}.RopeEmbedding.apply_rotary{'_3d' * in_3d}"
    assert patch.calls[name].fused == 1


GRIDS = [[1, 4, 6], [1, 2, 4]]  # Two images, in patches.
PATCHES = [24, 8]


def flat_images(rng, frames):
    pixels = sample(rng, (sum(PATCHES), 3 * frames * models.PATCH_SIZE**2))
    return {"hidden_states": tensor(pixels), "grid_thw": paddle.to_tensor(GRIDS)}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v_moe", "glm_ocr"])
def test_vision_tower_trains_as_before(rng, name):
    model, inputs = models.tower(name, rng), flat_images(rng, frames=2)
    assert_patch_changes_nothing(model, lambda: output_and_gradients(model, **inputs), LAYERS)


def test_paddleocr_vision_tower_trains_as_before(rng):
    model, side = models.tower("paddleocr_vl", rng), models.PATCH_SIZE
    inputs = {
        "pixel_values": tensor(sample(rng, (1, sum(PATCHES), 3, side, side))),
        "image_grid_thw": paddle.to_tensor(GRIDS),
        "position_ids": paddle.concat([paddle.arange(n) for n in PATCHES]),
        "sample_indices": paddle.to_tensor(np.repeat([0, 1], PATCHES)),
        "cu_seqlens": paddle.to_tensor(np.cumsum([0, *PATCHES]), "int32"),
        "interpolate_pos_encoding": True,
        "return_pooler_output": False,
        "use_rope": True,
    }
    assert_patch_changes_nothing(model, lambda: output_and_gradients(model, **inputs), LAYERS)


def test_ernie_vision_tower_trains_as_before(rng, monkeypatch):
    def attention(q, k, v, **_):
        """Stands in for flash attention, which has no CPU kernel."""
        q, k, v = (x.astype("float32").transpose([0, 2, 1, 3]) for x in (q, k, v))
        scores = paddle.matmul(q, k, transpose_y=True) / q.shape[-1] ** 0.5
        return (paddle.nn.functional.softmax(scores) @ v).transpose([0, 2, 1, 3])

    name = "ernie4_5_moe_vl.model.dfnrope"
    monkeypatch.setattr(models.modeling(name), "flashmask_attention", attention)
    model, inputs = models.tower(name, rng), flat_images(rng, frames=1)
    # It turns q and k in separate calls, and rounds them to bfloat16 for its attention.
    assert_patch_changes_nothing(
        model, lambda: output_and_gradients(model, **inputs), 2 * LAYERS, tolerance=4e-3
    )


@pytest.mark.parametrize("name", ["llama", "ernie4_5"])
def test_generate_gives_the_same_tokens_and_scores(rng, name):
    model, prompt = models.text_model(name, rng), random_tokens(rng)
    model.eval()

    def generate():
        options = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "use_cache": True}
        return [*map(values, model.generate(prompt, decode_strategy="greedy_search", **options))]

    assert_patch_changes_nothing(model, generate, LAYERS * STEPS)


def test_recompute_runs_the_fused_op_again(rng):
    recompute = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    model, tokens = models.text_model("llama", rng, **recompute), random_tokens(rng)
    assert_patch_changes_nothing(model, lambda: output_and_gradients(model, tokens), 2 * LAYERS)


@pytest.mark.parametrize("name", models.TEXT_MODELS)
def test_bfloat16_calls_are_fused(rng, name):
    model, tokens = models.text_model(name, rng), random_tokens(rng)
    inputs = inputs_for(model, tokens) | {"position_ids": random_positions(rng, name, tokens)}
    assert_fused_in_bfloat16(model, lambda: model(**inputs))


def test_a_checkpoint_is_the_same_with_the_patch(rng):
    model = models.text_model("llama", rng)
    before = {name: values(x) for name, x in model.state_dict().items()}
    with fused_rope_paddle.patch(model):
        model(random_tokens(rng))
        np.testing.assert_equal({name: values(x) for name, x in model.state_dict().items()}, before)


def test_a_module_is_patched_before_any_model_is_built(rng):
    code = models.modeling("qwen2_5_vl")
    with fused_rope_paddle.patch(code) as patch:
        model, tokens = models.text_model("qwen2_5_vl", rng), random_tokens(rng)
        assert fused_calls(lambda: model(input_ids=tokens))[1] == LAYERS
    names = ["apply_multimodal_rotary_pos_emb", "apply_rotary_pos_emb_vision"]
    assert sorted(patch.replaced) == [f"{code.__name__}.{name}" for name in names]


def ernie(fusion, **changes):
    rng = np.random.default_rng(0)
    return models.text_model("ernie4_5", rng, apply_rope_fusion=fusion, **changes)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_ernie_with_its_fusion_flag_trains_on_the_drop_in(rng, kv_heads):
    tokens = random_tokens(rng)
    expected = output_and_gradients(ernie(False, num_key_value_heads=kv_heads), tokens)
    model = ernie(True, num_key_value_heads=kv_heads)
    with fused_rope_paddle.patch():
        assert_all_close(output_and_gradients(model, tokens), expected)
    # Paddle's built-in has no CPU kernel, so a failure shows that the patch is undone.
    with pytest.raises(RuntimeError, match="fused_rotary_position_embedding"):
        model(tokens)


def test_ernie_decodes_wrongly_with_its_fusion_flag_and_rightly_without(rng):
    """With the flag it passes no positions, so every new token is turned as token 0."""
    tokens = random_tokens(rng)

    def error_of_cached_decoding(model):
        model.eval()
        cache = model(tokens[:, :-1], use_cache=True, return_dict=True).past_key_values
        last = paddle.full([tokens.shape[0], 1], tokens.shape[1] - 1, "int64")
        cached = model(tokens[:, -1:], position_ids=last, past_key_values=cache, use_cache=True)
        return np.abs(values(cached[0][:, -1] - first_tensor(model(tokens))[:, -1])).max()

    with fused_rope_paddle.patch():
        assert error_of_cached_decoding(ernie(True)) > 0.1
    model = ernie(False)
    with fused_rope_paddle.patch(model):
        error, calls = fused_calls(lambda: error_of_cached_decoding(model))
    assert error < 1e-4
    assert calls == 3 * LAYERS


@pytest.mark.download
def test_the_example_fine_tunes_real_weights():
    """It compares the two runs' losses itself."""
    output = run_python("-m", "examples.finetune", "--steps", 2)
    assert "llama.modeling.apply_rotary_pos_emb: 60 calls fused, 0 unfused" in output
    first_loss = float(re.search(r"^1 +(\S+)", output, re.MULTILINE)[1])
    assert 1 < first_loss < 6  # Weights that had failed to load would give 10.8 or more.
