"""Frequencies and outputs against Hugging Face transformers' own model code."""

import copy
import importlib

import numpy as np
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.models.configs import CONFIGS
from tests.peers.scores import REASON
from tests.support.helpers import sample, tensor, values

torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)


def reference(config):
    """The model's rotary module, and the module that its code is in."""
    text = config.get_text_config()
    code = importlib.import_module(type(text).__module__.replace("configuration_", "modeling_"))
    (name,) = (
        name
        for name in vars(code)
        if name.endswith("RotaryEmbedding") and not any(x in name for x in ("Vision", "Audio"))
    )
    return getattr(code, name)(text), code


def rotated(config, x, ids):
    """x is the rotary window, [batch, heads, seq, width]."""
    module, code = reference(config)
    x, ids = torch.tensor(x, dtype=torch.float32), torch.tensor(ids)
    angles = module(x, ids)
    if hasattr(code, "apply_rotary_pos_emb_interleave"):  # It also moves the pairs apart.
        out = code.apply_rotary_pos_emb_interleave(x, x, *angles)[0]
        return torch.stack(out.chunk(2, -1), -1).flatten(-2)
    if hasattr(code, "apply_multimodal_rotary_pos_emb") and angles[0].ndim == 4:
        sections = config.get_text_config().rope_parameters["mrope_section"]
        return code.apply_multimodal_rotary_pos_emb(x, x, *angles, sections)[0]
    return code.apply_rotary_pos_emb(x, x, *angles)[0]


def check(rng, source, config, highest):
    rope = RotaryEmbedding.from_config(source, layout="bhsd")
    ids = rng.integers(0, highest, (3, 2, 6) if rope.axes else (2, 6))
    ids[..., 0] = highest
    x = sample(rng, (2, 3, 6, rope.head_dim))
    window = np.s_[..., rope.rotary_start : rope.rotary_start + rope.rotary_dim]
    expected = x.copy()
    expected[window] = rotated(config, x[window], ids).numpy()
    out, _ = rope(tensor(x), positions=tensor(ids, "int64"))
    # transformers rounds its angles to float32.
    np.testing.assert_allclose(values(out), expected, atol=1e-5 + 1e-6 * highest)
    return rope


def config_of(keys):
    keys = copy.deepcopy(keys)
    return transformers.AutoConfig.for_model(keys.pop("model_type"), **keys)


@pytest.mark.parametrize("highest", [100, 5000])
@pytest.mark.parametrize("name", CONFIGS)
def test_released_models(rng, name, highest):
    config = config_of(CONFIGS[name])
    for source in (CONFIGS[name], config):
        rope = check(rng, source, config, highest)
    module, _ = reference(config)
    np.testing.assert_allclose(np.sort(rope.frequencies), np.sort(module.inv_freq), rtol=2e-6)
    assert rope.amplitude == pytest.approx(module.attention_scaling)


def test_proportional_scaling(rng):
    keys = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    config = config_of(CONFIGS["Qwen3"] | {"rope_parameters": keys})
    check(rng, config, config, 100)


def test_no_scaling_type_is_missing():
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    from fused_rope_paddle._rope.scaling import _SCHEMES

    assert ROPE_INIT_FUNCTIONS.keys() <= _SCHEMES.keys()
