import numpy as np
import pytest

from fused_rope_paddle import split_mla_kv
from tests.support.helpers import PAIRINGS, assert_close, gradients_of, sample, tensor
from tests.support.oracle import Applied, MlaSplit


def check(rng, shape, nope, width, pairing, dtype, table_shape, table_dtype="float32"):
    arrays = [sample(rng, x, dtype) for x in (shape, (*shape[:2], 1, width))]
    tables = sample(rng, (2, *table_shape, width), table_dtype)
    oracle = MlaSplit(Applied(*tables.reshape(2, -1, shape[1], 1, width), pairing), nope)
    inputs = [tensor(x, dtype, grad=True) for x in arrays]
    outputs = split_mla_kv(
        *inputs, *(tensor(x, table_dtype) for x in tables), nope_dim=nope, pairing=pairing
    )
    incoming = [sample(rng, out.shape, dtype) for out in outputs]
    gradients = gradients_of(outputs, inputs, [tensor(g, dtype) for g in incoming])
    expected = oracle.forward(*arrays) + oracle.backward(*incoming)
    for actual, value in zip([*outputs, *gradients], expected, strict=True):
        assert actual.is_contiguous()
        assert_close(actual, value, noise=64)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("pairing", [*PAIRINGS, "adjacent_to_half"])
@pytest.mark.parametrize(
    ("heads", "nope", "width", "v"),
    [
        (128, 128, 64, 128),
        (40, 64, 32, 64),
        (20, 192, 64, 256),
        (3, 5, 6, 2),
        (1, 0, 16, 8),
        (2, 8, 2048, 8),
    ],
)
def test_values_and_gradients(device, rng, dtype, pairing, heads, nope, width, v):
    check(rng, (2, 5, heads, nope + v), nope, width, pairing, dtype, (2, 5))


@pytest.mark.parametrize("table_shape", [(4,), (1, 4), (4, 4), (1, 4, 1), (4, 4, 1)])
def test_tables_meet_the_tokens(device, rng, table_shape):
    check(rng, (4, 4, 4, 32), 16, 16, "adjacent_to_half", "bfloat16", table_shape, "bfloat16")


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 3, 0, 8), (2, 3, 2, 4)])
def test_empty_parts(rng, shape):
    check(rng, shape, 4, 4, "half", "float32", (3,))


def test_k_rope_as_the_end_of_the_latent_projection(device, rng):
    kv, latent, tables = (
        sample(rng, (2, 5, 3, 64)),
        sample(rng, (2, 5, 1, 80)),
        sample(rng, (2, 5, 16)),
    )
    outputs = split_mla_kv(
        tensor(kv)[..., ::2], tensor(latent)[..., 64:], *map(tensor, tables), nope_dim=8
    )
    oracle = MlaSplit(Applied(*tables[:, :, None], "adjacent_to_half"), 8)
    for out, value in zip(outputs, oracle.forward(kv[..., ::2], latent[..., 64:]), strict=True):
        assert_close(out, np.asarray(value))
