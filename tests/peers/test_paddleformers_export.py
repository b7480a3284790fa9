"""A patched model of PaddleFormers is saved as it was written, and stays patched."""

import paddle

import fused_rope_paddle
from tests.deployment.exports import Exports, needs_onnx
from tests.patching.support import fused_calls
from tests.peers import paddleformers_models as models
from tests.peers.patched import LAYERS, random_tokens
from tests.support.helpers import values


class FirstOutput(paddle.nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False, return_dict=False)[0]


@needs_onnx
def test_at_two_lengths(rng, tmp_path):
    from paddleformers.transformers import configuration_utils

    paddle.jit.ignore_module([configuration_utils])  # Else to_static recurses in config.get.
    exports = Exports(tmp_path)
    for name in ("llama", "qwen3"):
        model = FirstOutput(models.text_model(name, rng))
        model.eval()
        tokens = [random_tokens(rng, 2, 7), random_tokens(rng, 3, 33)]
        with fused_rope_paddle.patch(model):
            fused = [values(model(x)) for x in tokens]
            exports.add(name, model, [[x.numpy()] for x in tokens], fused)
            assert fused_calls(lambda: model(tokens[0]))[1] == LAYERS  # noqa: B023
    exports.check()
