"""A manifest that could mean two things is refused, and one that only seems to is read."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from audio.manifests.test_toolkits import written
from support import write_noise

from seqbatch import check_dataset
from seqbatch._cli.main import main
from seqbatch.audio import AudioDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """Recordings of 2.5 s, in a folder below the working one."""
    monkeypatch.chdir(tmp_path)
    for name in ("a.wav", "b.wav", "a.mp3"):
        write_noise(Path("data", name), 40000)


CONTRADICTED = {
    "a table": ("m.csv", "path,duration", "a.wav,2.5", "b.wav,2.3"),
    "whole seconds": ("m.csv", "path,duration", "a.wav,2", "b.wav,1"),
    "milliseconds": ("m.csv", "path,duration", "a.wav,2.5", "b.wav,2500"),
    "nemo": ("m.json", *({"audio_filepath": "a.wav", "duration": said} for said in (2.5, 2.7))),
    "fairseq": ("m.tsv", ".", "a.wav\t40000", "b.wav\t8000"),
    "speechbrain": ("m.csv", "ID,duration,wav", "u,2.5,$root/a.wav", "v,1.0,$root/b.wav"),
}


@pytest.mark.parametrize("case", CONTRADICTED)
def test_a_contradicted_duration_is_an_error_whose_cure_works(case, capsys):
    name, *rows = CONTRADICTED[case]
    manifest = written(f"data/{name}", *rows)
    message = r"(?s)1 audio file.*columns=\{'duration': None\}.*said to last.* lasts 2\.500 s.*line"
    with pytest.raises(ValueError, match=message):
        AudioDataset(manifest)
    cured = AudioDataset(manifest, columns={"duration": None})
    assert cured.lengths.tolist() == [40000, 40000]
    assert main(["check", manifest]) == 1
    assert re.search(r"stated duration.*said to last", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("row", ["a.wav,2", "a.wav,3", "a.mp3,2.62"])
def test_what_rounding_or_mp3_padding_explains_is_only_a_problem_in_a_check(row):
    dataset = AudioDataset(written("data/m.csv", "path,duration", row))
    assert dataset.lengths.tolist() == [40000]
    report = check_dataset(pickle.loads(pickle.dumps(dataset)))
    assert [problem.indices for problem in report.problems] == [[0]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (("path,start,end", "a.wav,0,0.5", "a.wav,,1"), r"line 3: .*not where it starts.*Fill in"),
        (("path,t0,end", "a.wav,0.5,1"), r"'end' says where.*columns=\{'start': "),
        (
            ("ID,duration,wav,start,stop", "u,1,a.wav,0,16000", "v,1,a.wav,,16000"),
            "line 3: .*not where it starts",
        ),
    ],
)
def test_an_end_without_a_start_is_an_error(rows, message):
    with pytest.raises(ValueError, match=message):
        AudioDataset(written("data/m.csv", *rows))


def test_segments_begin_at_0_where_the_user_or_the_format_says_so():
    table = written("data/m.csv", "path,end", "a.wav,1")
    assert AudioDataset(table, columns={"start": None}).lengths.tolist() == [16000]
    keyed = written("data/m.json", {"u": {"wav": {"file": "a.wav", "stop": 800}}})
    assert AudioDataset(keyed).lengths.tolist() == [800]
    table = written("data/m.csv", "path,start,end", "a.wav,,", "a.wav,1,")
    assert AudioDataset(table).lengths.tolist() == [40000, 24000]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("m.json", [{"audio_filepath": f"{n}.wav"} for n in "ab"]),
        ("wav.scp", ["a a.wav", "b b.wav"]),
    ],
)
def test_a_path_that_fits_two_files_needs_a_root(name, rows):
    manifest = written(f"data/{name}", *rows)
    for file in ("a.wav", "b.wav"):
        os.link(f"data/{file}", file)
    assert AudioDataset(manifest).lengths.tolist() == [40000, 40000]
    os.remove("b.wav")
    write_noise(Path("b.wav"), 900)
    with pytest.raises(ValueError, match=r"'b\.wav' fits two files.*root="):
        AudioDataset(manifest)
    assert AudioDataset(manifest, root=".").lengths.tolist() == [40000, 900]


def test_a_target_that_fits_two_files_is_an_error():
    for name in ("clean/a.wav", "clean/data/a.wav"):
        write_noise(Path(name), 40000)
    with pytest.raises(ValueError, match=r"could be .*clean.a\.wav or .*data.a\.wav"):
        AudioDataset(["data/a.wav"], targets="clean")


@pytest.mark.parametrize("column", ["clean", "Clean"])
def test_targets_that_are_a_folder_and_a_column_must_agree(column):
    in_folder = AudioDataset([write_noise(Path("clean/a.wav"), 40000, channels=2)])[0]
    in_column = AudioDataset(["data/b.wav"])[0]
    manifest = written("data/m.csv", f"noisy,{column}", "a.wav,b.wav")
    with pytest.raises(ValueError, match=r"a folder.*a column.*'\./clean'.*'\{clean\}'"):
        AudioDataset(manifest, targets="clean")
    np.testing.assert_equal(AudioDataset(manifest, targets="./clean")[0][1], in_folder)
    np.testing.assert_equal(AudioDataset(manifest, targets="{clean}")[0][1], in_column)
    for cell in ("clean/a.wav", "yes"):
        written(manifest, f"noisy,{column}", f"a.wav,{cell}")
        np.testing.assert_equal(AudioDataset(manifest, targets="clean")[0][1], in_folder)


@pytest.mark.parametrize("header", ["mixture,noise_path", "noisy,clean_file"])
def test_of_two_columns_of_audio_none_is_taken_for_a_word_in_its_name(header):
    with pytest.raises(ValueError, match="several columns could be the path"):
        AudioDataset(written("data/m.csv", header, "a.wav,b.wav"))


@pytest.mark.parametrize("header", ["wav,rir_path", "audio_path,file_name", "input,target_path"])
def test_a_column_that_is_plainly_the_input_is_taken(header):
    dataset = AudioDataset(written("data/m.csv", header, "a.wav,b.wav"))
    assert dataset.paths == [Path("data/a.wav")]
