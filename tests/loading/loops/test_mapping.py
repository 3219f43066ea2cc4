import logging
from itertools import count, islice

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sources import Source

from seqbatch import Padded, hf, map_batches, map_stream

EACH_MAP = pytest.mark.parametrize(
    "mapped",
    [map_batches, lambda *arguments, **options: list(map_stream(*arguments, **options))],
    ids=["map_batches", "map_stream"],
)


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
    [message] = [message for message in caplog.messages if "max_tokens" in message]
    assert "sample 2 of the stream has length 9, over max_tokens" in message


@pytest.mark.parametrize("options", [{"buffer_size": 0}, {"batch_size": 0}, {"key": 1.5}])
def test_a_stream_refuses_bad_options_before_its_first_result(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        map_stream(doubled, [], **options)


@EACH_MAP
@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize(
    "fn",
    [
        lambda batch: [batch.lengths, batch.data],
        lambda batch: [batch, batch.data.sum()],
        lambda batch: {"layers": [(batch.data, batch.data), (batch.data, None)]},
    ],
)
def test_a_list_of_several_results_is_refused(mapped, fn, batch_size):
    with pytest.raises(ValueError, match="as a tuple"):
        mapped(fn, [[1], [2, 2], [3] * 3, [4] * 4], batch_size=batch_size)


@EACH_MAP
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_list_of_rows_that_is_square_by_chance_is_taken_for_rows(mapped, size):
    samples = torch.arange(size * size).view(size, size).tolist()
    assert mapped(lambda batch: batch.data.tolist(), samples) == samples


@EACH_MAP
def test_fn_gets_each_sample_once(mapped):
    seen = []
    mapped(lambda batch: seen.extend(batch.lengths.tolist()) or batch.unbind(), [[1], [2, 2]])
    assert sorted(seen) == [1, 2]


@EACH_MAP
def test_no_samples_give_no_results(mapped):
    assert mapped(doubled, []) == mapped(doubled, {"ids": []}) == []


@EACH_MAP
@pytest.mark.parametrize("index", [[2, 0, 1], [1, 2, 3], ["a", "b", "a"]])
def test_a_pandas_column_is_read_by_position(mapped, index):
    table = pd.DataFrame({"ids": [[1], [2, 2, 2], [3, 3]], "user": [7, 8, 9]}, index=index)
    assert mapped(lambda batch: batch.lengths.tolist(), table.ids) == [1, 3, 2]
    assert mapped(lambda batch: batch["user"].tolist(), dict(table)) == [7, 8, 9]


@EACH_MAP
def test_a_pandas_table_gets_an_error_that_shows_how_to_make_samples(mapped):
    table = pd.DataFrame({"id": [0, 0, 1], "value": [1.0, 2.0, 3.0]})
    for wrong in (table, table.groupby("id"), table.groupby("id").value):
        with pytest.raises(TypeError, match=r"to_dict.*groupby"):
            mapped(doubled, wrong)


@EACH_MAP
def test_dropout_in_training_mode_is_refused_unless_it_is_allowed(mapped):
    dropout = torch.nn.Dropout()
    samples = [torch.ones(99)]
    with pytest.raises(RuntimeError, match=r"model\.eval\(\)"):
        mapped(lambda batch: dropout(batch.data), samples)
    [row] = mapped(lambda batch: dropout(batch.data), samples, allow_training=True)
    assert set(row.tolist()) == {0, 2}


@pytest.mark.slow
@EACH_MAP
def test_a_transformers_model_on_a_tokenizers_output_is_told_its_collator(mapped):
    import tiny

    model = tiny.bert("BertModel").eval()
    tokens = tiny.tokenizer()(["1 2 3", "4"])
    with pytest.raises(AttributeError, match="TokenCollator"):
        mapped(lambda batch: model(**batch), tokens)

    def embed(batch):
        mask = batch["attention_mask"]
        return Padded(model(**batch).last_hidden_state, mask.sum(dim=1), mask.bool())

    for side in ("left", "right"):
        rows = mapped(embed, tokens, collate_fn=hf.TokenCollator(0, side=side))
        assert [len(row) for row in rows] == [3, 1]


def test_a_mapping_of_columns_is_a_dataset():
    columns = {"ids": [[1, 2], [3], [4, 5, 6]], "label": torch.tensor([7, 8, 9])}
    assert map_batches(lambda batch: batch["label"].tolist(), columns) == [7, 8, 9]
    assert map_batches(lambda batch: batch.lengths.tolist(), {0: [1, 1], 1: [1]}) == [2, 1]
    with pytest.raises(ValueError, match="ids has 3, label has 1"):
        map_batches(doubled, {**columns, "label": [1]})


@EACH_MAP
def test_several_rows_for_each_sample_must_be_known_to_follow_each_other(mapped):
    samples = [[1], [2, 2], [3, 3], [4]]
    found = mapped(lambda batch: batch.data[:, 0].repeat_interleave(3, 0), samples, batch_size=3)
    assert [rows.tolist() for rows in found] == [[n] * 3 for n in (1, 2, 3, 4)]
    with pytest.raises(ValueError, match=r"has 12 rows.*\(samples, k, \.\.\.\)"):
        mapped(lambda batch: batch.data[:, 0].repeat(3), samples)
