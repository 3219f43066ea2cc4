"""Each toolkit's layout, written by hand: 0.25 to 0.75 s of a recording, then all of another."""

import json

import numpy as np
import pytest
import soundfile
from support import write_noise

from seqbatch._cli.main import main
from seqbatch.audio import AudioDataset, MFCCDataset

pytestmark = pytest.mark.filterwarnings("error")
WHOLE, PARTS = [(0, 32000), (0, 16000)], [(4000, 12000), (0, 16000)]


def lines(*rows):
    return "".join(f"{json.dumps(row) if isinstance(row, dict) else row}\n" for row in rows)


def recording(name, seconds, **more):
    sources = [{"type": "file", "channels": [0], "source": f"corpus/wavs/{name}.wav"}]
    return {"id": name, "sources": sources, "num_samples": 16000, "duration": seconds, **more}


def cut(name, start, seconds, text, **more):
    about = {"id": name, "start": start, "duration": seconds, "channel": 0, "type": "MonoCut"}
    return {**about, "supervisions": [{"text": text}], "recording": recording(name, 2, **more)}


SCP = lines("a corpus/wavs/a.wav", "b\tcorpus/wavs/b.wav")
SEGMENTS = lines("u1 a 0.25 0.75", "u2 b 0 -1")
KEYED = {
    "u1": {"wav": {"file": "{data_root}/wavs/a.wav", "start": 4000, "stop": 12000}, "words": "hi"},
    "u2": {"wav": "{data_root}/wavs/b.wav", "words": '"so" long'},
}
# The format, its files with the manifest first, the labels' name, the spans, and what `plan` sums.
CASES = {
    "nemo": (
        {
            "m.json": lines(
                {"audio_filepath": "wavs/a.wav", "offset": 0.25, "duration": 0.5, "text": "hi"},
                {"audio_filepath": "~/corpus/wavs/b.wav", "duration": 0.96, "text": '"so" long'},
            )
        },
        *("text", PARTS, 1.46),
    ),
    "nemo, cut without an offset or to the end": (
        {
            "m.json": lines(
                {"audio_filepath": "wavs/a.wav", "duration": 0.5},
                {"audio_filepath": "wavs/b.wav", "offset": 0.5, "duration": 0},
            )
        },
        *(None, [(0, 8000), (8000, 16000)], 98),
    ),
    "lhotse": (
        {"cuts.jsonl": lines(cut("a", 0.25, 0.5, "hi"), cut("b", 0, 1, '"so" long'))},
        *("text", PARTS, 1.5),
    ),
    "lhotse, recordings": (
        {"m.json": json.dumps([recording("a", 2), recording("b", 1)])},
        *(None, WHOLE, 3),
    ),
    "kaldi": ({"wav.scp": SCP, "text": lines('b "so" long', "a hi")}, "text", WHOLE, 298),
    "kaldi, with segments beside": (
        {"wav.scp": SCP, "segments": SEGMENTS, "utt2spk": lines("u1 hi", 'u2 "so" long')},
        *("speaker", PARTS, 148),
    ),
    "kaldi, from segments": (
        {"segments": SEGMENTS.replace("-1", "1.0"), "wav.scp": SCP},
        *(None, PARTS, 1.5),
    ),
    "espnet": ({"wav.scp": SCP}, None, WHOLE, 298),
    "fairseq": (
        {
            "train.tsv": lines("~/corpus/wavs", "a.wav\t32000", "b.wav\t16000"),
            "train.wrd": lines("hi", '"so" long'),
        },
        *("wrd", WHOLE, 48000),
    ),
    "fairseq, speech to text": (
        {
            "train.tsv": lines(
                "id\taudio\tn_frames\ttgt_text",
                "u1\twavs/a.wav:4000:8000\t8000\thi",
                'u2\twavs/b.wav\t16000\t"so" long',
            )
        },
        *("tgt_text", PARTS, 24000),
    ),
    "speechbrain": ({"train.json": json.dumps(KEYED, indent=2)}, "words", PARTS, 148),
    "speechbrain, on one line": ({"train.json": json.dumps(KEYED)}, "words", PARTS, 148),
    "speechbrain, as CSV": (
        {
            "train.csv": lines(
                "ID,duration,wav,start,stop,wrd",
                "u1,0.5,$data_root/wavs/a.wav,4000,12000,hi",
                'u2,1.0,$data_root/wavs/b.wav,0,0,"""so"" long"',
            )
        },
        *("wrd", PARTS, 1.5),
    ),
    "commonvoice": (
        {
            "train.tsv": lines(
                "client_id\tpath\tsentence\tup_votes\tage",
                "x\ta.wav\thi\t2\t",
                'y\tb.wav\t"so" long\t3\t',
            )
        },
        *("sentence", WHOLE, 298),
    ),
    "ljspeech": ({"metadata.csv": lines("a|hi|hi", 'b|"so" long|so long')}, "text", WHOLE, 298),
    "ljspeech, with no first text": ({"metadata.csv": lines("a||", "b|x|x")}, None, WHOLE, 298),
    "table, with an empty offset": (
        {"m.csv": lines("path,offset,duration", "wavs/a.wav,,1", "wavs/b.wav,0,1")},
        *(None, [(0, 16000)] * 2, 2),
    ),
    "table, of sound events": (
        {"m.tsv": lines("filename\tonset\toffset", "wavs/a.wav\t0.25\t0.75", "wavs/b.wav\t0\t1")},
        *(None, PARTS, 148),
    ),
    "table, like SpeechBrain's but in seconds": (
        {"m.csv": lines("ID,duration,wav,start,stop", "u,1,wavs/a.wav,1,2", "v,1,wavs/b.wav,0,1")},
        *(None, [(16000, 32000), (0, 16000)], 2),
    ),
}


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """The working folder and the home folder are above the corpus."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, size in [("wavs/a", 32000), ("wavs/b", 16000)]:
        write_noise(tmp_path / "corpus" / f"{name}.wav", size)
    (tmp_path / "corpus" / "clips").symlink_to("wavs")

    def write(files):
        for name, text in files.items():
            (tmp_path / "corpus" / name).write_text(text)
        return f"corpus/{next(iter(files))}"

    return write


def plan(capsys, *arguments):
    assert main(["plan", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["total_length"]


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_format_gives_its_audio_labels_and_lengths(write, capsys, case, is_named):
    files, column, spans, total = CASES[case]
    name = case.partition(",")[0] if is_named else None
    dataset = AudioDataset(manifest := write(files), format=name, labels=column)
    for item, file, (start, stop) in zip(dataset, "ab", spans, strict=True):
        expected = soundfile.read(f"corpus/wavs/{file}.wav", start=start, stop=stop)[0]
        np.testing.assert_array_equal(item[0] if column else item, expected)
    assert dataset.labels == (column and ["hi", '"so" long'])
    assert dataset.durations.tolist() == [(stop - start) / 16000 for start, stop in spans]
    assert plan(capsys, manifest, *["--format", name] * is_named) == pytest.approx(total)


@pytest.mark.parametrize(
    ("files", "total"),
    [
        ({"speech_shape": "u1 1000,80\nu2 20,80\n"}, 1020),
        ({"text_shape.bpe": "1\t12,5000\n2\t7,5000"}, 19),
        ({"train.txt": "u1\t1000,80\nu2\t20,80\n"}, 1020),
        ({"train.txt": "u1\t1000,8\nu2\t20,25\n"}, 1021.05),
        ({"m.csv": "LJ001-0001,153\nLJ001-0002,47\n"}, 200),
        ({"m.csv": "id,frames\nLJ001-0001\tx,153\nLJ001-0002,47\n"}, 200),
        ({"segments": "u1 a 0.25 0.75\nu2 a 1 3\n"}, 2.5),
        ({"cuts.jsonl": lines({"type": "PaddingCut", "duration": 2, "num_samples": 9})}, 2),
    ],
)
def test_lengths_need_no_audio(write, capsys, files, total):
    assert plan(capsys, write(files)) == pytest.approx(total)


@pytest.mark.parametrize("case", ["lhotse", "kaldi", "fairseq", "speechbrain", "ljspeech"])
def test_root_finds_a_corpus_that_has_moved(write, tmp_path, capsys, case):
    manifest = write(CASES[case][0])
    (tmp_path / "moved" / "corpus").mkdir(parents=True)
    (tmp_path / "corpus" / "wavs").rename(tmp_path / "moved" / "corpus" / "wavs")
    with pytest.raises(ValueError, match=r"(?s)root=.*a\.wav cannot be opened"):
        AudioDataset(manifest, format=case)
    roots = {"lhotse": "moved", "kaldi": "moved", "fairseq": "moved/corpus/wavs"}
    root = roots.get(case, "moved/corpus")
    assert AudioDataset(manifest, root=root).lengths[1] == 16000
    assert main(["check", manifest, "--root", root]) == 0


def test_fairseq_reads_from_its_folder_and_a_title_is_none(write, tmp_path):
    write_noise(tmp_path / "corpus" / "a.wav", 900)
    assert AudioDataset(write({"m.tsv": "wavs\na.wav\t32000\n"})).lengths.tolist() == [32000]
    assert AudioDataset(write({"m.tsv": "My clips\na.wav\t3\n"})).lengths.tolist() == [900]


def test_a_fairseq_corpus_that_has_moved_is_read_where_its_counts_fit(write):
    assert AudioDataset(write({"m.tsv": "/gone\nwavs/a.wav\t32000\n"})).lengths.tolist() == [32000]
    with pytest.raises(ValueError, match="said to last"):
        AudioDataset(write({"m.tsv": "/gone\nwavs/a.wav\t16000\n"}))


@pytest.mark.parametrize(
    "text",
    [
        "My corpus\n\na|hi, you|hi\nb|so long|so long\n",
        "My corpus||\na|hi, you|hi\nb|so long|so long\n",
        "a\thi, you\thi\nb\tso long\tso long\n",
        "sep=;\na;hi, you\nb;so long\n",
        'a,"hi, you",hi\nb,so long,so long\n',
        '"a"|"hi, you"|"hi"\n"b"|"so long"|"so long"\n',
        "a|hi, you|hi|\nb|so long|so long|\n",
    ],
)
def test_lj_speech_is_read_under_a_title_and_with_any_separator(write, text):
    dataset = AudioDataset(write({"metadata.csv": text}), labels="text")
    assert (dataset.labels, dataset.lengths.tolist()) == (["hi, you", "so long"], [32000, 16000])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gone|hi\nb|so long\n", "If it is LJ Speech's"),
        ("id|text\na|hi\nb|so long\n", r"'wavs/\{id\}\.wav'.*no header"),
        ("a,hi, you\nb,so long\n", "line 1: this row has 3 cells"),
    ],
)
def test_lj_speech_loses_no_row_and_no_text(write, text, message):
    with pytest.raises(ValueError, match=message):
        AudioDataset(write({"metadata.csv": text}))


def test_a_folder_of_kaldi_files_stands_for_its_wav_scp(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "wav.scp").write_text(SCP)
    assert len(AudioDataset("train")) == len(AudioDataset("train", format="kaldi")) == 2


def test_times_under_other_names_show_in_the_duration_and_can_be_named(write):
    manifest = write({"m.csv": "wav,duration,start_seg,end_seg\nwavs/a.wav,0.5,0.25,0.75\n"})
    with pytest.raises(ValueError, match=r"(?s)columns=.*a\.wav is said to last 0\.500 s"):
        MFCCDataset(manifest)
    assert main(["check", manifest]) == 1
    named = MFCCDataset(manifest, columns={"start": "start_seg", "end": "End_Seg"})
    assert named.lengths.tolist() == [49]


def test_times_of_another_recording_can_be_disowned(write):
    manifest = write({"m.csv": "path,start,end\nwavs/b.wav,61.5,62.5\n"})
    with pytest.raises(ValueError, match="columns="):
        AudioDataset(manifest)
    assert AudioDataset(manifest, columns={"start": None, "end": None}).lengths == 16000


RESAMPLED = cut("a", 0, 1, "hi", transforms=[{"name": "Resample"}])
PADDED = {"type": "MixedCut", "tracks": [{"cut": cut("a", 0, 1, "hi"), "offset": 0}]}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"wav.scp": "a touch ran |\n"}, {}, r"wav\.scp, line 1.*piped command.*never run"),
        ({"wav.scp": SCP + "c data.ark:17\n"}, {}, "line 3.*an archive"),
        ({"wav.scp": SCP, "segments": "u c 0 1\n"}, {}, r"line 1: wav\.scp has no line for 'c'"),
        ({"wav.scp": SCP, "segments": "u a 2 1\n"}, {}, "ends before it starts"),
        ({"wav.scp": SCP, "text": "a hi\n"}, {"labels": "text"}, "text has no line for 'b'"),
        ({"c.jsonl": lines(cut("a", 0, 1, ""), RESAMPLED)}, {}, "line 2.*'Resample'"),
        ({"c.jsonl": lines(PADDED)}, {}, "MixedCut, made by mixing or padding"),
        ({"m.csv": "path\na.wav\n"}, {"format": "json"}, r"format, for .*m\.csv, must be one of"),
        ({"m.csv": "path\na.wav\n"}, {"columns": {"start": "t0"}}, r"m\.csv.*'t0', for columns"),
        ({"m.csv": "path\na.wav\n"}, {"columns": {"from": "path"}}, "roles path, start, end"),
        ({"m.csv": "path,start,offset\na.wav,0,1\n"}, {}, "Choose with columns="),
        ({"m.csv": "path\na.wav\n"}, {"format": "nemo", "columns": {}}, "has its own"),
        *(
            ({"m.csv": "name,size\nx,1\n"}, {"format": name}, rf"m\.csv: format='{name}' expects")
            for name in sorted({case.partition(",")[0] for case in CASES} - {"table"})
        ),
    ],
)
def test_what_cannot_be_followed_is_named(write, tmp_path, files, options, message):
    with pytest.raises(ValueError, match=message):
        AudioDataset(write(files), **options)
    assert not [*tmp_path.rglob("ran")]


def test_the_command_parses_a_manifest_once(write, monkeypatch, capsys):
    manifest = write({"m.jsonl": CASES["nemo"][0]["m.json"] * 20})
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    assert main(["bench", manifest, "--seconds", "0.05", "--bucket-sizes", "4", "--json"]) == 0
    assert len([text for text in parsed if "audio_filepath" in text]) <= 41
