"""Where a toolkit has a rule of its own, a manifest is read by that rule."""

import json
import re

import numpy as np
import pytest
import soundfile
from support import write_noise

from seqbatch._cli.main import main
from seqbatch.audio import AudioDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def call(tmp_path, monkeypatch):
    """One second of two speakers, as (samples, 2)."""
    monkeypatch.chdir(tmp_path)
    write_noise(tmp_path / "mono.wav", 8000, 8000)
    return soundfile.read(write_noise(tmp_path / "call.wav", 8000, 8000, 2), dtype="float32")[0]


def written(name, *rows):
    with open(name, "w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row) if isinstance(row, dict) else row}\n" for row in rows)
    return name


def test_switchboard_names_each_side_of_a_call(call):
    rows = ["1,0.5,0,4000,A,call.wav", "2,0.5,4000,8000,B,call.wav", "3,1,0,8000,B,mono.wav"]
    dataset = AudioDataset(written("train.csv", "ID,duration,start,stop,channel,wav", *rows))
    np.testing.assert_equal([*dataset][:2], [call[:4000, 0], call[4000:, 1]])
    assert len(dataset[2]) == 8000


def test_speechbrains_durations_are_checked_in_any_letter_case(call):
    with pytest.raises(ValueError, match=r"said to last 0\.500 s"):
        AudioDataset(written("train.csv", "ID,DURATION,WAV", "u,0.5,mono.wav"))


def test_kaldi_reads_the_first_channel_and_espnet_all(call):
    written("wav.scp", "a call.wav")
    with pytest.warns(UserWarning, match=r"Only channel 0 is read, as in Kaldi.*call\.wav"):
        np.testing.assert_equal(AudioDataset("wav.scp")[0], call[:, 0])
    np.testing.assert_equal(AudioDataset("wav.scp", channel=1)[0], call[:, 1])
    np.testing.assert_allclose(AudioDataset("wav.scp", format="espnet")[0], call.mean(1), atol=1e-7)


def test_a_kaldi_segment_of_a_call_must_name_its_channel(call):
    written("wav.scp", "a call.wav")
    with pytest.raises(ValueError, match=r"call\.wav.*2 channels.*fifth column.*channel="):
        AudioDataset(written("segments", "u a 0 0.5"))
    np.testing.assert_equal(AudioDataset("segments", channel=0)[0], call[:4000, 0])
    np.testing.assert_equal(AudioDataset(written("segments", "u a 0 0.5 1"))[0], call[:4000, 1])


@pytest.mark.parametrize("end", ["-1.000000", "-1e0", "1.1", "1.49"])
def test_a_kaldi_segment_runs_to_the_end_or_a_little_past_it(call, end):
    written("wav.scp", "a mono.wav")
    assert AudioDataset(written("segments", f"u a 0.5 {end}")).lengths.tolist() == [4000]


def test_kaldi_refuses_a_far_overrun_and_an_id_with_two_files(call):
    written("wav.scp", "a mono.wav")
    with pytest.raises(ValueError, match=r"asks for 0\.500 to 1\.600 s.*line 1"):
        AudioDataset(written("segments", "u a 0.5 1.6"))
    written("wav.scp", "a mono.wav", "a call.wav")
    with pytest.raises(ValueError, match=r"wav\.scp, line 1: 'a' has another value"):
        AudioDataset("segments")


def test_nemo_skips_marked_rows_and_logs_them(call, caplog):
    marks = ["Wrong language", False, 1, "", 0]
    rows = [
        {
            "audio_filepath": "gone.wav" if mark else "mono.wav",
            "duration": 1,
            "text": str(n),
            "_skipme": mark,
        }
        for n, mark in enumerate(marks)
    ]
    with caplog.at_level("INFO", "seqbatch"):
        assert AudioDataset(written("m.json", *rows), labels="text").labels == ["1", "3", "4"]
    assert re.search(r"Leaving out 2 rows of m\.json for _skipme", caplog.text)
    with pytest.raises(ValueError, match="every row is marked"):
        AudioDataset(written("m.json", rows[0]))


SENTENCES = {'"Say ""no"" now"': 'Say "no" now', 'A 5" disk': 'A 5" disk', '"No."': '"No."'}


@pytest.mark.parametrize("chosen", [[0], [1], [2], [0, 1], [0, 2], [2, 1, 0]])
def test_a_common_voice_row_is_read_by_itself(call, chosen):
    cells = [[*SENTENCES][number] for number in chosen]
    rows = [f"c\tmono.wav\t{cell}" for cell in cells]
    dataset = AudioDataset(
        written("train.tsv", "client_id\tpath\tsentence", *rows), labels="sentence"
    )
    assert dataset.labels == [SENTENCES[cell] for cell in cells]


def test_fairseq_and_lj_speech_take_every_quote_as_text(call, tmp_path):
    text = '"Say ""no"" now"'
    written("train.tsv", "id\taudio\tn_frames\ttgt_text", f"u\tmono.wav\t8000\t{text}")
    assert AudioDataset("train.tsv", labels="tgt_text").labels == [text]
    write_noise(tmp_path / "wavs" / "a.wav", 80)
    assert AudioDataset(written("metadata.csv", f"a|{text}|x"), labels="text").labels == [text]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("rate", "suffix"), [(44100, "wav"), (22050, "flac"), (16000, "wav")])
def test_lhotses_cuts_are_lhotses_sample_for_sample(tmp_path, rate, suffix):
    import lhotse

    recording = lhotse.Recording.from_file(write_noise(tmp_path / f"a.{suffix}", 2 * rate, rate, 2))
    rng = np.random.default_rng(0)
    spans = [(0, 0.565), (0.565, 1.435), (0, 2), (0, 1.99), *rng.integers(1, 200, (200, 2)) / 200]
    cuts = [
        lhotse.MonoCut(str(n), float(start), float(duration), n % 2, recording=recording)
        for n, (start, duration) in enumerate(spans)
    ]
    lhotse.CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl.gz")
    dataset = AudioDataset(tmp_path / "cuts.jsonl.gz")
    assert dataset.lengths.tolist() == [cut.num_samples for cut in cuts]
    for item, cut in zip(dataset, cuts, strict=True):
        np.testing.assert_array_equal(item, cut.load_audio()[0])


def test_an_empty_column_of_lengths_is_named_and_no_other_is_taken(call, capsys):
    assert main(["plan", written("m.csv", "name,frames,score", "a,,3", "b,,4")]) == 2
    assert "line 2: column 'frames' is empty" in capsys.readouterr().err
