"""Each convention is recognised, and a function that only looks like one is left alone."""

import paddle
import pytest

import fused_rope_paddle
from fused_rope_paddle.patching import conventions
from tests.patching import rotations
from tests.patching.rotations import quarter_turn
from tests.patching.support import assert_fused, caller_of, tensors

BHSD, BSHD = [(2, 6, 7, 16), (2, 2, 7, 16)], [(2, 7, 6, 16), (2, 7, 2, 16)]
IDS = [[3, 0, 11, 4, 4, 9, 1], [8, 7, 6, 0, 2, 10, 5]]


@pytest.mark.parametrize(
    ("name", "data", "table", "others"),
    [
        ("plain", BHSD, (2, 7, 16), []),
        ("plain", BHSD, (1, 7, 16), [IDS]),
        ("plain", BSHD, (2, 7, 16), [None, 2]),
        ("plain", [(9, 6, 16), (9, 2, 16)], (9, 16), []),
        ("plain", [(1, 6, 1, 16), (1, 2, 1, 16)], (1, 1, 16), [[[5]]]),
        ("plain", [(6, 6, 6, 16)] * 2, (6, 6, 16), [None, 2]),
        ("keeps_dtype", BHSD, (2, 7, 16), []),
        ("partial", BHSD, (2, 7, 4), []),
        ("per_pair", BHSD[:1], (7, 8), []),
        ("neighbours_by_first_half", BHSD, (2, 7, 16), []),
        ("neighbours_full_width", BSHD[:1], (1, 7, 1, 16), []),
        ("turn_neighbours", BSHD[:1], (2, 7, 6, 8), []),
        ("neighbours_to_halves", BSHD, (2, 7, 16), []),
        ("from_long_table", BSHD, (1, 12, 1, 16), [None]),
        ("from_long_table", BSHD, (1, 12, 1, 16), [IDS]),
        ("from_long_table", [(1, 1, 6, 16), (1, 1, 2, 16)], (1, 2, 1, 16), [[[1]]]),
        ("from_long_table", [(1, 2, 9, 16)] * 2, (1, 2, 1, 16), [[[1, 0]]]),
        ("multimodal", BHSD, (3, 2, 7, 16), [(2, 3, 3)]),
        ("multimodal", BHSD, (3, 2, 7, 16), [(5, 1, 2)]),
    ],
)
def test_values_and_gradients_stay(rng, name, data, table, others):
    others = [paddle.to_tensor(x) if isinstance(x, list) else x for x in others]
    model = caller_of(getattr(rotations, name))
    patch = assert_fused(model, *tensors(rng, *data, table, table), *others)
    assert (patch.replaced, patch.skipped) == ([f"{rotations.__name__}.{name}"], {})


def test_angles_in_place_of_tables(rng):
    assert_fused(caller_of(rotations.rope_by_angles), *tensors(rng, (1, 9, 6, 16), (9, 8)))


def backwards(x, cos, sin):
    return x * cos - quarter_turn(x) * sin


def slightly_scaled(x, cos, sin):
    return (x * cos + quarter_turn(x) * sin) * 1.0001


def clipped(x, cos, sin):
    return (x * cos + quarter_turn(x) * sin).clip(-100, 100)


def tables_swapped(x, cos, sin):
    return x * sin + quarter_turn(x) * cos


def half_detached(x, cos, sin):
    return x * cos + quarter_turn(x.detach()) * sin


def tables_detached(x, cos, sin):
    return x * cos.detach() + quarter_turn(x) * sin.detach()


def detaches_on_request(x, cos, sin, frozen=False):
    return x * cos + quarter_turn(x.detach() if frozen else x) * sin


def with_dropout(x, cos, sin):
    return paddle.nn.functional.dropout(x * cos + quarter_turn(x) * sin, 0.1)


def overwrites_a_table(x, cos, sin):
    result = x * cos.clone() + quarter_turn(x) * sin
    cos.detach().scale_(2.0)
    return result


def returns_its_tables(x, cos, sin):
    return x * cos + quarter_turn(x) * sin, cos, sin


def apply_rotary_pos_emb(q, k, cos, sin):
    raise NotImplementedError("not on this device")


def rope_attention(q, k, v, cos, sin):
    return (q * cos + quarter_turn(k) * sin) * v


LOOK_ALIKES = [
    (backwards, "values are not those of any known convention"),
    (slightly_scaled, "values are not"),
    (clipped, "for some values only"),
    (tables_swapped, "values are not"),
    (half_detached, "not its gradients"),
    (tables_detached, "not its gradients"),
    (detaches_on_request, "it uses detach"),
    (with_dropout, "values are not"),
    (overwrites_a_table, "changes its arguments"),
    (returns_its_tables, "values are not"),
    (apply_rotary_pos_emb, "raises NotImplementedError: not on this device"),
    (rope_attention, "are not q, k and their tables"),
]


@pytest.mark.parametrize(("function", "reason"), LOOK_ALIKES)
def test_a_look_alike_is_skipped_with_its_reason(function, reason):
    model = paddle.nn.LayerList([caller_of(function), caller_of(rotations.plain)])
    with fused_rope_paddle.patch(model) as patch:
        assert globals()[function.__name__] is function
    assert patch.replaced == [f"{rotations.__name__}.plain"]
    assert reason in patch.skipped[f"{__name__}.{function.__name__}"]


def test_a_new_convention_is_one_entry(rng, monkeypatch):
    pairs = [*conventions.PAIRS, conventions.Pairs("half", inverse=True)]
    monkeypatch.setattr(conventions, "PAIRS", pairs)
    assert_fused(caller_of(backwards), *tensors(rng, BHSD[0], (7, 16), (7, 16)))
