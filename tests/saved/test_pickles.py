"""Pickled layers: those of releases 0.1 and 0.2, and today's."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest

from fused_rope_paddle import RotaryEmbedding, SelfMultiheadAttention
from tests.support.helpers import assert_close, needs_paddle_3, sample, tensor
from tests.support.oracle import Rotation

DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4}
needs_pickled_tensors = pytest.mark.skipif(
    "__reduce_ex__" not in vars(paddle.Tensor), reason="tensors can be pickled from Paddle 3.3"
)


def round_trip(layer):
    return pickle.loads(pickle.dumps(layer))


@needs_pickled_tensors
@pytest.mark.parametrize(
    "file", ["layers-0.1.pickle", "more-layers-0.1.pickle", "layers-0.2.pickle"]
)
def test_those_of_each_release_open_and_can_be_pickled_again(file):
    stored = pickle.loads(Path(__file__).with_name(file).read_bytes())
    assert len(stored["layers"]) >= 3
    for name, layer in stored["layers"].items():
        for each in (layer, round_trip(layer)):
            out, _ = each(tensor(stored["x"]))
            np.testing.assert_allclose(out.numpy(), stored["outputs"][name], rtol=0, atol=1e-6)


@needs_pickled_tensors
def test_one_whose_scaling_0_1_did_not_keep_refuses_another_base():
    layer = pickle.loads(Path(__file__).with_name("layers-0.1.pickle").read_bytes())["layers"][
        "yarn"
    ]
    with pytest.raises(ValueError, match="base cannot change"):
        layer.base = 5.0
    with pytest.raises(ValueError, match="scaling cannot change"):
        layer.scaling = None


def test_a_pickle_holds_the_arguments_and_no_class_but_the_layers(rng):
    rope = RotaryEmbedding(8, base=77.0, scaling=DYNAMIC, axes=[0, 1, 0, 1], layout="bhsd")
    x = tensor(sample(rng, (2, 3, 9, 8)))
    expected, named = rope(x)[0].numpy(), []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.append(f"{module}.{name}")
            return super().find_class(module, name)

    loaded = Unpickler(io.BytesIO(pickle.dumps(rope))).load()
    assert named == ["fused_rope_paddle.layer.RotaryEmbedding"]
    assert (repr(loaded), loaded.scaling, loaded.axes) == (repr(rope), DYNAMIC, (0, 1, 0, 1))
    np.testing.assert_array_equal(loaded(x)[0].numpy(), expected)


class Gated(RotaryEmbedding):
    def __init__(self, gain):
        super().__init__(8)
        self.gain, self.linear = gain, paddle.nn.Linear(8, 8)

    def forward(self, q):
        return self.linear(super().forward(q)[0]) * self.gain


def negate(layer, inputs, out):
    return -out


@pytest.mark.parametrize(
    "duplicate", [pytest.param(round_trip, marks=needs_pickled_tensors), copy.deepcopy]
)
def test_what_a_subclass_or_its_user_adds_is_kept(rng, duplicate):
    layer, x = Gated(3.0), tensor(sample(rng, (2, 5, 3, 8)))
    layer.eval()
    layer.register_forward_post_hook(negate)
    twin = duplicate(layer)
    assert not twin.training
    np.testing.assert_array_equal(twin(x).numpy(), layer(x).numpy())


@needs_pickled_tensors
def test_the_attention_layer(rng):
    layer = SelfMultiheadAttention(16, 2, rope=RotaryEmbedding(8, scaling=DYNAMIC))
    x = tensor(sample(rng, (2, 7, 16)))
    assert b"fused_rope_paddle._" not in pickle.dumps(layer)
    np.testing.assert_array_equal(round_trip(layer)(x).numpy(), layer(x).numpy())


class Gets(RotaryEmbedding):
    def __getstate__(self):
        return self.__dict__.copy()


class Sets(RotaryEmbedding):
    def __setstate__(self, state):
        self.__dict__.update(state)


class GetsAndSets(Gets, Sets):
    pass


class Drops(RotaryEmbedding):
    def __getstate__(self):
        state = dict(super().__getstate__())
        del state["cache"]
        return state


@pytest.mark.parametrize("kind", [RotaryEmbedding, Gets, GetsAndSets, Drops])
@pytest.mark.parametrize(
    "duplicate", [pytest.param(round_trip, marks=needs_paddle_3), copy.deepcopy]
)
def test_a_subclass_may_treat_the_state_as_its_dict(rng, kind, duplicate):
    layer, x = (
        kind(8, base=77.0, scaling={"type": "linear", "factor": 2}),
        sample(rng, (2, 5, 3, 8)),
    )
    layer.cache = None
    layer.to(dtype="float64")
    twin = duplicate(layer)
    assert (twin._dtype, twin.full_name()) == (layer._dtype, layer.full_name())
    assert twin.scaling == layer.scaling
    twin.pairing = "adjacent"
    for each, pairing in ((layer, "half"), (twin, "adjacent")):
        expected = Rotation.by_base(np.arange(5) / 2, 8, pairing, 77.0).forward(x)
        assert_close(each(tensor(x))[0], expected)


def altered_in(release):
    return pickle.loads(Path(__file__).with_name(f"altered-layers-{release}.pickle").read_bytes())


@needs_pickled_tensors
@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("name", ["Gets", "Sets", "GetsAndSets"])
def test_such_a_subclass_of_each_release_opens_and_keeps_its_own_scaling(rng, name, release):
    x, layers = sample(rng, (2, 5, 3, 8)), [altered_in(release)[name]]
    if name != "Sets":  # That one could not read what the layer's __getstate__ now gives.
        layers.append(round_trip(altered_in(release)[name]))
    for layer in layers:
        for base in (77.0, 5.0):
            expected = Rotation.by_base(np.arange(5), 8, "half", base).forward(x)
            assert_close(layer(tensor(x))[0], expected)
            assert (layer.base, layer.scaling) == (base, 8**-0.5)
            layer.base = 5.0


@needs_pickled_tensors
def test_a_weight_named_scaling_stays_beside_the_rotations_own(rng):
    stored, x = altered_in("0.2")["weight"], sample(rng, (2, 5, 3, 8))
    for layer in (stored, round_trip(stored)):
        assert layer.scaling is layer.state_dict()["scaling"]
        assert_close(layer(tensor(x))[0], Rotation.by_base(np.arange(5) / 2, 8, "half").forward(x))


@needs_pickled_tensors
@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_dynamic_ntk_of_0_1_keeps_the_exponent_of_the_width_it_was_made_with(rng, release):
    layer, x = altered_in(release)["narrowed from 16 to 8"], sample(rng, (2, 9, 3, 16))
    base = 1e4 * (2 * 9 / 4 - 1) ** (16 / 14)
    for each in (layer, round_trip(layer)):
        assert_close(each(tensor(x))[0], Rotation.by_base(np.arange(9), 8, "half", base).forward(x))
