"""The drop-in for paddle.incubate.nn.functional.fused_rotary_position_embedding."""

from __future__ import annotations

from paddle import Tensor

from ._amp import cast_for_amp
from ._arguments import rename_arguments, require_flag, require_positive, require_tensor
from ._dispatch import rotate
from ._signature import Angles, Attributes, float_bits
from ._to_static import unified


@unified
def fused_rotary_position_embedding(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Rotates q, and k and v if they are given, in one pass.

    Args:
        q: [batch, seq, heads, head_dim] in float16, bfloat16, float32 or float64.
        k: Like q, with its own number of heads.
        v: Likewise.
        sin: [rows, width] or [1 or batch, rows, 1, width], in q's dtype or, for 16-bit q, float32.
            The leading `width` elements of each head rotate. Tables get no gradient.
        cos: Like sin, and given with it.
        position_ids: int32 or int64, [seq] or [1 or batch, seq]. By default 0 to seq - 1.
        use_neox_rotary_style: True pairs adjacent elements, as in Paddle. False pairs the first
            half of the window with the second, as Llama does.
        time_major: Whether q, k and v are [seq, batch, ...]. Tables and ids keep their order.
        rotary_emb_base: Without tables, pair i turns by position * base ** (-2 * i / head_dim).

    Returns:
        The rotated q, k and v, with None for each that was not given.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, or on the CPU an id lies outside the tables. On a
            GPU such an id turns its token's rotated elements to NaN.
    """
    require_tensor("q", q)
    for name, value in (
        ("k", k), ("v", v), ("sin", sin), ("cos", cos), ("position_ids", position_ids)
    ):  # fmt: skip
        if value is not None:
            require_tensor(name, value)
    attributes = Attributes(
        "sbhd" if require_flag("time_major", time_major) else "bshd",
        "adjacent" if require_flag("use_neox_rotary_style", use_neox_rotary_style) else "half",
        base_bits=float_bits(require_positive("rotary_emb_base", rotary_emb_base)),
    )
    given = tuple([x for x in (q, k, v) if x is not None])
    operands, angles = cast_for_amp(given, Angles(cos, sin, None, None, position_ids))
    try:
        outputs = rotate(operands, angles, attributes)
    except (TypeError, ValueError) as error:
        if k is None:  # v took its place.
            rename_arguments(error, {"k": "v"})
        raise
    return outputs[0], None if k is None else outputs[1], None if v is None else outputs[-1]
