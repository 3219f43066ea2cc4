import re
import runpy

import ctc
import digits
import digits_attention
import encoder
import pytest
import tagger
import time_series
import torch
from support import ROOT

from seqbatch import PadCollator, check_padding, masked_loss, run_layers


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def as_script(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return as_script


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_denoising_trains_where_the_default_collate_fails(run):
    output = run("denoise.py", "--epochs", "2")
    assert "[1219, 13] at entry 0 and [440, 13] at entry 1" in output
    assert losses(output)[1] < losses(output)[0]


def test_time_series_from_a_long_table_are_learned(run):
    assert float(run("time_series.py").split()[-1]) >= 0.85


def test_each_id_gets_its_own_prediction_whatever_the_order_of_the_rows():
    table, patients = time_series.make_tables(9)
    model = time_series.Model().eval()
    samples = time_series.make_samples(table[::-1], patients[::-1], patients.index)
    risks = patients.join(time_series.predict(model, samples))["risk"]
    for patient, sample in time_series.make_samples(table, patients, patients.index).items():
        assert len(sample["steps"]) == (table["id"] == patient).sum()
        alone = model(time_series.collate([sample])).sigmoid().item()
        assert risks[patient] == pytest.approx(alone, abs=1e-5)


def test_ctc_learns(run):
    assert losses(run("ctc.py"))[-1] < 0.2


def test_ctc_sees_exact_lengths_behind_a_strided_convolution():
    samples, model = [ctc.utterance(1), ctc.utterance(11)], ctc.Recogniser()
    frames, symbols = PadCollator()(samples)
    scores = model(frames)
    assert (frames.lengths.tolist(), scores.lengths.tolist()) == ([1, 41], [1, 21])
    assert frames.lengths.dtype == scores.lengths.dtype == torch.int64
    loss_fn = torch.nn.CTCLoss()
    batches_of_one = (PadCollator()([sample]) for sample in samples)
    each = [masked_loss(loss_fn, model(one), its) for one, its in batches_of_one]
    torch.testing.assert_close(masked_loss(loss_fn, scores, symbols), sum(each) / 2)


@pytest.mark.parametrize(
    ("task", "folder", "least"), [(digits, "fsdd", 0.95), (tagger, "ud", 0.88)]
)
def test_real_tasks_reach_their_accuracy(data, task, folder, least):
    training, test = task.load(data / folder)
    *_, model = task.train(training)
    assert task.accuracy(model, test) >= least


def test_the_encoder_learns_and_does_not_leak(data):
    training, test = encoder.load(data / "ud")
    *_, model = encoder.train(training, epochs=2)
    assert encoder.accuracy(model, test) >= 0.7
    sentences = [words for words, _ in test[:4]]
    assert check_padding(model, sentences, forward=lambda words: run_layers(model, words)).ok


def test_the_attention_classifier_learns_and_does_not_leak(data):
    training, test = digits.load(data / "fsdd")
    *_, model = digits.train(training, epochs=2, kind=digits_attention.Classifier)
    assert digits.accuracy(model, test) >= 0.9
    assert check_padding(model, [features for features, _ in test[::40]]).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("with_torchdata.py", "40 samples before, 56 after, 96 distinct"),
        ("with_lightning.py", "trained 36 steps"),
    ],
)
def test_framework_examples_run(run, name, expected):
    assert expected in run(name)
