"""The manual's edit of Qwen3's attention, made to PaddleFormers' own source."""

import inspect
import re
import textwrap
from unittest import mock

import fused_rope_paddle
from tests.peers import paddleformers_models as models
from tests.peers.patched import LAYERS, assert_all_close, output_and_gradients, random_tokens
from tests.support.helpers import ROOT


def test_the_two_line_edit_keeps_logits_and_gradients(rng, monkeypatch):
    code, model, tokens = (
        models.modeling("qwen3"),
        models.text_model("qwen3", rng),
        random_tokens(rng),
    )
    expected = output_and_gradients(model, tokens)

    source = textwrap.dedent(inspect.getsource(code.Qwen3Attention.forward))
    manual = (ROOT / "docs/fused_norm.md").read_text()
    edits = re.findall(r"^((?:-\w.*\n)+)\+(.*)", manual, re.MULTILINE)
    for removed, added in edits:
        old = "\n    ".join(line[1:] for line in removed.splitlines())
        assert old in source
        source = source.replace(old, added)
    library = mock.Mock(wraps=fused_rope_paddle)
    names = vars(code) | {"fused_rope_paddle": library}
    exec(source, names)
    monkeypatch.setattr(code.Qwen3Attention, "forward", names["forward"])

    assert_all_close(output_and_gradients(model, tokens), expected)
    assert (len(edits), library.apply_rotary_pos_emb.call_count) == (2, LAYERS)
