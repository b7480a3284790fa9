"""Self-attention on the fused ops."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._arguments import require_flag, require_integer, require_probability, require_tensor
from ._compat.to_static import untranslated
from .layer import RotaryEmbedding
from .softmax import masked_softmax_dropout

_SWAP_SEQ_AND_HEADS = [0, 2, 1, 3]


@untranslated
class SelfMultiheadAttention(paddle.nn.Layer):
    """Like paddle.nn.MultiHeadAttention on one input, with the three projections packed.

    Args:
        embed_dim: The last dimension of the input and of the output.
        num_heads: It must divide `embed_dim`.
        dropout: The probability of dropping an attention weight, in training.
        bias: Whether the two projections, `qkv_proj` and `out_proj`, add one.
        rope: A `RotaryEmbedding` for q and k, with the layout `"bshd"` or `"bhsd"`. The second
            saves a copy each of q, k and v.

    Examples:
        >>> from fused_rope_paddle import RotaryEmbedding, SelfMultiheadAttention
        >>> layer = SelfMultiheadAttention(256, 4, rope=RotaryEmbedding(64, layout="bhsd"))
        >>> list(layer.qkv_proj.weight.shape)
        [256, 768]
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        rope: RotaryEmbedding | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = require_integer("embed_dim", embed_dim, 1)
        self.num_heads = require_integer("num_heads", num_heads, 1)
        self.head_dim, left_over = divmod(self.embed_dim, self.num_heads)
        if left_over:
            raise ValueError(f"num_heads must divide embed_dim, {embed_dim}, got {num_heads}")
        self.dropout = require_probability("dropout", dropout)
        self.rope = None if rope is None else _checked_rope(rope, self.head_dim)
        bias_attr = None if require_flag("bias", bias) else False
        # The initial weights that three separate square projections would have.
        start = paddle.nn.initializer.XavierUniform(self.embed_dim, self.embed_dim)
        self.qkv_proj = paddle.nn.Linear(self.embed_dim, 3 * self.embed_dim, start, bias_attr)
        self.out_proj = paddle.nn.Linear(self.embed_dim, self.embed_dim, None, bias_attr)

    @untranslated
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        positions: int | Tensor | None = None,
    ) -> Tensor:
        """Attends from each token to the others, and returns a tensor like x.

        Args:
            x: `[batch, seq, embed_dim]`.
            mask, causal: As for `masked_softmax_dropout`. So a mask of two dimensions is `[batch,
                seq]`, where Paddle's layer would take it for `[seq, seq]`.
            positions: As for `RotaryEmbedding.forward`.

        Examples:
            >>> import paddle
            >>> from fused_rope_paddle import SelfMultiheadAttention
            >>> layer = SelfMultiheadAttention(256, 4)
            >>> list(layer(paddle.randn([2, 32, 256]), causal=True).shape)
            [2, 32, 256]
        """
        require_tensor("x", x)
        if x.ndim != 3 or x.shape[-1] != self.embed_dim:
            raise ValueError(f"x must be [batch, seq, {self.embed_dim}], got shape {list(x.shape)}")
        if positions is not None and self.rope is None:
            raise ValueError("positions must be None in a layer without rope")
        q, k, v = self._split(self.qkv_proj(x), positions)
        # q is scaled first, or the product could overflow float16.
        scores = paddle.matmul(q * self.head_dim**-0.5, k, transpose_y=True)
        weights = masked_softmax_dropout(
            scores, mask, p=self.dropout, causal=causal, training=self.training
        )
        heads = paddle.matmul(weights, v).transpose(_SWAP_SEQ_AND_HEADS)
        return self.out_proj(heads.reshape([0, 0, self.embed_dim]))

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"

    def _split(self, qkv: Tensor, positions: int | Tensor | None) -> list[Tensor]:
        """q, k and v as [batch, heads, seq, head_dim]."""
        if self.rope is None:
            parts = qkv.reshape([0, 0, 3 * self.num_heads, self.head_dim]).split(3, axis=2)
        else:
            _checked_rope(self.rope, self.head_dim)  # Again, as its attributes can be set.
            parts = self.rope.split_qkv(qkv, self.num_heads, self.num_heads, positions)
            if self.rope.layout == "bhsd":
                return list(parts)
        return [x.transpose(_SWAP_SEQ_AND_HEADS) for x in parts]


def _checked_rope(rope: object, head_dim: int) -> RotaryEmbedding:
    if not isinstance(rope, RotaryEmbedding):
        raise TypeError(f"rope must be None or a RotaryEmbedding, got {type(rope).__name__}")
    if rope.head_dim != head_dim or rope.layout not in ("bshd", "bhsd"):
        raise ValueError(
            f"rope must have a head_dim of {head_dim} and the layout bshd or bhsd, "
            f"got {rope.head_dim} and {rope.layout}"
        )
    return rope
