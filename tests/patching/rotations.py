"""Unfused rotations, as model code might write them."""

import paddle


def halves(x):
    width = x.shape[-1] // 2
    return x[..., :width], x[..., width:]


def quarter_turn(x):
    a, b = halves(x)
    return paddle.concat([-b, a], -1)


def turn(x, cos, sin):
    return x * cos + quarter_turn(x) * sin


def turn_neighbours(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return paddle.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def plain(q, k, cos, sin, position_ids=None, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return turn(q, cos, sin), None if k is None else turn(k, cos, sin)


def keeps_dtype(q, k, cos, sin):
    cos, sin = (x.astype("float32").unsqueeze(1) for x in (cos, sin))
    return tuple(turn(x.astype("float32"), cos, sin).astype(x.dtype) for x in (q, k))


def partial(q, k, cos, sin):
    width, cos, sin = cos.shape[-1], cos.unsqueeze(1), sin.unsqueeze(1)
    return tuple(
        paddle.concat([turn(x[..., :width], cos, sin), x[..., width:]], -1) for x in (q, k)
    )


def per_pair(x, cos, sin):
    a, b = halves(x)
    return paddle.concat([a * cos - b * sin, b * cos + a * sin], -1)


def neighbours_by_first_half(q, k, cos, sin):
    cos, sin = (halves(x)[0].unsqueeze(1) for x in (cos, sin))
    return turn_neighbours(q, cos, sin), turn_neighbours(k, cos, sin)


def neighbours_full_width(x, sin, cos):
    return x * cos + paddle.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin


def neighbours_to_halves(q, k, cos, sin):
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    return tuple(turn(paddle.concat([x[..., 0::2], x[..., 1::2]], -1), cos, sin) for x in (q, k))


def from_long_table(q, k, cos, sin, position_ids):
    if position_ids is None:
        cos, sin = cos[:, : q.shape[1]], sin[:, : q.shape[1]]
    else:
        cos, sin = cos[0][position_ids], sin[0][position_ids]
    return turn(q, cos, sin), turn(k, cos, sin)


def multimodal(q, k, cos, sin, mrope_section):
    axes = [axis for axis, length in enumerate(mrope_section) for _ in range(length)] * 2
    cos, sin = (
        paddle.stack([x[axis, :, :, i] for i, axis in enumerate(axes)], -1).unsqueeze(1)
        for x in (cos, sin)
    )
    return turn(q, cos, sin), turn(k, cos, sin)


def rope_by_angles(x, freqs):
    angles = paddle.concat([freqs, freqs], -1).unsqueeze(1)
    return turn(x, angles.cos(), angles.sin())
