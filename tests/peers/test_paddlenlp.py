"""patch(model) on PaddleNLP's Llama and Qwen2, which look their positions up in a long table."""

import paddle
import pytest

from tests.peers.patched import (
    LAYERS,
    REASON,
    TEXT,
    assert_patch_changes_nothing,
    output_and_gradients,
    random_tokens,
    with_random_weights,
)
from tests.support.helpers import values

transformers = pytest.importorskip("paddlenlp.transformers", reason=REASON)


@pytest.fixture(params=["Llama", "Qwen2"])
def model(request, rng):
    config = getattr(transformers, f"{request.param}Config")(**TEXT)
    return with_random_weights(getattr(transformers, f"{request.param}ForCausalLM")(config), rng)


@pytest.mark.parametrize("with_ids", [False, True])
def test_it_trains_as_before(rng, model, with_ids):
    tokens = random_tokens(rng)
    ids = paddle.to_tensor(rng.integers(0, tokens.shape[1], tokens.shape)) if with_ids else None
    patch = assert_patch_changes_nothing(
        model, lambda: output_and_gradients(model, tokens, position_ids=ids), LAYERS
    )
    assert patch.replaced == [f"{type(model).__module__}.apply_rotary_pos_emb"]


@pytest.mark.parametrize("batch", [1, 3])
def test_it_generates_as_before(rng, model, batch):
    prompt, steps = random_tokens(rng, batch), 4
    model.eval()

    def generate():
        options = {"max_new_tokens": steps, "min_new_tokens": steps, "use_cache": True}
        mask = paddle.ones_like(prompt)
        return [*map(values, model.generate(prompt, attention_mask=mask, **options))]

    assert_patch_changes_nothing(model, generate, LAYERS * steps)
