"""The mask, the softmax and the dropout: custom_ops/ops/softmax.cc."""

from __future__ import annotations

import itertools

import paddle

from .._compat.distributed import global_positions
from .._compat.static_refusals import refuse_recompute_pass
from .._compat.to_static import extent
from .dispatch import Attributes, Inputs, Op

_sites = itertools.count()


class Softmax(Op):
    """Its inputs are the scores, the mask, and ids along each dimension but the keys."""

    def prepare(self, inputs: Inputs, is_distributed: bool) -> tuple[Inputs, Attributes]:
        scores, mask, *_ = inputs
        if is_distributed:
            drops = self.attributes["p"] != 0 and not self.attributes["is_test"]
            if drops and not paddle.in_dynamic_mode():
                refuse_recompute_pass()
            ids = (global_positions(extent(scores, dim), descending=dim == 2) for dim in range(3))
            inputs = (scores, mask, *ids)
        return inputs, {"site": next(_sites)}
