"""Runs a transformers model without its weights, and records how each layer rotates q.

The model is built at full size on the meta device. Whatever a missing weight would have made is
replaced by random numbers, so the model's own code decides which layers rotate, with which
tables, and on which elements.
"""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.peers.scores import Rotated

TOKENS = 7
HIGHEST_POSITION = 200
# Modules that are not given the positions, and are slow or need real weights.
SKIPPED = re.compile(
    "((?<!Parallel)Experts|V4SparseMoeBlock|Mixer|MambaLayer|DeltaNet|(Delta|Linear)Attention)$"
)

# By the name of the config's class: the models that cannot be run on tokens alone.
TAKE_EMBEDDINGS = {
    "KyutaiSpeechToTextConfig",
    "Llama4TextConfig",
    "Qwen3OmniMoeTalkerCodePredictorConfig",
    "Qwen3OmniMoeTalkerTextConfig",
}
TAKE_MORE = {
    "BltLocalDecoderConfig",
    "BltLocalEncoderConfig",
    "DiaDecoderConfig",
    "IdeficsConfig",
    "T5Gemma2DecoderConfig",
}
# For models that need other configs or libraries: their rotary and attention classes.
PARTS = {
    "CohereAsrV2DecoderConfig": ("CohereAsrV2RotaryEmbedding", "CohereAsrV2Attention"),
    "EvollaConfig": ("EvollaRotaryEmbedding", "EvollaAttention"),
    "MimiConfig": ("MimiRotaryEmbedding", "MimiAttention"),
    "PeAudioVideoEncoderConfig": (
        "PeAudioVideoEncoderRotaryEmbedding",
        "PeAudioVideoEncoderAttention",
    ),
    "PeVideoEncoderConfig": ("PeVideoEncoderRotaryEmbedding", "PeVideoEncoderAttention"),
    "PocketTTSAudioTokenizerConfig": (
        "PocketTTSAudioTokenizerRotaryEmbedding",
        "PocketTTSAudioTokenizerAttention",
    ),
    "Qwen3OmniMoeCode2WavConfig": ("Qwen3OmniMoeRotaryEmbedding", "Qwen3OmniMoeCode2WavAttention"),
    "T5GemmaModuleConfig": ("T5GemmaRotaryEmbedding", "T5GemmaSelfAttention"),
    "VoxtralRealtimeTextConfig": ("VoxtralRealtimeRotaryEmbedding", "VoxtralRealtimeTextAttention"),
}


class RandomForMissingWeights(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear:  # Most calls, and slow on the meta device.
            return torch.randn(*args[0].shape[:-1], args[1].shape[0])
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if len({x.is_meta for x in tensors}) < 2:
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: torch.randn(x.shape), result)


def name_of(instance):
    return type(instance).__name__


def is_rotary(module):
    return name_of(module).endswith("RotaryEmbedding")


def is_attention(module):
    return bool(re.search("(Attention|MLA|Attn)$", name_of(module)))


def index_in(path):
    return int(re.search(r"\.(\d+)", path)[1])


def code_of(config):
    return importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))


def model_classes(config):
    """Those that are made from this class of config alone, the plainest first."""
    if type(config) in transformers.MODEL_MAPPING:
        yield from np.atleast_1d(transformers.MODEL_MAPPING[type(config)])
    code = code_of(config)
    own_classes = [cls for cls in type(config).__mro__ if cls.__module__ == type(config).__module__]
    for name, cls in vars(code).items():
        is_model = inspect.isclass(cls) and not re.search("Attention|Layer|Rotary", name)
        if is_model and cls.__module__ == code.__name__:
            parameter = inspect.signature(cls.__init__).parameters.get("config")
            declared = getattr(cls, "config_class", None), parameter and parameter.annotation
            holds_layers = re.search("Rotary|layers = ", inspect.getsource(cls))
            if holds_layers and any(x in own_classes for x in declared):
                yield cls


class Parts(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        rotary, attention = (getattr(code_of(config), x) for x in PARTS[name_of(config)])
        self.rotary = rotary(config)
        count = config.num_hidden_layers
        self.layers = torch.nn.ModuleList(attention(config, layer_idx=i) for i in range(count))


def build(config):
    """None if the model has no attention."""
    for cls in [Parts] if name_of(config) in PARTS else model_classes(config):
        with torch.device("meta"):
            model = cls(config)
        if any(map(is_attention, model.modules())):
            return materialised(model.eval(), config)
    return None


def materialised(model, config):
    """Gives the rotary modules their real buffers, and other small tensors ones."""
    for module in model.modules():
        if is_rotary(module):
            rope_type = getattr(module, "rope_type", None)
            takes_scaled = "scaled" in inspect.signature(type(module)).parameters  # Molmo 2.
            scaled = {"scaled": rope_type != "default"} if takes_scaled else {}
            module.__init__(getattr(module, "config", config), **scaled)
        elif SKIPPED.search(name_of(module)):
            module.forward = unchanged
        for store in (module._parameters, module._buffers):
            for name, x in store.items():
                if x is not None and x.is_meta and x.numel() < 2**17:
                    store[name] = torch.ones(x.shape, dtype=x.dtype)
    return model


def unchanged(hidden_states, *args, **kwargs):
    return hidden_states


def axis_count(rotary):
    if getattr(rotary, "rope_type", None) == "axial":
        return 3 if "MiniMax" in name_of(rotary) else 2
    if "NeoMME" in name_of(rotary):
        return 2
    return 3 if hasattr(rotary, "mrope_section") else 0


class Recording:
    def __init__(self, model):
        self.layers = {}  # From a layer's index to its Rotated, or None if it left q alone.
        self._running = []
        rotary = next(filter(is_rotary, model.modules()), None)
        axes = axis_count(rotary)
        shape = (axes, TOKENS) if axes else (TOKENS,)
        self.positions = np.random.default_rng(0).integers(0, HIGHEST_POSITION, shape)
        for path, module in model.named_modules():
            if is_rotary(module):
                module.forward = functools.partial(self._at_our_positions, module, module.forward)
            elif is_attention(module) or re.search("Indexer|Compressor", name_of(module)):
                module.forward = functools.partial(self._inside, path, module, module.forward)

    def _at_our_positions(self, rotary, forward, x, position_ids=None, *args, **kwargs):
        ids = torch.tensor(self.positions)
        if getattr(rotary, "rope_type", None) == "axial":
            return forward(x, ids.T)
        if position_ids is not None and position_ids.shape[-1] != TOKENS:  # Compressed keys.
            return forward(x, position_ids, *args, **kwargs)
        return forward(x, ids.unsqueeze(-2), *args, **kwargs)

    def _inside(self, path, module, forward, *args, **kwargs):
        index = index_in(path)
        if is_attention(module) and not re.search(
            "(Delta|Linear|Lightning)Attention$", name_of(module)
        ):
            self.layers.setdefault(index, None)
        self._running.append((index, module))
        try:
            return forward(*args, **kwargs)
        finally:
            self._running.pop()

    def spy(self, function, q, *args, **kwargs):
        result = function(q, *args, **kwargs)
        index, module = self._running[-1]
        if is_attention(module) and self.layers.get(index) is None:
            names = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")
            width = q.shape[-1]
            head_dim = next((getattr(module, x) for x in names if hasattr(module, x)), width)
            before, after = (one_head(x) for x in (q, tree_leaves(result)[0]))
            start = getattr(module, "qk_nope_head_dim", 0) if width < head_dim else 0
            self.layers[index] = Rotated(before, after, start, head_dim, self.positions)
        return result


def one_head(x):
    tokens = x.shape.index(TOKENS)
    return x.movedim(tokens, 0).reshape(TOKENS, -1, x.shape[-1])[:, 0].double().numpy()


def run(model, config):
    """The whole model if it takes tokens. Otherwise each attention, on the model's tables."""
    takes = inspect.signature(model.forward).parameters
    if name_of(config) in TAKE_EMBEDDINGS:
        model(inputs_embeds=torch.randn(1, TOKENS, config.hidden_size), use_cache=False)
    elif "input_ids" in takes and name_of(config) not in TAKE_MORE:
        model(input_ids=torch.ones(1, TOKENS, dtype=torch.int64), use_cache=False)
    else:
        run_each_attention(model, config)


def run_each_attention(model, config):
    path, rotary = min(
        (named for named in model.named_modules() if is_rotary(named[1])),
        key=lambda named: named[1].config is not config,
    )
    owner = model if ".layers." in f".{path}" else model.get_submodule(path.rpartition(".")[0])
    for path, attention in owner.named_modules():
        takes = inspect.signature(type(attention).forward).parameters
        if not is_attention(attention) or "cross" in path:
            continue
        if getattr(attention, "config", config) is not config:
            continue
        x = torch.randn(1, TOKENS, getattr(config, "embed_dim", config.hidden_size))
        by_kind = isinstance(rotary.rope_type, dict)
        kind = [config.layer_types[index_in(path)]] if by_kind else []
        offered = {
            "position_embeddings": rotary(x, None, *kind),
            "attention_mask": None,
            "context_hidden_states": x[:, :0],
            "encoder_hidden_states": x,
            "merged_attention_mask": None,
            "cu_seqlens": torch.tensor([0, TOKENS]),
        }
        x = x[0] if "cu_seqlens" in takes else x
        attention(x, **{name: value for name, value in offered.items() if name in takes})


def record(config):
    """For each layer with attention, by its index: a Rotated, or None if it does not rotate."""
    torch.manual_seed(0)
    model = build(config)
    if model is None:
        return {}
    recording = Recording(model)
    with contextlib.ExitStack() as stack:
        for name in {type(x).__module__ for x in model.modules() if is_attention(x)}:
            for attribute, function in list(vars(sys.modules[name]).items()):
                if attribute.startswith("apply_rotary"):
                    spy = functools.partial(recording.spy, function)
                    stack.enter_context(mock.patch(f"{name}.{attribute}", spy))
        with torch.no_grad(), RandomForMissingWeights():
            run(model, config)
    return recording.layers
