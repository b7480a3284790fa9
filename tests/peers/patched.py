"""Compares a library's model with itself under patch(model)."""

import sys
from unittest import mock

import numpy as np
import paddle

import fused_rope_paddle
from tests.patching.support import fused_calls, never_unfused
from tests.support.helpers import dtype_of, tensor, values

REASON = "run `make test-peers` for the tests against other libraries"
LAYERS = 2
VOCABULARY = 97
# Every size differs from the others, so that a mixed-up axis cannot go unseen.
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def with_random_weights(model, rng):
    """Large weights: with small ones, attention is nearly uniform and positions hardly matter."""
    for name, weight in model.named_parameters():
        mean = 1.0 if "norm" in name and weight.ndim == 1 else 0.0
        weight.set_value(tensor(rng.normal(mean, 0.15, weight.shape)).astype(weight.dtype))
    return model


def random_tokens(rng, batch=3, seq=11):
    return paddle.to_tensor(rng.integers(3, VOCABULARY - 10, (batch, seq)))


def first_tensor(output):
    while not isinstance(output, paddle.Tensor):
        output = output[0]
    return output


def output_and_gradients(model, *args, **kwargs):
    model.clear_gradients(set_to_zero=False)
    output = first_tensor(model(*args, **kwargs))
    incoming = np.random.default_rng(0).standard_normal(output.shape)
    (output.astype("float32") * tensor(incoming)).sum().backward()
    gradients = [values(x.grad) for x in model.parameters() if x.grad is not None]
    assert gradients
    return [values(output), *gradients]


def greedy_steps(step, prompt, count):
    """The logits of each new token. step(tokens, positions, cache) gives logits and the cache."""
    tokens, seen, cache, results = prompt, 0, None, []
    with paddle.no_grad():
        for _ in range(count):
            batch, seq = tokens.shape
            positions = paddle.arange(seen, seen + seq).tile([batch, 1])
            logits, cache = step(tokens, positions, cache)
            assert cache is not None
            results.append(values(logits[:, -1]))
            tokens, seen = logits[:, -1:].argmax(-1), seen + seq
    return results


def assert_all_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.isfinite(theirs).all()
        # With a floor, for a gradient that is 0 but for rounding, as that of a key's bias is.
        np.testing.assert_allclose(ours, theirs, atol=tolerance * max(np.abs(theirs).max(), 0.1))


def assert_patch_changes_nothing(model, run, calls, tolerance=1e-4):
    """run() gives the same arrays under the patch, from `calls` calls of the fused op."""
    expected = run()
    with fused_rope_paddle.patch(model) as patch:
        actual, count = fused_calls(run)
    assert count == calls
    assert_all_close(actual, expected, tolerance)
    return patch


def assert_fused_in_bfloat16(model, run):
    """The CPU cannot run a model in bfloat16, so its last rotation is repeated with such data."""
    with fused_rope_paddle.patch(model) as patch, never_unfused():
        module_name, _, name = patch.replaced[0].rpartition(".")
        module = sys.modules[module_name]
        rotate = getattr(module, name)
        with mock.patch.object(module, name, wraps=rotate) as spy:
            run()
        args, kwargs = spy.call_args
        expected = rotate(*args, **kwargs)
        narrow = [x.astype("bfloat16") for x in args[:4]]
        actual, calls = fused_calls(lambda: rotate(*narrow, *args[4:], **kwargs))
    assert calls == 1
    assert [dtype_of(x) for x in actual] == ["bfloat16"] * 2
    assert_all_close(map(values, actual), map(values, expected), tolerance=2e-2)
