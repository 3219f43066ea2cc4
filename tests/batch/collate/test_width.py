import pickle

import numpy as np
import pytest

from seqbatch import Pad, PadCollator, Stack
from seqbatch.hf import TokenCollator

SHAPES = [(4, 3), (2, 6), (2, 9)]


def rows(*lengths):
    return [[7] * length for length in lengths]


@pytest.mark.parametrize(
    ("lengths", "width"),
    [
        ((1, 1, 1, 2), 3),
        ((1, 2), 6),
        ((6, 0), 6),
        ((7, 1), 9),
        ((1,), 9),
        ((1, 1, 1), 9),
        ((0, 0), 6),
    ],
)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", [list, np.array])
def test_the_width_is_the_least_that_is_listed_with_the_count(lengths, width, side, kind):
    batch = PadCollator(shapes=SHAPES, side=side)([kind(row) for row in rows(*lengths)])
    assert batch.data.shape == batch.mask.shape == (len(lengths), width)
    assert [row.tolist() for row in batch.unbind()] == rows(*lengths)


def test_all_padded_fields_get_one_width_and_other_rules_run_once():
    calls = []
    fields = {"name": calls.append, "box": Stack(), "wave": Pad(axis=-1)}
    samples = [
        {"name": "a", "short": [1], "box": [1, 2], "wave": np.ones((2, n)), "label": 3}
        for n in (7, 2)
    ]
    batch = PadCollator(fields, shapes=SHAPES)(samples)
    assert batch["short"].data.shape == (2, 9)
    assert batch["wave"].data.shape == (2, 2, 9)
    assert batch["box"].shape == (2, 2)
    assert calls == [["a", "a"]]


@pytest.mark.parametrize("length", [0, 3, 20])
def test_a_rule_with_multiple_of_keeps_a_width_of_its_own(length):
    collate = PadCollator({1: Pad(truncate=12, multiple_of=12)}, shapes=SHAPES)
    audio, text = collate([(np.ones(5), [1] * length)] * 2)
    assert (audio.data.shape, text.data.shape) == ((2, 6), (2, 12))


def test_a_batch_too_long_for_its_count_names_the_field():
    with pytest.raises(ValueError, match=r"field 'ids'.*length 4.*batch of 4.*added tokens"):
        PadCollator(shapes=SHAPES)([{"ids": row} for row in rows(4, 1, 1, 1)])


def test_a_pickle_keeps_the_shapes():
    collate = pickle.loads(pickle.dumps(PadCollator(shapes=SHAPES, output="tensor")))
    assert collate(rows(1, 2)).shape == (2, 6)
    assert f"shapes={SHAPES}" in repr(collate)
    tokens = pickle.loads(pickle.dumps(TokenCollator(0, shapes=SHAPES)))
    assert tokens([{"input_ids": [1]}] * 2)["input_ids"].shape == (2, 6)


def test_every_field_of_the_tokens_gets_the_width():
    samples = [
        {"input_ids": row, "token_type_ids": row, "labels": row[:2], "scores": [0.5, 1.0, 2.0]}
        for row in rows(7, 2)
    ]
    batch = TokenCollator(0, shapes=SHAPES)(samples)
    assert batch.pop("scores").shape == (2, 3)
    assert {tuple(value.shape) for value in batch.values()} == {(2, 9)}
    assert batch["labels"][1].tolist() == [7, 7] + [-100] * 7
    assert batch["attention_mask"].sum(dim=1).tolist() == [7, 2]


def test_choices_count_as_one_sample():
    batch = TokenCollator(0, shapes=SHAPES)([{"input_ids": rows(2, 4), "labels": 1}] * 2)
    assert batch["input_ids"].shape == (2, 2, 6)


@pytest.mark.parametrize("kind", [PadCollator, TokenCollator])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shapes": 8}, TypeError, r"shapes=sampler\.shapes"),
        ({"shapes": [3, 6]}, TypeError, r"\(count, width\) pairs"),
        ({"shapes": [(0, 4)]}, ValueError, "count"),
        ({"shapes": SHAPES, "multiple_of": 8}, ValueError, "Leave out multiple_of"),
    ],
)
def test_bad_shapes_are_refused_at_once(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(**options)
