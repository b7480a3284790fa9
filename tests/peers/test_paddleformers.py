"""patch() on a real client."""

import numpy as np
import paddle
import pytest

import fused_rope_paddle

formers = pytest.importorskip(
    "paddleformers.transformers",
    reason="run `make test-peers` for the tests against other libraries",
)


def logits_and_gradients(tokens, kv_heads, fused):
    config = formers.Ernie4_5Config(
        vocab_size=97,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        head_dim=16,
        initializer_range=0.2,
        fuse_rms_norm=False,
        apply_rope_fusion=fused,
    )
    config._attn_implementation = "eager"
    paddle.seed(0)
    model = formers.Ernie4_5ForCausalLM(config)
    logits = model(input_ids=tokens, return_dict=True).logits
    paddle.nn.functional.cross_entropy(logits[:, :-1], tokens[:, 1:]).backward()
    return [logits.numpy(), *(weight.grad.numpy() for weight in model.parameters())]


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_ernie_fused_matches_unfused(rng, kv_heads):
    tokens = paddle.to_tensor(rng.integers(0, 97, (2, 24)))
    expected = logits_and_gradients(tokens, kv_heads, fused=False)
    with fused_rope_paddle.patch():
        actual = logits_and_gradients(tokens, kv_heads, fused=True)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    # The built-in has no CPU kernel, so that was ours, and it is undone.
    with pytest.raises(RuntimeError, match="fused_rotary_position_embedding"):
        logits_and_gradients(tokens, kv_heads, fused=True)
