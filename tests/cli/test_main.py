import json
import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import python, spread_lengths, write_noise

from seqbatch import plan_batches
from seqbatch._cli.main import main
from seqbatch._nn.rnn.choose import choose

QUICK = ["--seconds", "0.1", "--bucket-sizes", "4", "--json"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for number in range(12):
        write_noise(tmp_path / "audio" / f"{number}.wav", 400 + 160 * number)
    (tmp_path / "labels.csv").write_text(
        "path,digit\n" + "".join(f"audio/{n}.wav,7\n" for n in range(12))
    )
    (tmp_path / "seconds.csv").write_text("duration\n" + "0.25\n0.5\n" * 6)
    (tmp_path / "pairs.csv").write_text("a,b\n" + "1,2\n0,4\n" * 6)
    np.save(tmp_path / "lengths.npy", np.arange(12))
    (tmp_path / "own_data.py").write_text(
        "print('noise')\n"
        "tokens = [{'name': 'a', 'ids': [5] * n} for n in range(1, 13)]\n"
        "def broken(): return [*tokens, None]\n"
        "class Killed(list):\n"
        "    def __getitem__(self, index): __import__('os').kill(__import__('os').getpid(), 9)\n"
        "killed = Killed(tokens)\n"
        "def failing(batch): return 1 / 0\n"
    )
    (tmp_path / "empty").mkdir()


def run(capsys, *arguments, status=0):
    assert main(arguments) == status
    return capsys.readouterr()


@pytest.mark.parametrize(
    ("source", "total"),
    [
        (["audio"], 78),
        (["labels.csv"], 78),
        (["seconds.csv"], 4.5),
        (["pairs.csv", "--column", "a,b"], 42),
        (["lengths.npy"], 66),
        (["own_data:tokens"], 78),
        (["own_data.py:tokens", "--column", "ids"], 78),
    ],
)
@pytest.mark.parametrize("command", [["plan", "--json"], ["bench", *QUICK]])
def test_every_kind_of_source_keeps_its_unit(capsys, command, source, total):
    result = json.loads(run(capsys, *command, *source, "--batch-size", "4").out)
    assert (result["samples"], result["total_length"], result["rows"][-1]["bucket_size"]) == (
        12,
        total,
        12,
    )
    for row in result["rows"]:
        assert {"bucket_size", "padding", "repeat_rate"} < set(row)
        assert ("samples_per_second" in row) == ("speedup" in row) == (command[0] == "bench")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gru", "transformer"])
def test_bench_takes_a_model_a_budget_and_workers(capsys, tmp_path, model):
    options = [
        "--model",
        model,
        "--max-tokens",
        "24",
        "--workers",
        "1",
        "--cache",
        "cache",
        "--device",
        "cpu",
    ]
    result = json.loads(run(capsys, "bench", "audio", *QUICK, *options, "--output", "out.json").out)
    assert result == json.loads((tmp_path / "out.json").read_text())
    assert (result["max_tokens"], result["batch_size"]) == (24, None)
    assert len(list(tmp_path.glob("cache/*/*"))) == 12


def test_the_demo_shows_the_table_the_plot_and_the_gain(capsys, monkeypatch):
    monkeypatch.setattr("seqbatch._cli.bench._RECORDINGS", 24)
    monkeypatch.setattr("seqbatch._cli.stand_in.threads_wait", lambda: False)
    shown = run(capsys, "bench", "--seconds", "0.1", "--batch-size", "4", "--output", "a/b.svg")
    assert shown.out.startswith("synthetic speech: 24 samples")
    assert "frames/s" in shown.out
    *_, saved, _, gain = shown.out.splitlines()
    assert saved == f"Saved to {os.path.join('a', 'b.svg')}"
    numbers = re.fullmatch(r"Shuffled and packed: (\S+) .* kernel: (\S+) .* (\S+)x as fast.", gain)
    usual, ours, times = (float(number.replace(",", "")) for number in numbers.groups())
    assert times == pytest.approx(ours / usual, rel=0.05, abs=0.06)
    assert "Timing" in shown.err
    assert "seqbatch: note" not in shown.err


@pytest.mark.parametrize("do_wait", [False, True])
def test_the_gain_comes_with_a_note_if_threads_wait(capsys, monkeypatch, do_wait):
    monkeypatch.setattr("seqbatch._cli.stand_in.threads_wait", lambda: do_wait)
    shown = run(capsys, "bench", "seconds.csv", "--seconds", "0.01", "--bucket-sizes", "32")
    assert "x as fast" in shown.out
    assert ("can inflate the gain" in shown.out) == do_wait


def test_the_stand_in_is_named_before_the_table(capsys):
    shown = run(capsys, "bench", "own_data:tokens", *QUICK[:-1], "--route", "packed").out
    assert shown.index("stand-in") < shown.index("--step") < shown.index("samples/s")


def test_the_users_step_gets_whole_samples(capsys, tmp_path):
    (tmp_path / "training.py").write_text(
        "def step(batch):\n    print(batch['name'][0], batch['ids'].data.ndim)\n"
    )
    shown = run(capsys, "bench", "own_data:tokens", *QUICK[:-1], "--step", "training.py:step")
    assert "a 2\n" in shown.err
    assert "stand-in" not in shown.out + shown.err
    assert "BucketSampler.from_dataset" in shown.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("source", "heading", "call"),
    [
        ("seconds.csv", "seconds/s", "BucketSampler(lengths, "),
        ("audio", "frames/s", "BucketSampler.from_dataset(dataset, max_"),
        ("own_data:tokens --column ids", "tokens/s", "from_dataset(dataset, key='ids', "),
    ],
)
def test_bench_speaks_in_the_sources_unit(capsys, source, heading, call):
    options = "--seconds 0.05 --bucket-sizes 4 --max-tokens 11 --oversize skip --route packed"
    shown = run(capsys, "bench", *source.split(), *options.split()).out
    assert heading in shown
    assert call in shown.splitlines()[-1]
    assert 'max_tokens=11, oversize="skip", bucket_size=' in shown.splitlines()[-1]


@pytest.mark.parametrize("flags", [[], ["--route", "native"], ["--route", "dense"]])
def test_bench_takes_the_native_route_only_if_asked(capsys, monkeypatch, flags):
    taken = set()

    def spy(call, route):
        taken.add(choose(call, route))
        return "packed"

    monkeypatch.setattr("seqbatch._nn.rnn.run.choose", spy)
    run(capsys, "bench", "lengths.npy", *QUICK, *flags)
    assert taken == set(flags[1:]) if flags else taken <= {"dense", "packed"}


def test_plan_takes_oversize(capsys):
    shown = run(capsys, "plan", "lengths.npy", "--max-tokens", "5", "--oversize", "alone", "--json")
    assert shown.err.count("seqbatch: ") == shown.err.count("sample 6 has length 6") == 1
    assert json.loads(shown.out)["oversize"] == "alone"


def test_a_skipped_sample_is_named_by_its_place_in_the_source(capsys):
    np.save("lengths.npy", [1, 9, 2, 3])
    shown = run(capsys, "plan", "lengths.npy", "--max-tokens", "5", "--oversize", "skip")
    assert "sample 1 has length 9" in shown.err


@pytest.mark.parametrize("command", [["plan", "--json"], ["check", "--json"], ["bench", *QUICK]])
def test_the_log_and_what_samples_print_go_to_standard_error(capsys, tmp_path, command):
    (tmp_path / "talking.py").write_text(
        "import logging\n"
        "class Data:\n"
        "    def __len__(self): return 12\n"
        "    def __getitem__(self, index):\n"
        "        print('reading')\n"
        "        logging.getLogger('seqbatch').info('a %s', 'fact\\x1b')\n"
        "        return [5] * (1 + index)\n"
    )
    log = logging.getLogger("seqbatch")
    before = log.level, list(log.handlers)
    shown = run(capsys, *command, "talking:Data")
    assert json.loads(shown.out)["samples"] == 12
    assert "reading" in shown.err
    assert shown.err.count(r"seqbatch: note: a fact\x1b") == 1
    assert (log.level, log.handlers) == before


def test_bench_says_without_a_warning_that_it_uses_only_lengths(capsys, tmp_path):
    (tmp_path / "moved.csv").write_text("path,duration\ngone/a.wav,0.25\ngone/b.wav,0.5\n")
    shown = run(capsys, "bench", "moved.csv", *QUICK).err
    assert re.search("seqbatch: note: None of .* Only its lengths are used", shown)
    assert "warning" not in shown


def test_the_source_is_never_the_output(capsys, tmp_path):
    before = (tmp_path / "seconds.csv").read_text()
    (tmp_path / "link.csv").symlink_to("seconds.csv")
    for command, output in [("plan", "seconds.csv"), ("bench", "audio/../link.csv")]:
        shown = run(capsys, command, "seconds.csv", "--output", output, status=2)
        assert f"{output}: It is the SOURCE" in shown.err
    assert (tmp_path / "seconds.csv").read_text() == before


@pytest.mark.parametrize("closing", ["| true", ">&-", ">&- 2>&-"])
def test_the_output_is_saved_though_nobody_reads(tmp_path, closing):
    command = f"'{sys.executable}' -u -m seqbatch plan seconds.csv --output o.csv {closing}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "o.csv").read_text().startswith('"bucket_size"')


@pytest.mark.slow
def test_a_killed_worker_is_an_error_and_no_problem_of_the_data():
    done = python("-m", "seqbatch", "check", "own_data:killed", "--workers", "1", check=False)
    assert done.returncode == 2
    assert "Try --workers 0" in done.stderr
    # torch may log one, behind a prefix, if the worker dies while torch is importing a module.
    assert not any(line.startswith("Traceback") for line in done.stderr.splitlines())


def test_a_bad_argument_is_escaped(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "a.csv", "b\x1b[2J.csv"])
    assert r"b\x1b[2J.csv" in capsys.readouterr().err


@pytest.mark.slow
def test_plan_shows_a_histogram_and_the_default_without_torch(tmp_path):
    np.savetxt(tmp_path / "lengths.txt", spread_lengths(3200), "%d")
    code = "import sys, seqbatch._cli.main as m; m.main(); print('torch' in sys.modules)"
    lines = python("-c", code, "plan", "lengths.txt", "--output", "plan.png").stdout.splitlines()
    assert sum(int(line.split()[-1].replace(",", "")) for line in lines if "#" in line) == 3200
    assert [line.split()[0] for line in lines if "<- default" in line] == ["320"]
    assert lines[-1] == python("-c", code, "plan", "audio").stdout.splitlines()[-1] == "False"
    assert (tmp_path / "plan.png").exists()


def test_plans_figures_are_the_samplers_own(capsys, tmp_path):
    lengths = spread_lengths(500)
    np.save(tmp_path / "lengths.npy", lengths)
    row = json.loads(run(capsys, "plan", "lengths.npy", "--bucket-sizes", "100", "--json").out)[
        "rows"
    ][0]
    first, *others = (plan_batches(lengths, 32, bucket_size=100, epoch=e) for e in range(12))
    assert row["padding"] == pytest.approx(np.mean([plan.padding for plan in (first, *others)]))
    assert row["repeat_rate"] == pytest.approx(np.mean([first.repeat_rate(p) for p in others]))
    assert (
        f"sample {lengths.argmax()} has"
        in run(capsys, "plan", "lengths.npy", "--max-tokens", str(lengths.max() - 1), status=2).err
    )


def test_check_exits_1_on_problems(capsys, tmp_path):
    assert "No problems" in run(capsys, "check", "audio").out
    report = json.loads(run(capsys, "check", "own_data:broken", "--json", status=1).out)
    assert (report["ok"], report["problems"][0]["indices"]) == (False, [12])
    (tmp_path / "audio" / "3.wav").write_bytes(b"")
    assert "files: audio/3.wav" in run(capsys, "check", "audio", status=1).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench missing", "does not exist"),
        ("bench empty", "no audio files"),
        ("bench audio --device abacus", "--device cpu"),
        ("bench audio --seconds 0", "--seconds"),
        ("bench audio --step own_data.py", "file.py:name"),
        ("bench audio --step own_data:tokens", "it is a list. It must name a function"),
        ("bench audio --step own_data:failing --model gru", "--model is for the stand-in"),
        ("bench audio --step own_data:failing", "own_data.py, line 7: ZeroDivisionError"),
        ("bench audio --output out.xls", ".csv"),
        pytest.param(
            "bench own_data:broken --workers 1",
            "error: sample 12 has no array",
            marks=pytest.mark.slow,
        ),
        ("bench audio --model transformer --route dense", "--route is for"),
        ("bench audio --output labels.csv/out.csv", "labels.csv/out.csv: Its folder cannot be"),
        ("plan lengths.npy --max-tokens 5", "pass --oversize alone"),
        ("bench pairs.csv --column a,b --max-tokens 3", "1 has length 4, over --max-tokens 3 (6 "),
        ("plan seconds.csv --max-tokens 0.1 --oversize skip", "none is left"),
        ("plan pairs.csv", "--column"),
        ("plan lengths.npy --max-tokens 5", "sample 6 has length 6"),
        ("plan lengths.npy --batch-size 0", "at least 1"),
        ("plan own_data:nothing", "no attribute 'nothing'"),
        ("check seconds.csv", "only lengths"),
    ],
)
def test_errors_are_messages(capsys, arguments, message):
    shown = run(capsys, *arguments.split(), status=2)
    assert message in shown.err
    assert not shown.out


@pytest.mark.slow
def test_the_module_is_the_same_command_and_shows_no_traceback():
    done = python("-m", "seqbatch", "plan", "gone\x1b[2J", check=False)
    assert done.returncode == 2
    assert done.stderr.startswith(r"seqbatch: error: gone\x1b[2J does not exist")
