"""Each scheme against its paper's formula, written pair by pair."""

import math

import numpy as np
import pytest

from fused_rope_paddle import RotaryEmbedding
from tests.support.helpers import assert_close, sample, tensor
from tests.support.oracle import Rotation, frequencies

WIDTH, BASE = 64, 50000.0
PLAIN = frequencies(BASE, WIDTH)
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, ORIGINAL: 8192}
SHORT, LONG = np.linspace(1, 2, 32), np.linspace(1, 40, 32)
LONGROPE = {"short_factor": SHORT.tolist(), "long_factor": LONG.tolist(), ORIGINAL: 4096}


def llama3(frequency):
    wavelength = 2 * math.pi / frequency
    if wavelength < 8192 / 4:
        return frequency
    if wavelength > 8192:
        return frequency / 8
    smooth = (8192 / wavelength - 1) / 3
    return (1 - smooth) * frequency / 8 + smooth * frequency


def yarn(factor, truncate=True, fast=32):
    low, high = (
        WIDTH * math.log(4096 / (2 * math.pi * n)) / (2 * math.log(BASE)) for n in (fast, 1)
    )
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    ramp = np.array([min(max((i - low) / (high - low), 0), 1) for i in range(32)])
    return PLAIN * (1 - ramp) + PLAIN / factor * ramp


def dynamic(length):
    return frequencies(BASE * (2.1 * length / 4096 - 1.1) ** (64 / 62), WIDTH)


FIXED = [
    ("default", {}, PLAIN, 1),
    ("linear", {"factor": 2.5}, PLAIN / 2.5, 1),
    ("llama3", LLAMA3, [llama3(x) for x in PLAIN], 1),
    ("llama3", LLAMA3 | {"high_freq_factor": 1}, PLAIN / (1 + 7 * (math.tau / 8192 > PLAIN)), 1),
    ("proportional", {"partial_rotary_factor": 0.25}, PLAIN * (np.arange(32) < 8), 1),
    ("yarn", {"factor": 4, ORIGINAL: 4096, "beta_fast": None}, yarn(4), 1 + 0.1 * math.log(4)),
    ("yarn", {"factor": 4, ORIGINAL: 4096, "attention_factor": 1.5}, yarn(4), 1.5),
    (
        "yarn",
        {ORIGINAL: 4096, "max_position_embeddings": 32768, "truncate": False, "beta_fast": 16},
        yarn(8, truncate=False, fast=16),
        1 + 0.1 * math.log(8),
    ),
    (
        "yarn",
        {"factor": 40, ORIGINAL: 4096, "mscale": 1.0, "mscale_all_dim": 0.707},
        yarn(40),
        (1 + 0.1 * math.log(40)) / (1 + 0.0707 * math.log(40)),
    ),
]


def check(rng, rope, ids, positions, per_pair, amplitude):
    x = sample(rng, (2, len(ids), 3, WIDTH), "float64")
    expected = Rotation.by_angles(np.outer(ids, per_pair), "half", amplitude=amplitude).forward(x)
    assert_close(rope(tensor(x, "float64"), positions=positions)[0], expected, noise=1e5)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
@pytest.mark.parametrize(("scheme", "keys", "per_pair", "amplitude"), FIXED)
def test_fixed_schemes(device, rng, type_key, scheme, keys, per_pair, amplitude):
    rope = RotaryEmbedding(WIDTH, base=BASE, scaling={type_key: scheme} | keys)
    np.testing.assert_allclose(rope.frequencies, per_pair, rtol=1e-13)
    assert rope.amplitude == pytest.approx(amplitude, rel=1e-14)
    check(rng, rope, np.arange(9000, 9004), 9000, per_pair, amplitude)


def check_by_length(rng, scheme, as_ids, axes=None):
    if scheme == "dynamic":
        keys = {"factor": 2.1, "max_position_embeddings": 4096}
    else:
        keys = LONGROPE | {"max_position_embeddings": 131072}
    rope = RotaryEmbedding(WIDTH, base=BASE, scaling={"type": scheme} | keys, axes=axes)
    for length in (4096, 4097, 20_000, 5000, 4):  # It does not remember a longer call.
        ids = np.arange(length - 4, length)
        if scheme == "dynamic":
            expected = dynamic(max(length, 4096)), 1
        else:
            expected = PLAIN / (LONG if length > 4096 else SHORT), math.sqrt(1 + 5 / 12)
        check(rng, rope, ids, tensor(ids, "int32") if as_ids else length - 4, *expected)


@pytest.mark.parametrize("scheme", ["dynamic", "longrope", "su"])
def test_the_length_follows_from_the_offset(device, rng, scheme):
    check_by_length(rng, scheme, as_ids=False)


@pytest.mark.parametrize("scheme", ["dynamic", "longrope"])
@pytest.mark.parametrize(("as_ids", "axes"), [(True, None), (False, [0, 1] * 16)])
def test_the_length_follows_from_ids_or_with_several_axes(rng, scheme, as_ids, axes):
    check_by_length(rng, scheme, as_ids, axes)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "ntk-by-parts"}, "scaling type must be one of.*got 'ntk-by-parts'"),
        ({"factor": 2}, "needs the key 'rope_type' or 'type'"),
        ({"type": "linear", "factor": None}, "linear scaling needs the key 'factor'"),
        ({"type": "linear", "factor": -1}, r"scaling\['factor'\] must be positive"),
        ({"type": "dynamic", "factor": 2}, "needs the key 'max_position_embeddings'"),
        ({"type": "yarn", "factor": 2}, f"needs the key '{ORIGINAL}'"),
        ({"type": "llama3"} | LLAMA3 | {"low_freq_factor": None}, "key 'low_freq_factor'"),
        ({"type": "longrope"} | LONGROPE, "needs the key 'factor'"),
        ({"type": "su", "factor": 2} | LONGROPE | {"long_factor": [1]}, "must list 32 numbers"),
        ({"type": "su", "short_mscale": 1.1, "long_mscale": 1.2} | LONGROPE, "long_mscale"),
    ],
)
def test_bad_scaling_is_named(scaling, message):
    with pytest.raises(ValueError, match=message):
        RotaryEmbedding(WIDTH, scaling=scaling)


def test_a_mistyped_key_is_named(recwarn):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    layer = RotaryEmbedding(8, scaling=yarn | {"rope_theta": 1e4, "unset": None})
    assert not recwarn
    with pytest.warns(UserWarning, match=r"yarn scaling does not apply .*\['beta_fats'\]"):
        RotaryEmbedding(8, scaling=yarn | {"beta_fats": 16})
    with pytest.warns(UserWarning, match="beta_fats"):
        layer.scaling = yarn | {"beta_fats": 16}
    config = {"model_type": "llama", "head_dim": 8, "rope_scaling": yarn | {"beta_fats": 16}}
    with pytest.warns(UserWarning, match="beta_fats") as caught:
        RotaryEmbedding.from_config(config)
    assert len(caught) == 1
