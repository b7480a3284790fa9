"""masked_softmax_dropout's random numbers. The oracle's Philox is held to the published vectors."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

from fused_rope_paddle import masked_softmax_dropout
from tests.support.helpers import needs_paddle_3, predictor_of, sample, tensor, values
from tests.support.softmax_cases import SEED, assert_close_by_rows, check, expect


@pytest.mark.parametrize("p", [0, 1e-9, 0.1, 0.999, 1 - 1e-9, 1])
@pytest.mark.parametrize("training", [True, False])
def test_any_probability(device, rng, p, training):
    check(rng, (2, 3, 16, 128), p=p, training=training)


def test_each_call_draws_anew_and_the_generators_state_replays(device, rng):
    scores = sample(rng, (2, 3, 4, 40))
    paddle.seed(SEED)
    for call in range(3):
        state = paddle.get_rng_state()
        masked_softmax_dropout(tensor(scores), p=0.5, training=False)  # This draws nothing.
        out = masked_softmax_dropout(tensor(scores), p=0.5)
        assert_close_by_rows(out, expect(scores, p=0.5, call=call).forward())
    paddle.set_rng_state(state)
    np.testing.assert_array_equal(masked_softmax_dropout(tensor(scores), p=0.5), out)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5])
def test_elements_drop_with_probability_p_and_independently(device, rng, p):
    scores, draws = tensor(sample(rng, (8, 8, 64, 256))), []
    for seed in (1, 2):
        paddle.seed(seed)
        draws += [values(masked_softmax_dropout(scores, p=p)) == 0 for _ in range(2)]
    # Seeds, calls, and then the dimensions of the scores.
    standard = (np.reshape(draws, (2, 2, *scores.shape)) - p) / np.sqrt(p * (1 - p))
    bound = 5 / np.sqrt(standard.size / 2)
    assert abs(standard.mean()) < bound
    for axis, lag in [*((axis, 1) for axis in range(6)), (5, 2), (5, 8)]:
        assert abs((standard * np.roll(standard, lag, axis)).mean()) < bound, (axis, lag)


@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=needs_paddle_3)])
def test_recompute_replays_the_mask(rng, reentrant):
    scores, g = sample(rng, (2, 2, 3, 4, 16))
    leaf, twice = tensor(scores, grad=True), []
    paddle.seed(SEED)
    for _ in range(2):
        twice.append(
            recompute(lambda x: masked_softmax_dropout(x, p=0.5) * x, leaf, use_reentrant=reentrant)
        )
    paddle.autograd.backward(twice, [tensor(g)] * 2)
    calls = [expect(scores, p=0.5, call=call) for call in range(3)]
    expected = sum(x.backward(g * scores)[0] + g * x.forward() for x in calls[:2])
    assert_close_by_rows(leaf.grad, expected, noise=128)
    assert_close_by_rows(masked_softmax_dropout(leaf, p=0.5), calls[2].forward())


class Twice(paddle.nn.Layer):
    def forward(self, scores):
        return [masked_softmax_dropout(scores, p=0.5, training=self.training) for _ in range(2)]


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_static_program_neither_merges_equal_calls_nor_repeats_a_mask(rng, full_graph):
    scores = tensor(sample(rng, (2, 3, 4, 16)), grad=True)
    model = paddle.jit.to_static(Twice(), full_graph=full_graph)
    assert len({out.numpy().tobytes() for _ in range(3) for out in model(scores)}) == 6


@needs_paddle_3
def test_a_model_saved_in_training_mode_does_not_drop_in_inference(rng, tmp_path):
    scores = sample(rng, (2, 3, 4, 16))
    model = paddle.jit.to_static(Twice(), [InputSpec([None] * 4)], full_graph=True)
    paddle.jit.save(model, f"{tmp_path}/model")
    for run in (paddle.jit.load(f"{tmp_path}/model"), predictor_of(tmp_path / "model")):
        assert_close_by_rows(run(tensor(scores))[0], expect(scores).forward())
