"""Reading a CSV against numpy.loadtxt, and how `seqbatch plan` grows with its rows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch._audio.manifests.open import open_manifest


def write(path, count, header="frames", row="{1}"):
    rng, ami = np.random.default_rng(0), corpora.shared()["AMI"]
    with path.open("w") as file:
        file.write(header + "\n")
        for start in range(0, count, 10**5):  # a child's peak memory starts from its parent's
            lengths = enumerate(rng.choice(ami, 10**5).tolist(), start)
            file.writelines(row.format(at, size, size / 100) + "\n" for at, size in lengths)


def reading(path):
    rows = []
    cases = {"frames": ("{1}", 0), "id,duration,speaker": ("clip{0},{2},s{1}", 1)}
    for header, (row, column) in cases.items():
        write(path, 10**6, header, row)
        theirs, ours = race(
            lambda column=column: np.loadtxt(path, delimiter=",", skiprows=1, usecols=column),
            lambda: open_manifest(path).table.lengths(None),
        )
        rows.append([f"`{header}`", f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.1f}×"])
    publish("tables", ["columns", "numpy.loadtxt", "seqbatch", "ratio"], rows)


def planning(path):
    rows = []
    for count in (10**6, 3 * 10**6, 10**7):
        write(path, count)
        began = time.perf_counter()
        command = [sys.executable, "-m", "seqbatch", "plan", path]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        seconds = time.perf_counter() - began
        rows.append([f"{count:,}", f"{seconds:.0f} s", f"{usage.ru_maxrss / 1024:,.0f} MiB"])
    publish("plan", ["rows", "time", "peak memory"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        planning(Path(folder) / "lengths.csv")
        reading(Path(folder) / "lengths.csv")
