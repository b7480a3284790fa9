"""A small Llama. Its weights are named as Hugging Face's, but q, k and v are one projection."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from fused_rope_paddle import RotaryEmbedding

# From the packed projection to rotated q and k, and v.
SplitQkv = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int = 256
    hidden_size: int = 64
    intermediate_size: int = 128
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


def fused_split(config: Config) -> SplitQkv:
    rope = RotaryEmbedding(config.head_dim, base=config.rope_theta)
    heads = config.num_attention_heads, config.num_key_value_heads
    return lambda qkv: rope.split_qkv(qkv, *heads, packing="grouped")


def unfused_split(config: Config) -> SplitQkv:
    """The same from Paddle's own ops, to compare with."""
    exponents = paddle.arange(0, config.head_dim, 2, dtype="float64") / config.head_dim

    def split(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, seq, _ = qkv.shape
        groups = qkv.reshape([batch, seq, config.num_key_value_heads, -1, config.head_dim])
        q, k, v = (x.flatten(2, 3) for x in paddle.split(groups, [-1, 1, 1], axis=3))
        positions = paddle.arange(seq, dtype="float64")
        angles = positions[:, None, None] * config.rope_theta**-exponents
        cos, sin = angles.cos().astype(q.dtype), angles.sin().astype(q.dtype)
        q, k = (
            paddle.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)
            for a, b in (q.chunk(2, axis=-1), k.chunk(2, axis=-1))
        )
        return q, k, v

    return split


class KvCache:
    """One layer's rotated keys and its values, allocated once, with one page for each sequence."""

    def __init__(self, config: Config, batch: int, capacity: int) -> None:
        shape = [batch, capacity, config.num_key_value_heads, config.head_dim]
        self.k, self.v = paddle.empty(shape), paddle.empty(shape)
        self.slots = paddle.arange(batch * capacity).reshape([batch, capacity])
        self.rope = RotaryEmbedding(config.head_dim, base=config.rope_theta)
        self.length = 0

    def append(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new tokens' rotated q, and the keys and values of all tokens so far."""
        batch, seq, _ = qkv.shape
        groups = qkv.reshape([batch, seq, self.k.shape[2], -1, self.k.shape[3]])
        q, k, v = groups[:, :, :, :-2].flatten(2, 3), groups[:, :, :, -2], groups[:, :, :, -1]
        start, end = self.length, self.length + seq
        q = self.rope.append_kv(q, k, v, self.k, self.v, self.slots[:, start:end], start)
        self.length = end
        return q, self.k[:, :end], self.v[:, :end]


def whole_sequence(x: Tensor) -> Tensor:
    """Attention needs every key and value, so a sharded sequence is gathered for it."""
    if not x.is_dist():
        return x
    placements = [dist.Replicate() if p.is_shard(1) else p for p in x.placements]
    # Twice, so that backward reduces and then slices: gloo cannot reduce-scatter.
    x = dist.reshard(x, x.process_mesh, placements)
    return dist.reshard(x, x.process_mesh, placements)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias_attr=False)


class RmsNorm(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        ones = nn.initializer.Constant(1.0)
        self.weight = self.create_parameter([config.hidden_size], default_initializer=ones)

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt((x * x).mean(axis=-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Layer):
    def __init__(self, config: Config, split: SplitQkv) -> None:
        super().__init__()
        self.config, self.split = config, split
        kv_size = config.num_key_value_heads * config.head_dim
        # Each kv head's columns lie together: its q heads, its k, its v.
        self.qkv_proj = linear(config.hidden_size, config.hidden_size + 2 * kv_size)
        self.o_proj = linear(config.hidden_size, config.hidden_size)

    def forward(self, x: Tensor, mask: Tensor, cache: KvCache | None) -> Tensor:
        batch, seq, hidden = x.shape
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        head_dim = self.config.head_dim
        qkv = self.qkv_proj(x)
        q, k, v = self.split(qkv) if cache is None else cache.append(qkv)
        k, v = whole_sequence(k), whole_sequence(v)

        # [batch, kv head, query head of its group, seq, head_dim]
        q = q.reshape([batch, seq, kv_heads, heads // kv_heads, head_dim]).transpose(
            [0, 2, 3, 1, 4]
        )
        k, v = (t.transpose([0, 2, 1, 3]).unsqueeze(2) for t in (k, v))
        scores = paddle.matmul(q, k, transpose_y=True) * head_dim**-0.5 + mask
        mixed = paddle.matmul(nn.functional.softmax(scores), v)
        return self.o_proj(mixed.transpose([0, 3, 1, 2, 4]).reshape([batch, seq, hidden]))


class Mlp(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config: Config, split: SplitQkv) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(config)
        self.self_attn = Attention(config, split)
        self.post_attention_layernorm = RmsNorm(config)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, mask: Tensor, cache: KvCache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """The output projection is tied to the embedding."""

    def __init__(self, config: Config, split: SplitQkv) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.LayerList(Block(config, split) for _ in range(config.num_hidden_layers))
        self.norm = RmsNorm(config)

    def new_caches(self, batch: int, capacity: int) -> list[KvCache]:
        return [KvCache(self.config, batch, capacity) for _ in self.layers]

    def forward(self, tokens: Tensor, caches: list[KvCache] | None = None) -> Tensor:
        """The logits after each of `tokens`, [batch, seq], which follow those in `caches`."""
        start = caches[0].length if caches else 0
        end = start + tokens.shape[1]
        mask = paddle.full([end - start, end], -1e9).triu(start + 1)
        x = self.embed_tokens(tokens)
        for layer, cache in itertools.zip_longest(self.layers, caches or []):
            x = layer(x, mask, cache)
        return paddle.matmul(self.norm(x), self.embed_tokens.weight, transpose_y=True)
