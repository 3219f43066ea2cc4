import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqbatch import Pad, PadCollator, Padded, masked_mean

WORD = st.lists(st.integers(1, 9), max_size=4)
SENTENCES = st.lists(st.lists(WORD, max_size=4), min_size=1, max_size=4)


def by_loop(samples, side, multiple_of, cut):
    samples = [[word[cut] for word in sample[cut]] for sample in samples]
    lengths = [[len(sample), max(map(len, sample), default=0)] for sample in samples]
    count, width = (size + -size % multiple_of for size in np.max(lengths, axis=0))
    data = torch.full((len(samples), count, width), -1)
    for row, sample in enumerate(samples):
        for place, word in enumerate(sample, count - len(sample) if side == "left" else 0):
            for step, value in enumerate(word, width - len(word) if side == "left" else 0):
                data[row, place, step] = value
    return samples, (data.tolist(), lengths, (data > 0).tolist())


@given(
    SENTENCES,
    st.sampled_from(["right", "left"]),
    st.sampled_from([1, 3]),
    st.sampled_from([(None, "start"), (2, "start"), (2, "end")]),
    st.sampled_from([list, tuple, np.int16, lambda word: torch.tensor(word).long()]),
)
def test_a_ragged_field_equals_a_nested_loop(samples, side, multiple_of, truncation, form):
    truncate, keep = truncation
    rule = Pad(axis=(0, 1), pad_value=-1, truncate=truncate, keep=keep)
    given = [{"chars": [form(word) for word in sample]} for sample in samples]
    batch = PadCollator({"chars": rule}, side=side, multiple_of=multiple_of)(given)["chars"]
    cut = slice(-2, None) if keep == "end" else slice(truncate)
    kept, expected = by_loop(samples, side, multiple_of, cut)
    assert tuple(tensor.tolist() for tensor in batch) == expected
    if side == "right" or all(all(sample) for sample in kept):
        words = batch.inner()
        assert [word.tolist() for word in words.unbind()] == [w for sample in kept for w in sample]
        sizes = batch.regroup(words.lengths)
        assert [row.tolist() for row in sizes.unbind()] == [[*map(len, s)] for s in kept]


def test_words_of_vectors_keep_their_gradients():
    words = [torch.full((size, 2), float(size), requires_grad=True) for size in (1, 3, 2)]
    batch = Pad(axis=(0, 1))([words[:2], [], words[2:]])
    assert (batch.data.shape, batch.mask.shape) == ((3, 2, 3, 2), (3, 2, 3))
    means = batch.regroup(masked_mean(batch.inner()))
    assert means.data[..., 0].tolist() == [[1, 3], [0, 0], [2, 0]]
    means.data.sum().backward()
    assert words[2].grad.tolist() == [[0.5, 0.5]] * 2


def test_three_levels_unfold_one_at_a_time():
    batch = Pad(axis=(0, 1, 2))([[[[1], [2, 3]], [[4]]], [[[5, 6, 7]]]])
    assert batch.lengths.tolist() == [[2, 2, 2], [1, 1, 3]]
    assert batch.inner().lengths.tolist() == [[2, 2], [1, 1], [1, 3]]
    assert batch.inner().inner().lengths.tolist() == [1, 2, 1, 3]


def test_mistakes_name_the_sample_or_the_fix():
    with pytest.raises(ValueError, match=r"Pad\(axis=\(0, 1\)\)"):
        Pad()([[[1], [1, 2]]])
    with pytest.raises(ValueError, match="part 1 of sample 2 of this batch must hold only numbers"):
        Pad(axis=(0, 1))([[[1]], [], [[1], ["x"]]])
    with pytest.raises(ValueError, match="out of range"):
        Pad(axis=(0, 1))([[1, 2], [3]])
    with pytest.raises(ValueError, match="inner needs lengths on"):
        Padded.from_lengths(torch.ones(1, 2, 2), [2]).inner()
    with pytest.raises(ValueError, match=r"each of the 2 rows of inner\(\), but got shape \(3,\)"):
        Pad(axis=(0, 1))([[[1], [2]]]).regroup(torch.ones(3))


def test_an_error_translates_the_numbers_of_parts_and_leaves_the_users_text_alone():
    with pytest.raises(ValueError, match=r"^part 0 of sample 1 of .* 'sample 9 of this batch'\]"):
        Pad(axis=(0, 1))([[[1], [2]], [[3, "sample 9 of this batch"]]])
    with pytest.raises(ValueError, match=r"^part 1 of part 0 of sample 1 of this batch must hold"):
        Pad(axis=(0, 1, 2))([[[[1]], [[2]]], [[[3], ["x"]]]])
    times = [[np.array([1], f"datetime64[{unit}]")] for unit in ("s", "ms")]
    with pytest.raises(ValueError, match=r"^part 0 of sample 0 .*, but part 0 of sample 1 of"):
        Pad(axis=(0, 1))(times)


def test_a_ragged_field_that_is_too_large_is_a_memory_error():
    with pytest.raises(MemoryError, match="longest is part 1 of sample 0 of this batch"):
        PadCollator(Pad(axis=(0, 1)))([[np.ones(1), np.broadcast_to(1.0, 2**46)]])


def test_a_table_among_ragged_lists_gives_its_rows_and_not_its_column_names():
    batch = Pad(axis=(0, 1))([pd.DataFrame([[7, 8], [9, 6]]), [[], [5]]])
    assert batch.data.tolist() == [[[7, 8], [9, 6]], [[0, 0], [5, 0]]]
