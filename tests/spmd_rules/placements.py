"""Placements on a 2x2 mesh, as text.

A placement has an entry per mesh axis: "-" replicates, "+" is partial, and a letter shards that
dimension. Tensors are described by the letters of their dimensions.
"""

import functools

import paddle

EXTENTS = {
    "b": 4,
    "s": 8,
    "t": 8,
    "q": 10,
    "k": 12,
    "h": 6,
    "g": 2,
    "n": 3,
    "d": 16,
    "r": 20,
    "1": 1,
    "a": 3,
    "p": 8,
    "w": 288,
    "0": 0,
}
ABSENT = "00000"


@functools.cache  # Making one takes longer than a rule does, and the rules copy theirs.
def spec(dims, placement="--"):
    from paddle.distributed.auto_parallel.static.dist_attribute import (
        DistTensorSpec,
        TensorDistAttr,
    )

    attr = TensorDistAttr()
    attr.process_mesh = paddle.distributed.ProcessMesh([[0, 1], [2, 3]])
    attr.multi_dims_mapping = [[i for i, x in enumerate(placement) if x == dim] for dim in dims]
    attr._set_partial_dims([i for i, x in enumerate(placement) if x == "+"])
    return DistTensorSpec([EXTENTS[dim] for dim in dims], attr)


def placement_of(attr, dims):
    placement = ["+" if axis in attr._partial_dims() else "-" for axis in range(2)]
    for dim, axes in zip(dims, attr.multi_dims_mapping, strict=True):
        assert axes == sorted(axes)
        for axis in axes:
            assert placement[axis] == "-"
            placement[axis] = dim
    return "".join(placement)


def only(placement, dims):
    return "".join(x if x in dims else "-" for x in placement)
