"""Path templates, a column of channels, and several targets."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import soundfile
from audio.manifests.test_toolkits import written
from support import write_noise

from seqbatch._cli.main import main
from seqbatch.audio import AudioDataset, MFCCDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEMPLATE = "fold{fold}/{slice_file_name}"


def read(path):
    return soundfile.read(path, dtype="float32")[0]


@pytest.fixture(autouse=True)
def sounds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_noise(Path("audio/fold1/a.wav"), 800, channels=2)
    write_noise(Path("audio/fold2/b.wav"), 1600, channels=2)
    return written("m.csv", "slice_file_name,classID,fold,side", "a.wav,1,1,B", "b.wav,7,2,0")


@pytest.fixture
def mixtures():
    for number, folder in enumerate(("mix", "one", "two")):
        for name, size in (("a", 800), ("b", 1600)):
            Path("data", folder).mkdir(parents=True, exist_ok=True)
            soundfile.write(f"data/{folder}/{name}.wav", np.full(size, (1 + number) / 4), 16000)
    rows = [f"{n},mix/{n}.wav,one/{n}.wav,two/{n}.wav" for n in "ab"]
    return written("data/m.csv", "name,mixture,s1,s2", *rows)


def test_a_template_and_a_column_of_channels():
    dataset = AudioDataset("m.csv", root="audio", columns={"path": TEMPLATE, "channel": "side"})
    expected = [read("audio/fold1/a.wav")[:, 1], read("audio/fold2/b.wav")[:, 0]]
    np.testing.assert_equal([*dataset], expected)


def test_the_command_takes_them_too(capsys):
    options = ["--root", "audio", "--columns", f"path={TEMPLATE}", "--columns", "channel=side"]
    assert main(["plan", "m.csv", "--json", *options]) == 0
    assert json.loads(capsys.readouterr().out)["total_length"] == 4 + 9
    assert main(["check", "m.csv", *options, "--columns", "channel=classID"]) == 1


def test_the_error_for_missing_files_shows_a_template():
    with pytest.raises(ValueError, match=r"root=.*subfolders.*columns=\{'path': 'fold\{fold\}/"):
        AudioDataset("m.csv", root="audio")


@pytest.mark.parametrize(
    "template",
    [
        *("fold{folder}/{slice_file_name}", "{}.wav", "{{fold}}.wav", "{fold"),
        *("{fold:02}", "{fold!r}", "{fold.real}", "{fold[0]}"),
    ],
)
def test_a_bad_template_lists_the_columns(template):
    message = "one column's name and nothing else.*'slice_file_name', 'classID', 'fold', 'side'"
    with pytest.raises(ValueError, match=message):
        AudioDataset("m.csv", columns={"path": template})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b.wav,2,2", r"b\.wav \(sample 1\) has 2 channels, so none is number 2.*line 3"),
        ("b.wav,2,left", "line 3: column 'side' must give a channel"),
        ("b.wav,,A", "line 3: column 'fold' is empty"),
    ],
)
def test_a_bad_cell_names_its_row(row, message):
    written("m.csv", "slice_file_name,fold,side", "a.wav,1,a", row)
    with pytest.raises(ValueError, match=message):
        AudioDataset("m.csv", root="audio", columns={"path": TEMPLATE, "channel": "side"})


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        ("data/m.csv", ["s1", "s2"]),
        ("data/m.csv", ("one/{name}.wav", "s2")),
        ("data/mix", ["data/one", Path("data/two")]),
    ],
)
def test_an_item_has_one_target_for_each(mixtures, source, targets):
    columns = {"path": "mixture"} if "{" in targets[0] else None
    dataset = AudioDataset(source, targets=targets, labels=[5, 6], columns=columns)
    *signals, label = pickle.loads(pickle.dumps(dataset))[1]
    assert [(len(one), one[0]) for one in signals] == [(1600, 0.25), (1600, 0.5), (1600, 0.75)]
    assert label == 6


def test_a_target_of_another_length_names_its_row(mixtures):
    write_noise(Path("data/two/b.wav"), 3200)
    with pytest.raises(ValueError, match=r"has 9 frames, and .*two/b\.wav has 19 \(line 3\)"):
        MFCCDataset(mixtures, targets=["s1", "s2"])


def test_a_target_that_is_no_folder_and_no_column_lists_the_columns(mixtures):
    with pytest.raises(ValueError, match=r"no column named 's3'.*'mixture', 's1', 's2'"):
        AudioDataset(mixtures, targets="s3", columns={"path": "mixture"})
