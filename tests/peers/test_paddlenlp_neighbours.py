"""patch(model) on layers of ppdiffusers and PaddleSpeech, in PaddleNLP's environment."""

import ast
import importlib.util
import math
import sys
import typing
from pathlib import Path
from types import ModuleType

import paddle
import pytest

from tests.peers.patched import (
    REASON,
    assert_patch_changes_nothing,
    output_and_gradients,
    with_random_weights,
)
from tests.support.helpers import sample, tensor


def classes_of(package, file, names, monkeypatch):
    """From the package's own source, without importing the package and all that it needs."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(REASON)
    path, nn = Path(spec.origin).parent / file, paddle.nn
    module = ModuleType(f"{package}_{path.stem}")
    vars(module).update({name: getattr(typing, name) for name in ("List", "Tuple")})
    vars(module).update(paddle=paddle, math=math, nn=nn, F=nn.functional, Linear=nn.Linear)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    body = [x for x in ast.parse(path.read_text()).body if getattr(x, "name", "") in names]
    exec(compile(ast.Module(body, []), path, "exec"), vars(module))
    return module


def test_dit_llama_which_multiplies_complex_numbers(rng, monkeypatch):
    code = classes_of("ppdiffusers", "models/dit_llama.py", ["Attention"], monkeypatch)
    model = with_random_weights(code.Attention(64, 4, 2, fused_attn=False), rng)
    x, angles = tensor(sample(rng, (3, 11, 64))), tensor(sample(rng, (11, 8)))
    turns = paddle.complex(angles.cos(), angles.sin())
    assert_patch_changes_nothing(model, lambda: output_and_gradients(model, x, turns), 1)


def test_the_conformer_whose_heads_each_have_their_own_angles(rng, monkeypatch):
    names = ["MultiHeadedAttention", "RoPERelPositionMultiHeadedAttention"]
    code = classes_of("paddlespeech", "s2t/modules/attention.py", names, monkeypatch)
    monkeypatch.setattr(paddle, "softmax", paddle.nn.functional.softmax)  # Its import does this.
    model = with_random_weights(getattr(code, names[1])(4, 64, 0.0), rng)
    x, table = tensor(sample(rng, (3, 11, 64))), tensor(sample(rng, (1, 11, 64)))
    assert_patch_changes_nothing(
        model, lambda: output_and_gradients(model, x, x, x, pos_emb=table), 2
    )
