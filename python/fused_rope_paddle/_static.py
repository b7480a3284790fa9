"""Adds the rotation to a static program."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ._distributed import (
    any_distributed,
    global_positions,
    require_sharding_rules,
    with_placeholders,
)
from ._registered import check_shapes, run_op
from ._signature import Angles, Attributes, seq_dim
from ._to_static import refuse_shards_under_jit


def rotate_static(
    operands: tuple[Tensor, ...], angles: Angles, attributes: Attributes
) -> Sequence[Tensor]:
    check_shapes(operands, angles, attributes)
    distributed = any_distributed(operands + angles)
    refuse_shards_under_jit(distributed)
    if distributed:
        require_sharding_rules()
        # Even beside tables: the op checks the length of ids, so a misplaced shard cannot pass.
        if angles.position_ids is None:
            seq = extent(operands[0], seq_dim(attributes.layout))
            angles = angles._replace(position_ids=global_positions(seq))
        angles = Angles(*with_placeholders(angles))
    return run_op(operands, angles, attributes)


def extent(x: Tensor, dim: int) -> int | Tensor:
    """The length of a dimension: a number if the program knows it, else a tensor."""
    return x.shape[dim] if x.shape[dim] >= 0 else paddle.shape(x)[dim]
