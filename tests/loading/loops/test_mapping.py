import logging
import warnings
from itertools import count, islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sources import Source

from seqbatch import map_batches, map_stream


def doubled(batch):
    return batch.with_data(2 * batch.data)


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=9), max_size=40),
    st.sampled_from([{}, {"batch_size": 3}, {"max_tokens": 7}]),
    st.integers(1, 20),
)
def test_a_stream_gives_each_samples_result_in_its_order(samples, caps, buffer_size):
    results = map_stream(doubled, iter(samples), buffer_size=buffer_size, **caps)
    assert [row.tolist() for row in results] == [[2 * n for n in row] for row in samples]


def test_a_stream_is_read_a_buffer_at_a_time_and_sorted():
    source = Source([1, 9] * 50)
    widths = []

    def fn(batch):
        widths.append(batch["x"].data.shape[1])
        return batch["index"]

    results = map_stream(fn, source, batch_size=5, buffer_size=10)
    assert [int(index) for index in islice(results, 11)] == list(range(11))
    assert (source.read, widths) == (20, [9, 1, 9, 1])
    assert torch.is_grad_enabled()


def test_an_endless_stream_is_mapped_without_gradients():
    weight = torch.ones(1, requires_grad=True)
    assert not next(
        map_stream(lambda batch: weight * batch.data, ([n] for n in count()), buffer_size=9)
    ).requires_grad


@pytest.mark.filterwarnings("error")
def test_a_stream_logs_the_place_of_its_first_sample_over_the_cap(caplog):
    with caplog.at_level(logging.INFO, "seqbatch"):
        list(map_stream(doubled, [[1] * n for n in (1, 1, 9, 1, 8)], max_tokens=4, buffer_size=2))
    [message] = [message for message in caplog.messages if "of the stream" in message]
    assert "sample 2 of the stream has length 9, over max_tokens" in message


@pytest.mark.parametrize("options", [{"buffer_size": 0}, {"batch_size": 0}, {"key": 1.5}])
def test_a_stream_refuses_bad_options_before_its_first_result(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        map_stream(doubled, [], **options)


def test_a_list_that_may_hold_the_batchs_fields_gets_a_warning():
    samples = [[1], [2, 2], [3] * 3, [4] * 4]
    with pytest.warns(UserWarning, match="return a tuple"):
        map_batches(lambda batch: [batch.lengths, batch.data], samples, batch_size=2)
    with pytest.raises(ValueError, match="as a tuple"):
        map_batches(lambda batch: [batch.lengths, batch.data], samples, batch_size=4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        map_batches(lambda batch: list(batch.unbind()), [[1, 1], [2, 2], *samples], batch_size=2)


def test_a_mapping_of_columns_is_a_dataset():
    columns = {"ids": [[1, 2], [3], [4, 5, 6]], "label": torch.tensor([7, 8, 9])}
    assert map_batches(lambda batch: batch["label"].tolist(), columns) == [7, 8, 9]
    assert map_batches(lambda batch: batch.lengths.tolist(), {0: [1, 1], 1: [1]}) == [2, 1]
    with pytest.raises(ValueError, match="ids has 3, label has 1"):
        map_batches(doubled, {**columns, "label": [1]})
