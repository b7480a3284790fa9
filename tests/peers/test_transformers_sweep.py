"""from_config on every config class of transformers, against each layer of that model's code."""

import collections
import copy
import functools
import json
import re
import warnings

import pytest

from fused_rope_paddle import RotaryEmbedding
from fused_rope_paddle._configs.config import arguments_from_config
from fused_rope_paddle._configs.family import UNKNOWN
from fused_rope_paddle._configs.model_types import family_of
from tests.peers.scores import REASON, gives_the_same_scores

pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

from tests.peers.default_configs import default_configs, language_model  # noqa: E402
from tests.peers.own_recorders import OWN_RECORDERS  # noqa: E402
from tests.peers.recorder import record  # noqa: E402

CONFIGS = default_configs()
RIGHT, REFUSED, WARNED, WRONG = "right", "refused", "wrong with a warning", "silently wrong"
STILL = "rightly said not to rotate"
_recordings = {}


def recording(config):
    model = language_model(config)
    key = type(model), model.to_json_string()
    if key not in _recordings:
        _recordings[key] = OWN_RECORDERS.get(model.model_type, record)(copy.deepcopy(model))
    return _recordings[key]


def verdict(config, source, overrides):
    """Of one call, on the layers that it asks for."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            rope = RotaryEmbedding.from_config(source, **overrides)
        except ValueError as error:
            if "do not rotate" not in str(error):
                return REFUSED
            return WRONG if any(asked_for(config, overrides)) else STILL
    messages = " ".join(str(warning.message) for warning in caught)
    if "cannot follow" in messages:
        return WARNED
    layers = asked_for(config, overrides)
    rotating = [layer for layer in layers if layer]
    if not rotating or not all(gives_the_same_scores(rope, layer) for layer in rotating):
        return WARNED if "did not apply" in messages else WRONG
    return RIGHT if all(layers) or "do not rotate" in messages else WRONG


def asked_for(config, overrides):
    layers = recording(config)
    if "layer_index" in overrides:
        return [layers.get(overrides["layer_index"])]
    if "layer_type" in overrides:
        kinds = language_model(config).layer_types
        return [layer for i, layer in layers.items() if kinds[i] == overrides["layer_type"]]
    return list(layers.values())


@functools.cache
def outcome(name, **overrides):
    """The worst verdict over the whole model, each kind of layer, and each layer."""
    config = CONFIGS[name]
    source = config.to_dict()
    kinds = sorted(set(getattr(language_model(config), "layer_types", None) or []))
    whole = verdict(config, source, overrides)
    verdicts = [verdict(config, source, overrides | {"layer_type": kind}) for kind in kinds]
    if whole != REFUSED or not kinds:  # Kinds that rotate differently must be asked for by name.
        verdicts.append(whole)
    if set(verdicts) - {STILL} == {RIGHT}:
        indices = recording(config)
        verdicts += [verdict(config, source, overrides | {"layer_index": i}) for i in indices]
    return next(worst for worst in (WRONG, WARNED, REFUSED, RIGHT, STILL) if worst in verdicts)


def family(name):
    return family_of(language_model(CONFIGS[name]).to_dict())


FOLLOWED = [
    name
    for name in CONFIGS
    if family(name) is not UNKNOWN
    and not family(name).unsupported
    and family(name).rotating != "none"
]


@pytest.mark.parametrize("name", CONFIGS)
def test_none_is_silently_wrong(name):
    assert outcome(name) in ([RIGHT] if name in FOLLOWED else [REFUSED, STILL])
    # One of the two pairings is the caller's mistake.
    assert any(outcome(name, pairing=pairing) != WRONG for pairing in ("half", "adjacent"))


def test_most_are_right_with_no_override():
    with_rope = [
        name for name, config in CONFIGS.items() if "rope_" in config.to_json_string(False)
    ]
    counts = collections.Counter(outcome(name) for name in {*with_rope, *FOLLOWED})
    print(f"of {len(CONFIGS)} config classes, those with RoPE: {dict(counts)}")
    assert counts[RIGHT] >= 240


def if_it_rotates(source, **overrides):
    """The layer's arguments, or None where the config says that it does not rotate."""
    try:
        return arguments_from_config(source, overrides)
    except ValueError as error:
        if "do not rotate" not in str(error):
            raise
        return None


def arguments_by_kind(source, kinds):
    """With None for a kind that does not rotate. Some kind must."""
    by_kind = dict.fromkeys(kinds)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for kind in kinds:
            if arguments := if_it_rotates(source, layer_type=kind):
                rope = RotaryEmbedding(**arguments)
                window = rope.head_dim, rope.rotary_start, rope.pairing, rope.axes
                by_kind[kind] = (*window, rope.amplitude, rope.frequencies.tolist())
    assert any(by_kind.values())
    return by_kind


def kinds_of(config):
    return set(getattr(language_model(config), "layer_types", None) or [None])


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_saved_file_gives_what_the_object_does(name):
    config, kinds = CONFIGS[name], kinds_of(CONFIGS[name])
    saved = json.loads(config.to_json_string())
    assert arguments_by_kind(saved, kinds) == arguments_by_kind(config, kinds)


def arguments_by_index(source, count):
    """With None for a layer that does not rotate. Some layer must."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "from_config did not apply")
        warnings.filterwarnings("error", "from_config found")
        by_index = [if_it_rotates(source, layer_index=index) for index in range(count)]
    assert any(by_index)
    return by_index


def assert_needs_no_layer_types(config, **keys):
    source = config.to_dict()
    count, kinds = len(config.layer_types), list(config.layer_types)
    released = {key: x for key, x in source.items() if key != "layer_types"} | keys
    released["num_hidden_layers"] = count
    expected = arguments_by_index(source | {"layer_types": kinds}, count)
    assert arguments_by_index(released, count) == expected


# These classes have no pattern of layers, so default_configs.py gives them `layer_types`.
REPAIRED = ("cohere_compass_text", "granitemoehybrid", "lfm2_moe")
WITH_KINDS = [
    name
    for name in FOLLOWED
    if language_model(CONFIGS[name]) is CONFIGS[name]
    and getattr(CONFIGS[name], "layer_types", None)
    and CONFIGS[name].model_type not in REPAIRED
]


@pytest.mark.parametrize("name", WITH_KINDS)
def test_each_layer_is_known_without_layer_types(name):
    assert_needs_no_layer_types(CONFIGS[name])


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("afmoe", {"global_attn_every_n_layers": 3}),
        ("bailing_hybrid", {"layer_group_size": 2}),
        ("bamba", {"attn_layer_indices": [0, 7]}),
        ("beam", {}),
        ("cohere2", {"sliding_window_pattern": 3}),
        ("cohere2_moe", {"sliding_window_pattern": 3, "first_k_dense_replace": 2}),
        ("deepseek_v4", {"compress_ratios": [0, 0, *[4, 128] * 6]}),
        ("embedding_gemma2_text", {"sliding_window_pattern": 4}),
        ("ergo", {"global_attention_every_n_layers": 3}),
        ("exaone4", {"sliding_window_pattern": 3}),
        ("flint", {}),
        ("gemma3_text", {"sliding_window_pattern": 4}),
        ("gemma4_text", {}),
        ("lfm2", {"full_attn_idxs": [2, 5]}),
        ("modernbert", {"global_attn_every_n_layers": 4}),
        ("muse_glimmer_text", {}),
        ("neomme", {}),
        ("qwen3_5_text", {"full_attention_interval": 3}),
        ("qwen3_next", {"full_attention_interval": 3}),
        ("qwen4_text", {"full_attention_interval": 3}),
        ("recurrent_gemma", {"block_types": ["attention", "recurrent"]}),
        ("t5gemma2_text", {"sliding_window_pattern": 4}),
        ("ultrabert", {"attention_windows": [0, 128] * 7}),
    ],
)
def test_other_depths_and_patterns(model_type, keys):
    config = transformers.CONFIG_MAPPING[model_type](num_hidden_layers=14, **copy.deepcopy(keys))
    assert_needs_no_layer_types(config, **keys)


@pytest.mark.parametrize("name", [x for x in FOLLOWED if family(x).grid])
def test_a_bare_vision_config_has_the_types_defaults(name):
    bare = {"model_type": CONFIGS[name].model_type}
    assert arguments_from_config(bare, {}) == arguments_from_config(CONFIGS[name], {})


# The first has no default base, and the second refuses its language model's default size.
NO_DEFAULTS = ("CohereCompassTextConfig", "FunAsrNanoConfig")


# By default these do not rotate, or have sizes with which their own code could not.
UNUSABLE_DEFAULTS = [
    f"{name}Config"
    for names in (
        "Bamba Esm GraniteMoeHybrid Zamba2 Qwen3OmniMoe Qwen3OmniMoeText Qwen3OmniMoeThinker",
        "Glm46V Glm4Moe Glm4v Glm4vText Glm4vMoe Glm4vMoeText GlmImage GlmImageText Glmga",
    )
    for name in names.split()
]


def bare_and_whole(name):
    """A config that has only its types, and the object that transformers makes of it."""
    cls, model = type(CONFIGS[name]), language_model(CONFIGS[name])
    bare = {"model_type": model.model_type}
    config = cls(text_config=dict(bare)) if hasattr(CONFIGS[name], "text_config") else type(model)()
    return {"model_type": cls.model_type, "text_config": bare}, config


@pytest.mark.parametrize(
    "name",
    [x for x in FOLLOWED if not family(x).grid and x not in (*NO_DEFAULTS, *UNUSABLE_DEFAULTS)],
)
def test_a_bare_text_config_has_the_types_defaults(name):
    source, config = bare_and_whole(name)
    kinds = kinds_of(config)
    assert arguments_by_kind(source, kinds) == arguments_by_kind(config, kinds)


@pytest.mark.filterwarnings("ignore:from_config")
@pytest.mark.parametrize("name", UNUSABLE_DEFAULTS)
def test_or_is_refused_for_the_same_reason_as_those(name):
    source, config = bare_and_whole(name)
    (kind,) = kinds_of(config) - {"linear_attention"} or ["linear_attention"]
    with pytest.raises(ValueError, match=r"not rotate|rotary_dim|mrope_section") as expected:
        RotaryEmbedding.from_config(config, layer_type=kind)
    with pytest.raises(ValueError, match=re.escape(str(expected.value))):
        RotaryEmbedding.from_config(source, layer_type=kind)


@pytest.mark.parametrize(
    "model_type",
    [
        "beam",
        "deepseek_v4",
        "ergo",
        "gemma3_text",
        "gemma3n_text",
        "modernbert",
        "modernbert-decoder",
        "olmo3",
        "step3p5",
        "t5gemma2_decoder",
        "t5gemma2_text",
    ],
)
def test_top_level_keys_reach_the_layers_that_transformers_gives_them_to(model_type):
    cls = transformers.CONFIG_MAPPING[model_type]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    older = {"rope_theta": 5e5, "rope_scaling": yarn}
    config = cls(**copy.deepcopy(older))
    source = {key: value for key, value in cls().to_dict().items() if key != "rope_parameters"}
    expected = arguments_by_kind(config, kinds_of(config))
    assert arguments_by_kind(source | older, kinds_of(config)) == expected
