import csv
import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqbatch._audio.manifests.npy import read_npy
from seqbatch._audio.manifests.open import open_manifest
from seqbatch._audio.manifests.table import numbers


@pytest.fixture
def read(tmp_path):
    def read(content, column=None, name="lengths.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_manifest(tmp_path / name, column).table.lengths(column).lengths.tolist()

    return read


@settings(max_examples=600)
@given(
    values=st.lists(st.integers(0, 10**6), min_size=1, max_size=8),
    text=st.sampled_from(["é b", "Straße", "naïve café – “so”", "¿qué?", "5 €", "plain"]),
    decimals=st.booleans(),
    delimiter=st.sampled_from([",", ";", "\t", "|", None]),
    header=st.sampled_from(
        ["duration", " Duration ", "DURATION (s)", "lengthInSeconds", "dur_sec"]
    ),
    title=st.sampled_from(
        [[], ["Recordings"], ["Durations, café set", ""], ["# 2024 export", "by: x"]]
    ),
    filler=st.booleans(),
    quoted=st.booleans(),
    gaps=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    zipped=st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(
    read,
    tmp_path,
    text,
    values,
    decimals,
    delimiter,
    header,
    title,
    filler,
    quoted,
    gaps,
    newline,
    encoding,
    zipped,
):
    expected = [value / 100 for value in values] if decimals else values
    cells = [
        str(value).replace(".", "," if delimiter in (";", "\t", None) else ".")
        for value in expected
    ]
    rows = [["id", header, "Text"], *([f"clip {n}", cell, text] for n, cell in enumerate(cells))]
    rows = [[f'"{cell}"' if quoted else cell for cell in row] for row in rows]
    lines = [delimiter.join(row) if delimiter else row[1] for row in rows]
    blank = 2 * delimiter if filler and delimiter else ""
    heading = [(f'"{line}"' if "," in line else line) + blank for line in title]
    whole = newline.join(heading + [part for line in lines for part in [line] + [blank] * gaps])
    content = ("\ufeff" * (encoding == "utf-16-be") + whole).encode(encoding)
    assert read(gzip.compress(content) if zipped else content) == expected
    if delimiter:
        assert open_manifest(tmp_path / "lengths.csv").table.labels("text") == [text] * len(values)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a.wav|0|Yes\nb.wav|0|"It is dry now."\n', ["Yes", '"It is dry now."']),
        ('a.wav\t0\t"Yes," he said, "no."\n', ['"Yes," he said, "no."']),
        ('a.wav,0,"a ""b"" , c"\n', ['a "b" , c']),
        ('"a.wav" , 0 , "a ""b"" , c" \n', ['a "b" , c']),
        ('a.wav\t0\t"He said ""no""."\nb.wav\t0\tYes\n', ['He said "no".', "Yes"]),
        ('"a.wav"\t0\t"As R writes it."\n', ["As R writes it."]),
        ("a/0.wav,2.00,5 €\na/1.wav,6.84,5 €\n", ["5 €"] * 2),
        ("a.wav,0,Привет мир\nb.wav,1,你好\nc.wav,2,😀 ±§\n", ["Привет мир", "你好", "😀 ±§"]),
    ],
)
def test_transcripts_are_read_as_written(tmp_path, content, expected):
    (tmp_path / "m.txt").write_text(content, encoding="utf-8")
    assert open_manifest(tmp_path / "m.txt").table.labels("3") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("rows", [1, 3, 60])
@pytest.mark.parametrize("text", ["¿qué?", "5 €", "°C µs ½", "ÉCOLE À ÇA", "coding: cp1252 é"])
def test_a_table_that_looks_unlike_prose_keeps_its_encoding(tmp_path, text, rows, encoding):
    (tmp_path / "m.txt").write_text(f"{text}\t5\n" * rows, encoding=encoding)
    assert open_manifest(tmp_path / "m.txt").table.labels("1") == [text] * rows


@pytest.mark.parametrize("rows_before", [3, 300])
def test_a_cell_in_quotes_may_hold_a_long_text(read, rows_before):
    limit = csv.field_size_limit()
    content = "text,length\n" + "a,5\n" * rows_before + f'"{"a, " * limit}",7\n'
    assert read(content) == [5] * rows_before + [7]
    assert csv.field_size_limit() == limit


def test_a_table_over_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(ValueError, match="limit of 4 GiB"):  # and not that of its one line
        open_manifest(tmp_path / "big.csv")


def test_a_gzipped_table_is_refused_by_how_its_start_unpacks(read, monkeypatch):
    monkeypatch.setattr("seqbatch._audio.manifests.file._GZIP_SAMPLE", 2**22)
    mebibyte = gzip.compress(b"1234567\n" * 2**17)
    # Reading on would meet the damage.
    content = mebibyte * 64 + b"x" * len(mebibyte) * 5000
    with pytest.raises(ValueError, match="would unpack to more than the limit of 4 GiB"):
        read(content)
    assert read(gzip.compress(b"5" + b" " * 2**20 + b"\n") * 6) == [5] * 6


CELLS = st.sampled_from(
    ["1", "20", "2.5", "1.234", "1e3", "", " 7", "x", '"3"', '"', "-1", "nan", "#", "1_0", "total"]
)


@settings(max_examples=600)
@given(
    st.lists(st.lists(CELLS, max_size=3), max_size=5),
    st.sampled_from(",;\t| "),
    st.sampled_from(["frames", "id,frames", "length,x"]),
)
def test_plain_numbers_are_read_as_any_others_are(read, tmp_path, rows, delimiter, header):
    def outcome():
        try:
            lengths = read("\n".join(map(delimiter.join, [header.split(","), *rows])))
            table = open_manifest(tmp_path / "lengths.csv").table
            return lengths, table.cells(*range(len(table.names)))
        except ValueError as error:
            return str(error)

    quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numbers, "_quick_parse", lambda *_: None)
        assert quick == outcome()


PIECES = [
    b",",
    b";",
    b"\n",
    b"\r",
    b"\t",
    b" ",
    b'"',
    b"1",
    b"2.5",
    b"length",
    b"{",
    b"}",
    b"[",
    b"]",
    b":",
    b"\xff\xfe",
    b"\x1f\x8b",
    b"\0",
    b"a.wav",
    b"#",
    b"\x0c",
]


@settings(max_examples=1500)
@given(st.binary(max_size=60) | st.lists(st.sampled_from(PIECES), max_size=25).map(b"".join))
def test_any_bytes_give_lengths_or_our_own_error(read, content):
    message = "lengths.csv"
    try:
        assert min(read(content)) >= 0
    except ValueError as error:
        message = str(error)
    assert "lengths.csv" in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("5\n7\n", [5, 7]),
        ("1,5\n2\n", [1.5, 2]),
        ("size\n5\n7", [5, 7]),
        ("# frames\n5\n# a remark\n7", [5, 7]),
        ("utt1 1.5\nutt2 2\n", [1.5, 2]),
        ("name,size\na,5\nb,7\n", [5, 7]),
        (",0\n0,5\n1,7\n", [5, 7]),
        ("id,words,num_frames,sample_rate\n1,a b,5,8000\n", [5]),
        ("Year,2024\nid,frames\na,5\nb,7\n", [5, 7]),
        ("sep=;\nid;frames\na;5\n", [5]),
        ('id,frames\na,"1,234"\nb,7\n', [1234, 7]),
        ("frames\n1,234\n7\n", [1234, 7]),
        ("id;frames\na;1.234\nb;7\n", [1234, 7]),
        ("id;frames\na;1 234\nb;7\n", [1234, 7]),
        ("id;duration\na;1,234\nb;7\n", [1.234, 7]),
        ("frames\n1.234\n1e3\n", [1.234, 1000]),
        ("frames\n120.000\n87.000\n301.000\n", [120, 87, 301]),
        ("id,tokens\na,120.000\nb,87.000\n", [120, 87]),
        ("id;frames\na;120,000\nb;87,000\n", [120, 87]),
        ("id;frames\na;1.234\nb;2.500\n", [1234, 2500]),
        ("path,samples,hop_length\na.wav,800,160\nb.wav,900,160\n", [800, 900]),
        ("id,size,max_length\n1a,5,512\n2b,7,512\n", [5, 7]),
        ("Unnamed: 0,size\n0,5\n1,7\n", [5, 7]),
        ('"","x"\n"1",5\n"2",7\n', [5, 7]),
        ("[[10,2],[20,3]]", [[10, 2], [20, 3]]),
        ('text\tframes\n"Hello\t3\n# a remark\nbye"\t4\n', [3, 4]),
        ('text\tframes\n"two\nlines"\t"3"\nbye\t4\n', [3, 4]),
        ("My clips,\nu1,5\nu2,7\n", [5, 7]),
        ("  10 a.txt\n  20 b.txt\n", [10, 20]),
        ("duration\n1.234\n7\n", [1.234, 7]),
        ('text,frames\n"two\nlines",5\nb,7\n', [5, 7]),
        ('text\tframes\n"open\t5\nshut"\t7\n', [5, 7]),
        (
            '{"audio_filepath": "a.wav", "duration": 1.5, "offset": 9}\n\n{"duration": 2}\n',
            [1.5, 2],
        ),
        (
            '{"id": "r", "sources": [], "num_samples": 8000, "sampling_rate": 8000, "duration": 1}',
            [1],
        ),
        ('[{"length": 5},\n {"length": 7}]', [5, 7]),
        ("[5, 7]", [5, 7]),
    ],
)
def test_the_usual_files_give_their_lengths(read, content, expected):
    assert read(content) == expected


@pytest.mark.parametrize("name", ["utt2dur", "utt2num_frames"])
def test_kaldi_files_may_have_numbers_for_names(read, name):
    assert read("1001 5\n1002\t7\n", name=name) == [5, 7]


def test_columns_are_chosen_by_name_or_number(read):
    content = "Source Words,target_words\n5,7\n"
    assert read(content, "source_words") == read(content, "1") == [5]
    assert read(content, "TARGET_WORDS,1") == [[7, 5]]
    with pytest.raises(ValueError, match=r"'Source Words', 'target_words'.*--column"):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("frames\n", "no rows"),
        ("id,frames\na,5\nb,\nc,7\n", "line 3: column 'frames' is empty"),
        ("frames\nabc\n5\n", "line 2: column 'frames' holds 'abc'"),
        ("5\n\n\n-1\n", "line 4"),
        ("nan\n5\n", "line 1"),
        ("frames\n#DIV/0!\n5\n", "line 2.*#DIV/0!"),
        ("#REF!\n5\n", "line 1.*#REF!"),
        ("id,frames\na,5\n#2\nb,7\n", "line 3.*is empty"),
        ('// note\n{"duration": 1}\n', "line 1.*not valid JSON"),
        ("id,frames\na,5\nb,c,7\nd,9\n", "line 3: this row has 3 cells"),
        ('frames,text\n5,"open\n7,b\n9,c\n', "line 2.*quotes"),
        ("id,frames\na,5\nb,7\nTotal,12\n", "line 4.*a total"),
        ("id;length\na;1.234\nb;7\n", "line 2.*may be 1234 or 1.234"),
        ("id,frames\na,1.234\nb,7\n", "may be 1234 or 1.234"),
        ("frames\n120.500\n87.250\n", "may be 120500 or 120.5"),
        ("id;samples\na;16.000\nb;32.000\n", "may be 16000 or 16"),
        (",text\n0,hello\n1,world\n", "no column looks like lengths"),
        ("Unnamed: 0,text\n0,hello\n1,world\n", "no column looks like lengths"),
        ("  10 a.txt\n  20 b.txt\n  30 total\n", "line 3.*a total"),
        ("10 a.txt\n20 b.txt\n30 total\n", "line 3.*a total"),
        ("id,frames\na,5\nb,7\nAverage,6\n", "line 4.*an average"),
        ("u1,\nu2,10\nu3,20\n", "line 1.*is empty"),
        ("u1\nu2,10\nu3,20\n", "line 1.*is empty"),
        (f"frames\n{2**53 + 1}\n", "line 2"),
        ("1,5\n2,25\n", "several columns"),
        ("utt1 1,5\nutt2 2,5\n", "decimal comma"),
        ("name,label\na,1\n", "no column looks like lengths"),
        ('{"duration": 1}\n{"duration": true}\n', "line 2"),
        ('{"duration": 1}\n{"text": "a"}\n', "line 2.*is empty"),
        ('{"duration": 1}\n{"duration"\n', "line 2.*not valid JSON"),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="deep"),
        pytest.param(gzip.compress(b"1" * 2**25), "limit of 16 MiB", id="long line"),
        pytest.param(gzip.compress(b"5\n" * 99)[:-9], "gzip data is damaged", id="cut gzip"),
        (b"PK\x03\x04\0\0", "zip archive"),
        ("id,frames\na\0,5\n", "a NUL byte"),
        ("frames\n5\n".encode("utf-16-le"), "UTF-16 with a BOM"),
        ('{"duration": [1], "size": 3}\n{"duration": 2, "size": 4}\n', r"line 1.*holds \[1\]"),
    ],
)
def test_bad_tables_are_refused_with_their_line(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_npy_files_are_read_without_pickles(tmp_path):
    path = tmp_path / "lengths.npy"
    np.save(path, np.array([[5, 1], [7, 2]], ">i2"))
    assert read_npy(path, None).lengths.tolist() == [[5, 1], [7, 2]]
    assert read_npy(path, "2").lengths.tolist() == [1, 2]
    for bad in (np.array([{}], object), np.array([-1.0]), np.array(["5"])):
        np.save(path, bad)
        with pytest.raises(ValueError, match="plain array of lengths"):
            read_npy(path, None)
