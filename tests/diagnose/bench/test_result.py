import csv
import inspect
import json
from dataclasses import replace

import numpy as np
import pytest
from support import FROZEN

from seqbatch.bench import Budget, Result, Row

RESULT = Result(
    samples=1000,
    total_length=52000,
    batch_size=8,
    max_tokens=None,
    source="=1+1 <b>$x_$",
    rows=[
        Row(8, 125, 0.01, 0.9, 1000.0, 20.0, None, 52000.0, 0.25, 2**20),
        Row(64, 125, 0.1, 0.1, 960.0, 20.0, None, 49920.0, 0.25, 2**21),
        Row(256, 125, 0.3, 0.02, 800.0, 20.0, None, 41600.0, 0.125, 2**22),
        Row(1000, 125, 0.6, 0.01, out_of_memory=True),
    ],
)


def recommended(*rows):
    """From each row's repeat rate, speed and spread. Their bucket sizes are 1, 2, 3 and so on."""
    table = [Row(size, 9, 0.1, *row) for size, row in enumerate(rows, 1)]
    return replace(RESULT, rows=table).recommended.bucket_size


def test_the_recommendation_is_the_most_random_eligible_row_within_3_percent():
    assert recommended((0.9, 200, 1), (0.25, 100, 1), (0.1, 97, 1), (0.01, 96.9, 1)) == 3
    assert recommended((0.26, 200, 1), (0.25, 100, 1), (0.1, 90, 1)) == 2
    assert recommended((0.2, 100, 30), (0.1, 79, 30)) == 1  # noise does not widen the band
    assert recommended((0.9, 200, 1), (0.4, 100, 1), (0.5, 300, 1)) == 2
    assert recommended((0.9, 200, 1), (0.01, None, None)) == 1
    assert str(RESULT).endswith("BucketSampler(lengths, batch_size=8, bucket_size=64)")


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_saved_results_only_gain_fields(tmp_path, suffix):
    def records(path):
        with open(path) as file:
            if suffix == "csv":
                return list(csv.DictReader(file))
            result = json.load(file)
        return [*result.pop("rows"), result]

    RESULT.save(tmp_path / f"result.{suffix}")
    saved = records(tmp_path / f"result.{suffix}")
    for new, old in zip(saved, records(FROZEN / f"result-1.{suffix}"), strict=True):
        assert {name: new[name] for name in old} == old


def test_notes_are_shown_and_saved_and_lengths_are_not(tmp_path):
    result = replace(RESULT, notes=["a < b"], lengths=np.arange(1000))
    assert "Note: a < b" in str(result)
    assert "Note: a &lt; b" in result._repr_html_()
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text())
    assert saved["notes"] == ["a < b"]
    assert "lengths" not in saved
    assert replace(result, source="").lengths is result.lengths


@pytest.mark.parametrize("kind", [Result, Row, Budget])
def test_a_signature_shows_nothing_private(kind):
    assert [name for name in inspect.signature(kind).parameters if name.startswith("_")] == []


def test_names_stay_text(tmp_path):
    for suffix in ("csv", "svg", "PNG"):
        RESULT.save(tmp_path / f"result.{suffix}")
    assert '"\'=1+1 <b>$x_$"' in (tmp_path / "result.csv").read_text()
    assert "=1+1 &lt;b&gt;$x_$" in (tmp_path / "result.svg").read_text()
    assert (tmp_path / "result.PNG").read_bytes().startswith(b"\x89PNG")
    assert "&lt;b&gt;" in RESULT._repr_html_()
    assert "<td>1,000</td>" in RESULT._repr_html_()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "result.png").write_text("old")
    monkeypatch.setattr("seqbatch._diagnose.bench.table.draw", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        RESULT.save(tmp_path / "result.png")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    with pytest.raises(ValueError, match=r"\.csv, \.json"):
        RESULT.save(tmp_path / "result.xlsx")


@pytest.mark.parametrize("name", ["=a", "+a", "-a", "@a", " =a"])
def test_no_name_becomes_a_formula(tmp_path, name):
    replace(RESULT, source=name).save(tmp_path / "result.csv")
    with open(tmp_path / "result.csv") as file:
        assert {row["source"] for row in csv.DictReader(file)} == {f"'{name}"}


@pytest.mark.parametrize("unit", ["tokens", "audio samples"])
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_table_fits_100_columns_and_shows_the_speedups_error(unit, scale):
    measured = (12.0 * scale, 7.77, 1.5, 1e5 * scale, 0.25, 2**25 * scale)
    rows = [
        Row(size * scale, 312 * scale, 0.5, 1 / size, *measured, speedup_spread=0.04)
        for size in (1, 1000)
    ]
    shown = str(replace(RESULT, samples=1000 * scale, rows=rows, unit=unit))
    assert max(map(len, shown.splitlines())) <= 100
    assert "1.50x 0.04" in " ".join(shown.split())
    assert "7.77" not in shown
