"""Lengths from Arrow's columns, beside those of reading each row."""

import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_noise

from seqbatch import BucketSampler, scan_lengths
from seqbatch._cli.main import main
from seqbatch._samples.arrow import ArrowRows
from seqbatch.audio import AudioDataset

ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "text": st.text(max_size=4),
            "seconds": st.floats(0, 99),
            "ids": st.lists(st.integers(0, 9), min_size=1, max_size=4),
            "count": st.integers(0, 99),
            "words": st.lists(st.just("a"), min_size=1, max_size=3),
            "blob": st.binary(max_size=3),
        }
    ),
    min_size=1,
    max_size=7,
)
KEYS = st.sampled_from(["text", "seconds", "ids", "count", "words", "blob", ("ids", "text")])


def saved(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)
    return path


def refuse(*_):
    pytest.fail("A row was read.")


@pytest.mark.filterwarnings("ignore:The lengths are those of")
@settings(max_examples=30)
@given(ROWS, KEYS | st.none())
def test_tables_and_files_give_the_lengths_of_their_rows(tmp_path, monkeypatch, rows, key):
    monkeypatch.setattr(ArrowRows, "__getitem__", refuse)
    path = saved(tmp_path / "rows.parquet", rows)
    table = pyarrow.parquet.read_table(path)
    batch = table.combine_chunks().to_batches()[0]
    expected = scan_lengths(rows, key=key).tolist()
    for source in (table, batch, path, str(path), pyarrow.parquet.ParquetFile(path)):
        assert scan_lengths(source, key=key).tolist() == expected
    if isinstance(key, str):
        assert scan_lengths(table[key]).tolist() == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The lengths are those of")
@settings(max_examples=30)
@given(ROWS, KEYS)
def test_a_dataset_gives_the_lengths_of_its_rows(rows, key):
    import datasets

    dataset = datasets.Dataset.from_list(rows).shuffle(seed=0)
    expected = scan_lengths(list(dataset), key=key).tolist()
    with pytest.MonkeyPatch.context() as patch:
        column = dataset[key] if isinstance(key, str) else None
        patch.setattr(datasets.Dataset, "__getitem__", refuse)
        assert scan_lengths(dataset, key=key).tolist() == expected
        assert column is None or scan_lengths(column).tolist() == expected


REORDERINGS = {
    "shuffled": lambda dataset: dataset.shuffle(seed=0),
    "selected": lambda dataset: dataset.select([7, 7, 2, 40]),
    "filtered": lambda dataset: dataset.filter(lambda row: len(row["ids"]) % 3),
    "sorted": lambda dataset: dataset.sort("count", reverse=True).with_format("torch"),
}


@pytest.mark.slow
@pytest.mark.parametrize("reorder", REORDERINGS.values(), ids=REORDERINGS)
def test_a_datasets_order_is_found_without_its_private_names(monkeypatch, reorder):
    import datasets

    def hiding_private_names(dataset, name):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("seqbatch")
        if is_ours and name.startswith("_") and not name.startswith("__"):
            raise AttributeError(name)
        return object.__getattribute__(dataset, name)

    rows = [{"ids": [1] * count, "count": count} for count in range(1, 50)]
    dataset = reorder(datasets.Dataset.from_list(rows))
    expected = [len(row["ids"]) for row in dataset]
    form = dataset.format
    monkeypatch.setattr("seqbatch._samples.scan.arrow._AT_ONCE", 6)
    monkeypatch.setattr(datasets.Dataset, "__getitem__", refuse)
    monkeypatch.setattr(datasets.Dataset, "__getattribute__", hiding_private_names)
    assert scan_lengths(dataset).tolist() == expected
    assert dataset.format == form


@pytest.mark.parametrize("kind", ["large_string", "string_view", "dictionary"])
def test_every_kind_of_string_counts_characters(kind):
    column = pyarrow.array(["naïve", "a"])
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    assert scan_lengths(column).tolist() == [5, 1]


def test_a_function_or_an_axis_reads_the_rows(tmp_path):
    rows = [{"x": [[1] * n] * 2, "about": {"size": n}} for n in range(1, 6)]
    path = saved(tmp_path / "rows.parquet", rows)
    for options in ({"axis": 1}, {"key": "about.size"}, {"key": lambda row: row["x"][0]}):
        assert BucketSampler.from_dataset(path, 2, **options).lengths.tolist() == [1, 2, 3, 4, 5]


def test_a_padded_table_names_its_mask():
    rows = [{"input_ids": [3] * 9, "attention_mask": [1] * n + [0] * (9 - n)} for n in range(1, 9)]
    with pytest.warns(UserWarning, match=r'key=lambda sample: sum\(sample\["attention_mask"\]\)'):
        scan_lengths(pyarrow.Table.from_pylist(rows))


@pytest.mark.parametrize(
    ("good", "bad", "found"),
    [(3, None, "is null"), ("a", None, "is null"), ([1], None, "is null"), (1.5, -2.0, "holds -2")],
)
def test_a_bad_cell_names_its_row(tmp_path, capsys, good, bad, found):
    path = saved(tmp_path / "rows.parquet", [{"x": cell} for cell in (good, good, good, bad)])
    with pytest.raises(ValueError, match=f"sample 3: column 'x' {found}"):
        scan_lengths(path, key="x")
    assert main(["plan", str(path)]) == 2
    assert f"rows.parquet, row 4: column 'x' {found}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "option", "total"),
    [
        ({"id": [1, 2], "duration": [0.5, 2], "ids": [[1], [2]]}, [], 2.5),
        ({"label": [1, 2], "ids": [[1, 2, 3], [2]]}, [], 4),
        ({"frames": [7, 7], "text": ["ab", "c"]}, ["--column", "text"], 3),
        ({"duration": ["10.25", "2"]}, [], 12.25),
    ],
)
def test_the_command_plans_from_parquet(tmp_path, capsys, columns, option, total):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "data")
    assert main(["plan", str(tmp_path / "data"), "--json", *option]) == 0
    assert json.loads(capsys.readouterr().out)["total_length"] == total


def test_parquet_serves_as_a_manifest(tmp_path):
    write_noise(tmp_path / "a.wav", 16000)
    rows = [{"path": "a.wav", "start": 0.25, "end": 0.5, "text": "007", "ids": [1, 2]}]
    dataset = AudioDataset(saved(tmp_path / "m.parquet", rows), labels="text")
    assert (dataset.lengths.tolist(), dataset.labels) == ([4000], ["007"])


def test_a_damaged_file_and_a_missing_pyarrow_are_named(tmp_path, monkeypatch, capsys):
    path = saved(tmp_path / "rows.parquet", [{"frames": 3}])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"rows\.parquet cannot be read"):
        scan_lengths(path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert main(["plan", str(path)]) == 2
    assert "pip install pyarrow" in capsys.readouterr().err
