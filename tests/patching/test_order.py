"""Results keep their inputs' order in memory only where the caller's code could not notice."""

import pytest

import fused_rope_paddle
from tests.patching.support import assert_same, results, tensors, totals

SOURCE = """
import paddle
from tests.patching.rotations import plain

def scores(q, k, sink=None):
    if sink is not None:
        return sink(q), sink(k)
    return paddle.matmul(q, k.transpose([0, 1, 3, 2]))

def peek(q):
    return q.flip(0)

class Attention(paddle.nn.Layer):
    def forward(self, q, k, cos, sin, cache=None):
        q, k = plain(q.transpose([0, 2, 1, 3]), k.transpose([0, 2, 1, 3]), cos, sin)
        {}
"""


def keeps_order(model, rng, monkeypatch, *more):
    """It also checks that the patch changes no result."""
    args = *tensors(rng, (2, 7, 6, 16), (2, 7, 6, 16), (2, 7, 16), (2, 7, 16)), *more
    expected, strides = results(model, *args), []
    rotate = fused_rope_paddle._patching.recipes.Recipe.packed

    def spy(recipe, outputs):
        strides.append(outputs[0].strides)
        return rotate(recipe, outputs)

    with fused_rope_paddle.patch(model) as patch, monkeypatch.context() as context:
        context.setattr(fused_rope_paddle._patching.recipes.Recipe, "packed", spy)
        assert_same(results(model, *args), expected)
    assert totals(patch) == (1, 0)
    return strides == [args[0].transpose([0, 2, 1, 3]).strides]


@pytest.mark.parametrize(
    ("rest", "keeps"),
    [
        ("return scores(q, k)", True),
        ("return paddle.matmul(q[:, :, 1:] * 2, k, transpose_y=True) / q.shape[-1]", True),
        ("return q, k", False),
        ("return scores(q, k, peek)", False),
        ("return peek(q), peek(k)", False),
        ("return q.flip(0) * k.flip(0)", False),
        ("self.last = k; return scores(q, k)", False),
        (
            "return scores(q, k)[paddle.to_tensor([1, 0])] + q[paddle.to_tensor([1, 0])].sum()",
            False,
        ),
    ],
)
def test_by_what_follows_the_call(import_module, rng, monkeypatch, rest, keeps):
    assert keeps_order(import_module(SOURCE.format(rest)).Attention(), rng, monkeypatch) == keeps


def test_a_branch_counts_only_in_the_calls_that_can_take_it(import_module, rng, monkeypatch):
    rest = "if cache is not None: cache.add(k)\n        return scores(q, k)"
    model = import_module(SOURCE.format(rest)).Attention()
    assert keeps_order(model, rng, monkeypatch)
    assert not keeps_order(model, rng, monkeypatch, set())
