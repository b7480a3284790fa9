"""Generates text with SmolLM2's real weights and a KV cache, and checks the logits.

python -m examples.generate "What is the capital of France?"
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy the checkpoint's bfloat16.
import numpy as np
import paddle
from huggingface_hub import snapshot_download
from paddle import Tensor
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples import llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TOLERANCE = 2e-3  # Logits reach 40, after 30 layers of float32.


def load(folder: Path, config: llama.Config, split: llama.SplitQkv) -> llama.Llama:
    model = llama.Llama(config, split)
    weights = load_file(folder / "model.safetensors")
    for layer in range(config.num_hidden_layers):
        prefix, groups = f"model.layers.{layer}.self_attn", config.num_key_value_heads
        parts = [
            weights[f"{prefix}.{x}_proj.weight"].reshape(groups, -1, config.hidden_size)
            for x in "qkv"
        ]
        weights[f"{prefix}.qkv_proj.weight"] = np.hstack(parts).reshape(-1, config.hidden_size)
    for name, parameter in model.named_parameters():
        weight = weights[f"model.{name}"].astype(np.float32)
        parameter.set_value(np.ascontiguousarray(weight.T) if "_proj" in name else weight)
    return model


def generate(
    model: llama.Llama, prompt: list[int], stop: int, limit: int
) -> tuple[list[int], Tensor]:
    """The likeliest tokens, one at a time, and the logits that chose each."""
    caches, unseen, logits = model.new_caches(1, len(prompt) + limit), prompt, []
    tokens: list[int] = []
    while len(tokens) < limit and tokens[-1:] != [stop]:
        logits.append(model(paddle.to_tensor([unseen]), caches)[0, -1])
        unseen = [int(logits[-1].argmax())]
        tokens += unseen
    return tokens, paddle.stack(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--max-tokens", type=int, default=48)
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1, got {options.max_tokens}")

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(snapshot_download(MODEL, allow_patterns=files))
    shipped = json.loads((folder / "config.json").read_text())
    config = llama.Config(**{f.name: shipped[f.name] for f in dataclasses.fields(llama.Config)})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = list(tokenizer.encode(CHAT.format(options.question)).ids)

    with paddle.no_grad():
        model = load(folder, config, llama.fused_split(config))
        tokens, logits = generate(model, prompt, shipped["eos_token_id"], options.max_tokens)
        print(f"{options.question}\n{tokenizer.decode(tokens)}\n")

        # In one pass and with no cache, so that a wrong position in decoding would show.
        reference = load(folder, config, llama.unfused_split(config))
        expected = reference(paddle.to_tensor([prompt + tokens[:-1]]))[0, len(prompt) - 1 :]
    print(
        f"Largest difference from the unfused logits: {float((logits - expected).abs().max()):.1e}"
    )
    np.testing.assert_allclose(logits.numpy(), expected.numpy(), rtol=0, atol=TOLERANCE)


if __name__ == "__main__":
    main()
